"""The gRPC face of an index and a store."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from kvpool.access import is_authorized
from kvpool.errors import GrantGone, InvalidRequest, PoolError, TooManyGrants
from kvpool.index import Index
from kvpool.stores import StoreKeeper
from kvpool.v1 import pool_pb2 as pb
from kvpool.validate import validate

log = logging.getLogger(__name__)
T = TypeVar("T")

_CODES: dict[type[PoolError], grpc.StatusCode] = {
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    GrantGone: grpc.StatusCode.FAILED_PRECONDITION,
    TooManyGrants: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


class Service:
    def __init__(
        self, index: Index, store: StoreKeeper, store_url: str, authorization: str | None
    ) -> None:
        self.index = index
        self._store = store
        self._store_url = store_url
        self._authorization = authorization
        self._thread = ThreadPoolExecutor(1, "pool-index")
        self.Lookup = self._rpc(index.lookup)
        self.Lease = self._rpc(index.lease)
        self.Reserve = self._rpc(index.reserve, frees_bytes=True)
        self.Commit = self._rpc(self._commit, frees_bytes=True)
        self.Release = self._rpc(index.release, frees_bytes=True)
        self.Remove = self._rpc(index.remove, frees_bytes=True)
        self.Locate = self._rpc(index.locate)
        self.Stats = self._rpc(index.stats)
        self.Usage = self._rpc(index.usage)
        self.Verify = None

    async def on_index(self, call: Callable[[], T]) -> T:
        """Runs it on the index's thread: the event loop may be a gateway's."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, call)

    async def collect(self) -> None:
        await self.on_index(self.index.tend)
        while names := await self.on_index(self.index.garbage):
            await self._delete(names)
            await self.on_index(lambda: self.index.collected(names))

    async def collect_unknown(self, names: Callable[[], Any]) -> None:
        await self._delete(await self.on_index(lambda: self.index.unknown(list(names()))))

    def close(self) -> None:
        self._thread.shutdown()

    async def _delete(self, names: list[str]) -> None:
        if not names:
            return
        try:
            await asyncio.to_thread(self._store.delete, names)
        except OSError as error:
            log.warning("cannot delete from the store: %s", error)

    def _commit(self, request: pb.CommitRequest) -> pb.CommitResponse:
        if not self._store.holds(self.index.granted(request.grant_id, writing=True)):
            raise GrantGone("the reservation's bytes are not all in the store")
        return self.index.commit(request)

    def _rpc(self, call: Callable[[Any], Any], *, frees_bytes: bool = False) -> Any:
        def answer(request: Any) -> Any:
            validate(request)
            reply = call(request)
            if isinstance(reply, pb.LeaseResponse | pb.ReserveResponse) and reply.grant.id:
                reply.grant.store = self._store_url
            return reply

        async def handle(request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
            metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
            if not is_authorized(self._authorization, metadata.get("authorization")):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing token")
            try:
                reply = await self.on_index(lambda: answer(request))
            except PoolError as error:
                await context.abort(_CODES[type(error)], str(error))
            except (OSError, sqlite3.Error) as error:
                log.warning("the index failed: %s", error)
                await context.abort(grpc.StatusCode.INTERNAL, str(error))
            if frees_bytes:
                await asyncio.shield(self.collect())
            return reply

        return handle
