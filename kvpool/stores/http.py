"""The client of the pool's file route."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable
from urllib.parse import urlsplit

import aiohttp

from kvpool.access import join_address
from kvpool.checksum import CHUNK_BYTES
from kvpool.stores import StoreError
from kvpool.stores.directory import PRESENT
from kvpool.v1 import pool_pb2 as pb


class HttpStore:
    def __init__(self, pool_host: str, authorization: str | None) -> None:
        self._pool_host = pool_host
        self._session = aiohttp.ClientSession(
            headers={"Authorization": authorization} if authorization else None,
            timeout=aiohttp.ClientTimeout(),  # The caller has the deadline.
            read_bufsize=CHUNK_BYTES,
            raise_for_status=True,
        )

    def _url(self, grant: pb.Grant) -> str:
        store = urlsplit(grant.store)
        address = join_address(store.hostname or self._pool_host, store.port or 80)
        return f"http://{address}/v1/grants/{grant.id}"

    async def write(self, grant: pb.Grant, data: AsyncIterable[bytes]) -> None:
        try:
            async with self._session.put(self._url(grant), data=data):
                pass
        except aiohttp.ClientError as error:
            raise StoreError(type(error).__name__) from error

    async def read(self, grant: pb.Grant) -> AsyncGenerator[bytes, None]:
        try:
            async with self._session.get(self._url(grant)) as reply:
                for blob in grant.blobs:
                    if await reply.content.readexactly(1) != PRESENT:
                        return
                    for start in range(0, blob.size_bytes, CHUNK_BYTES):
                        size = min(CHUNK_BYTES, blob.size_bytes - start)
                        yield await reply.content.readexactly(size)
        except (aiohttp.ClientError, asyncio.IncompleteReadError) as error:
            raise StoreError(type(error).__name__) from error

    async def close(self) -> None:
        await self._session.close()
