"""An index and its store as one thing: what the service does that needs both, or many steps."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvpool.checksum import Verifier
from kvpool.errors import Damaged, GrantGone, IndexDown
from kvpool.index import PAGE, Index
from kvpool.stores import StoreKeeper
from kvpool.v1 import pool_pb2 as pb

T = TypeVar("T")

VERIFY_BLOBS = 50


@contextlib.contextmanager
def _as_index_down() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise IndexDown(f"SQLite: {error}") from error


class Holdings:
    def __init__(self, index: Index, store: StoreKeeper) -> None:
        self.index = index
        self.store = store
        self._threads = ThreadPoolExecutor(index.threads, "pool-index")

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)

    async def on_index(self, call: Callable[..., T], *args: Any) -> T:
        """Runs it on a thread: the event loop may be a gateway's."""
        with _as_index_down():
            return await asyncio.get_running_loop().run_in_executor(self._threads, call, *args)

    async def lookup(self, request: pb.LookupRequest) -> pb.LookupResponse:
        if self.index.lookup_waits:
            return await self.on_index(self.index.lookup, request)
        with _as_index_down():
            return self.index.lookup(request)

    async def granted(self, grant_id: str, *, writing: bool) -> list[pb.Blob]:
        return await self.on_index(lambda: self.index.granted(grant_id, writing=writing))

    async def commit(self, request: pb.CommitRequest) -> pb.CommitResponse:
        """The last blob shows a writer that stopped early, or whose URL leads to another store."""
        blobs = await self.granted(request.grant_id, writing=True)
        if await self.store.missing([blobs[-1].name]):
            raise GrantGone("the reservation's bytes are not all in the store")
        return await self.on_index(self.index.commit, request)

    async def remove(self, request: pb.RemoveRequest) -> pb.RemoveResponse:
        total = 0
        while True:
            dropped = (await self.on_index(self.index.remove, request)).entries
            total += dropped
            if dropped < PAGE:
                return pb.RemoveResponse(entries=total)

    async def verify(self, request: pb.VerifyRequest) -> pb.VerifyResponse:
        blobs, cursor = await self.on_index(self.index.blobs, request.cursor, VERIFY_BLOBS)
        size = sum(blob.size_bytes for blob in blobs)
        reply = pb.VerifyResponse(checked=len(blobs), checked_bytes=size, cursor=cursor)
        if request.quick:
            bad = await self.store.missing([blob.name for blob in blobs])
        else:
            bad = [blob.name for blob in blobs if not await self._is_sound(blob)]
        # One that was evicted meanwhile is gone by rights.
        evicted = set(await self.on_index(self.index.unknown, bad)) if bad else set()
        for name in bad:
            if name not in evicted:
                reply.damaged += 1
                reply.dropped += (await self.remove(pb.RemoveRequest(damaged_blob=name))).entries
        return reply

    async def collect(self) -> None:
        """Deletes the bytes of what the index has dropped."""
        while names := await self.on_index(self.index.garbage):
            await self.store.delete(names)
            await self.on_index(self.index.collected, names)

    async def collect_unknown(self, names: Sequence[str]) -> int:
        """Safe at any time: a name is reserved before it is written, and never used again."""
        if unknown := await self.on_index(self.index.unknown, names):
            await self.store.delete(unknown)
        return len(unknown)

    async def _is_sound(self, blob: pb.Blob) -> bool:
        try:
            await self.store.read(pb.Grant(blobs=[blob]), Verifier([blob]).feed)
        except Damaged:
            return False
        return True
