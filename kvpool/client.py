"""The pool's client. A dead, slow or damaged pool is a miss with a counted reason, not an error."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Self

import grpc

from kvpool import checksum
from kvpool.access import bearer, join_address, split_address
from kvpool.stores import ByteStore, StoreError
from kvpool.stores.http import HttpStore
from kvpool.types import Match, Namespace, PoolStats, Stored
from kvpool.v1 import pool_pb2 as pb
from kvpool.v1 import pool_pb2_grpc
from kvpool.validate import MAX_CHAIN_KEYS, MAX_MESSAGE_BYTES

__all__ = ["Match", "Namespace", "PoolClient", "PoolStats", "Stored"]

log = logging.getLogger(__name__)

ASK_DEADLINE_S = 1.0
TRANSFER_DEADLINE_S = 30.0

_CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Despite its name, this one is the time that an attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 2000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]


class PoolClient:
    """`keys` is always a chain: each key, of up to 64 bytes, identifies the prefix up to it."""

    def __init__(self, target: str, token: str | None = None) -> None:
        """Raises PoolError for a malformed target or token. Connects at the first call."""
        self._host, port = split_address(target)
        self.target = join_address(self._host, port)
        self.failures: Counter[str] = Counter()
        """Calls that went wrong, by reason."""
        self._authorization = bearer(token)
        self._link: tuple[grpc.aio.Channel, Any, ByteStore] | None = None
        self._releases: set[asyncio.Task[None]] = set()
        self._last_failure = ""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.gather(*self._releases)
        if self._link:
            (channel, _, store), self._link = self._link, None
            await channel.close(None)
            await store.close()

    async def locate(self, tag: str, deadline_s: float = ASK_DEADLINE_S) -> list[Stored]:
        """What is left of the newest chain saved under the tag, per namespace, newest first."""
        async with self._attempt(deadline_s):
            reply = await self._call("Locate", pb.LocateRequest(tag=tag))
            return [Stored(at.engine, at.tokens, at.size_bytes) for at in reply.locations]
        return []

    async def stats(self, deadline_s: float = ASK_DEADLINE_S) -> PoolStats | None:
        async with self._attempt(deadline_s):
            reply = await self._call("Stats", pb.StatsRequest())
            return PoolStats(*(getattr(reply, name) for name in PoolStats._fields))
        return None

    async def lookup(
        self, namespace: Namespace, keys: Sequence[bytes], deadline_s: float = ASK_DEADLINE_S
    ) -> Match:
        async with self._attempt(deadline_s):
            chain = namespace.chain(keys[:MAX_CHAIN_KEYS])
            match = (await self._call("Lookup", pb.LookupRequest(chain=chain))).match
            return Match(match.keys, match.tokens, match.size_bytes)
        return Match()

    async def remove(self, namespace: Namespace, deadline_s: float = TRANSFER_DEADLINE_S) -> int:
        """Empties a namespace, and returns how many entries went."""
        async with self._attempt(deadline_s):
            request = pb.RemoveRequest(namespace=namespace.message())
            return int((await self._call("Remove", request)).entries)
        return 0

    async def save_blocks(
        self,
        namespace: Namespace,
        keys: Sequence[bytes],
        blocks: Sequence[bytes],
        *,
        tokens_per_block: int,
        tag: str = "",
        deadline_s: float = TRANSFER_DEADLINE_S,
    ) -> int:
        """Writes what is missing, and returns how many leading keys are now stored.

        `blocks` belong to the chain's last keys, so the head that is known to be stored
        can be left out.
        """

        async def pieces(chosen: Sequence[bytes]) -> AsyncIterator[bytes]:
            buffer = bytearray()
            for block in chosen:
                buffer += block
                if len(buffer) >= checksum.CHUNK_BYTES:
                    yield bytes(buffer)
                    buffer.clear()
            yield bytes(buffer)

        stored = 0
        async with self._attempt(deadline_s):
            parts = [pb.Part(size_bytes=len(block), tokens=tokens_per_block) for block in blocks]
            request = pb.ReserveRequest(
                chain=namespace.chain(keys), parts=parts, tag=tag, ttl_ms=_ttl_ms(deadline_s)
            )
            reply = await self._call("Reserve", request)
            stored = int(reply.stored_keys)
            first = stored - (len(keys) - len(blocks))
            if reply.grant.id:
                chosen = blocks[first : first + len(reply.grant.blobs)]
                sums = [checksum.of_bytes(block) for block in chosen]
                await self._write(reply.grant, pieces(chosen), lambda: sums)
                stored += len(chosen)
            if stored < len(keys):
                self._fail("full" if first >= 0 else "gap")
        return stored

    async def load_blocks(
        self,
        namespace: Namespace,
        keys: Sequence[bytes],
        *,
        start: int = 0,
        deadline_s: float = TRANSFER_DEADLINE_S,
    ) -> list[bytes]:
        """The verified blocks of `keys[start:]`, as far as they are stored and arrive in time."""
        blocks: list[bytes] = []
        pieces: list[bytes] = []

        async def take(piece: bytes) -> None:
            pieces.append(piece)

        def verified() -> None:
            blocks.append(b"".join(pieces))
            pieces.clear()

        async with self._attempt(deadline_s):
            lease = await self._lease(namespace, keys, start, deadline_s)
            if lease.grant.id:
                await self._read(lease.grant, take, verified)
        return blocks

    async def save_snapshot(
        self,
        namespace: Namespace,
        keys: Sequence[bytes],
        path: Path,
        *,
        tokens: int,
        tag: str = "",
        deadline_s: float = TRANSFER_DEADLINE_S,
    ) -> bool:
        """Stores a file that serves any prefix of the chain, in place of the tag's older one."""
        running = checksum.Checksum()

        async def pieces() -> AsyncIterator[bytes]:
            while piece := await asyncio.to_thread(file.read, checksum.CHUNK_BYTES):
                running.update(piece)
                yield piece

        async with self._attempt(deadline_s):
            with path.open("rb") as file:
                size = (await asyncio.to_thread(path.stat)).st_size
                request = pb.ReserveRequest(
                    chain=namespace.chain(keys[:MAX_CHAIN_KEYS]),
                    parts=[pb.Part(size_bytes=size, tokens=tokens)],
                    snapshot=True,
                    tag=tag,
                    ttl_ms=_ttl_ms(deadline_s),
                )
                grant = (await self._call("Reserve", request)).grant
                if grant.id:
                    await self._write(grant, pieces(), lambda: [running.digest()])
                    return True
                self._fail("full")
        return False

    async def load_snapshot(
        self,
        namespace: Namespace,
        keys: Sequence[bytes],
        path: Path,
        *,
        beyond: int = 0,
        deadline_s: float = TRANSFER_DEADLINE_S,
    ) -> Match | None:
        """Fetches the snapshot that covers most of the chain, if that is over `beyond` keys.

        `path` appears only once the whole file is verified.
        """
        partial = path.with_name(path.name + ".part")

        async def take(piece: bytes) -> None:
            await asyncio.to_thread(file.write, piece)

        async with self._attempt(deadline_s):
            lease = await self._lease(namespace, keys, beyond, deadline_s)
            if not lease.grant.id:
                return None
            try:
                with partial.open("wb") as file:
                    whole = await self._read(lease.grant, take, lambda: None)
                if whole:
                    partial.replace(path)
                    return Match(lease.match.keys, lease.match.tokens, lease.match.size_bytes)
            finally:
                partial.unlink(missing_ok=True)
        return None

    def _connect(self) -> tuple[grpc.aio.Channel, Any, ByteStore]:
        if self._link is None:
            channel = grpc.aio.insecure_channel(f"dns:///{self.target}", _CHANNEL_OPTIONS)
            stub = pool_pb2_grpc.PoolServiceStub(channel)  # type: ignore[no-untyped-call]
            self._link = channel, stub, HttpStore(self._host, self._authorization)
        return self._link

    async def _call(self, method: str, request: object) -> Any:
        metadata = [("authorization", self._authorization)] if self._authorization else None
        return await getattr(self._connect()[1], method)(request, metadata=metadata)

    @contextlib.asynccontextmanager
    async def _attempt(self, deadline_s: float) -> AsyncIterator[None]:
        """Keeps the deadline, and turns each failure into a count."""
        before = self.failures.total()
        try:
            async with asyncio.timeout(deadline_s):
                yield
        except TimeoutError:
            self._fail("deadline")
        except grpc.aio.AioRpcError as error:
            self._fail(error.code().name.lower(), error.details())
        except StoreError as error:
            self._fail("store", error)
        except OSError as error:
            self._fail("local_file", error)
        if self.failures.total() == before:
            self._last_failure = ""

    def _fail(self, reason: str, detail: object = None) -> None:
        self.failures[reason] += 1
        if reason != self._last_failure:
            log.warning("pool %s: %s%s", self.target, reason, f" ({detail})" if detail else "")
        self._last_failure = reason

    async def _lease(
        self, namespace: Namespace, keys: Sequence[bytes], skip: int, deadline_s: float
    ) -> pb.LeaseResponse:
        chain = namespace.chain(keys[:MAX_CHAIN_KEYS])
        request = pb.LeaseRequest(chain=chain, skip_keys=skip, ttl_ms=_ttl_ms(deadline_s))
        reply: pb.LeaseResponse = await self._call("Lease", request)
        return reply

    async def _write(
        self, grant: pb.Grant, data: AsyncIterable[bytes], checksums: Callable[[], list[bytes]]
    ) -> None:
        try:
            await self._connect()[2].write(grant, data)
            await self._call("Commit", pb.CommitRequest(grant_id=grant.id, checksums=checksums()))
        except BaseException:
            self._release(grant, 0)
            raise

    async def _read(
        self,
        grant: pb.Grant,
        take: Callable[[bytes], Awaitable[None]],
        verified: Callable[[], None],
    ) -> bool:
        """Passes on each blob's pieces, then confirms the blob. Stops at damage, and reports it."""
        loaded = 0
        try:
            async with contextlib.aclosing(self._connect()[2].read(grant)) as pieces:
                for blob in grant.blobs:
                    running, size = checksum.Checksum(), 0
                    while size < blob.size_bytes and (piece := await anext(pieces, b"")):
                        running.update(piece)
                        size += len(piece)
                        await take(piece)
                    if size != blob.size_bytes or running.digest() != blob.checksum:
                        self._fail("damaged")
                        await self._call("Remove", pb.RemoveRequest(damaged_blob=blob.name))
                        return False
                    verified()
                    loaded += size
            return True
        finally:
            self._release(grant, loaded)

    def _release(self, grant: pb.Grant, loaded_bytes: int) -> None:
        """Off the caller's path. If it fails, the grant expires by itself."""

        async def release() -> None:
            request = pb.ReleaseRequest(grant_id=grant.id, loaded_bytes=loaded_bytes)
            with contextlib.suppress(TimeoutError, grpc.aio.AioRpcError):
                await asyncio.wait_for(self._call("Release", request), ASK_DEADLINE_S)

        task = asyncio.create_task(release())
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)


def _ttl_ms(deadline_s: float) -> int:
    return int(min(max(deadline_s, 0) + 1, 3600) * 1000)
