"""Moves the bytes of grants between this process and the store, and ends each grant."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence

import grpc

from kvpool.checksum import Verifier, is_sealed_as
from kvpool.errors import Damaged
from kvpool.replicas import Replicas
from kvpool.stores import ByteStore
from kvpool.stores.http import HttpStore
from kvpool.stores.urls import StoreUrl
from kvpool.types import Buffer
from kvpool.v1 import pool_pb2 as pb

_AFTERTHOUGHT_S = 3.0
_REPORT_WAIT_S = 0.5


class Transfers:
    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._url = ""
        self._store: ByteStore | None = None
        self._afterthoughts: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await asyncio.gather(*self._afterthoughts)
        if store := self._store:
            self._store, self._url = None, ""
            await store.close()

    def store(self, url: str) -> ByteStore:
        """The pool may come back from a restart with another."""
        url = "http" if url.startswith("http://") else url
        if self._store is None or url != self._url:
            old = self._store
            if url == "http":
                self._store = HttpStore(self._replicas.authorization)
            else:
                self._store = StoreUrl.parse(url).open()
            self._url = url
            if old:
                self._later(old.close)
        return self._store

    async def write(
        self, grant: pb.Grant, pieces: AsyncIterable[Buffer], checksums: Sequence[bytes]
    ) -> None:
        """`checksums` is read only once the pieces have run out."""
        try:
            await self.store(grant.store).write(grant, pieces)
            commit = pb.CommitRequest(grant_id=grant.id, checksums=checksums)
            await self._replicas.call("Commit", commit)
        except BaseException:
            self.release(grant, 0)
            raise

    async def read(
        self,
        grant: pb.Grant,
        labels: Sequence[bytes],
        take: Callable[[Buffer, bool], Awaitable[None]],
    ) -> None:
        """As a Verifier does. Has a damaged blob dropped, so that it will be written again."""
        pairs = enumerate(zip(grant.blobs, labels, strict=False))
        asked_for = min(len(grant.blobs), len(labels))
        wanted = next((n for n, pair in pairs if not is_sealed_as(*pair)), asked_for)
        verifier = Verifier(grant.blobs[:wanted], take)
        try:
            await self.store(grant.store).read(_first(grant, wanted), verifier.feed)
            if wanted < len(grant.blobs):
                raise Damaged
        except Damaged:
            report = pb.RemoveRequest(damaged_blob=grant.blobs[verifier.sound_blobs].name)
            reporting = self._later(lambda: self._replicas.call("Remove", report))
            await asyncio.wait([reporting], timeout=_REPORT_WAIT_S)
            raise
        finally:
            self.release(grant, verifier.sound_bytes)

    def release(self, grant: pb.Grant, loaded_bytes: int) -> None:
        """If this fails, the grant expires by itself."""
        request = pb.ReleaseRequest(grant_id=grant.id, loaded_bytes=loaded_bytes)
        self._later(lambda: self._replicas.call("Release", request))

    def _later(self, work: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        async def run() -> None:
            with contextlib.suppress(TimeoutError, grpc.aio.AioRpcError):
                await asyncio.wait_for(work(), _AFTERTHOUGHT_S)

        task = asyncio.create_task(run())
        self._afterthoughts.add(task)
        task.add_done_callback(self._afterthoughts.discard)
        return task


def _first(grant: pb.Grant, blobs: int) -> pb.Grant:
    if blobs == len(grant.blobs):
        return grant
    return pb.Grant(id=grant.id, store=grant.store, blobs=grant.blobs[:blobs])
