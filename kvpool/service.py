"""The gRPC face of an index and a store."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from kvpool.access import is_authorized
from kvpool.errors import GrantGone, IndexDown, InvalidRequest, PoolError, StoreError, TooManyGrants
from kvpool.holdings import Holdings
from kvpool.v1 import pool_pb2 as pb
from kvpool.validate import validate

# Clients count a failure under the word that starts its message.
_REFUSALS: dict[type[PoolError], tuple[grpc.StatusCode, str]] = {
    InvalidRequest: (grpc.StatusCode.INVALID_ARGUMENT, ""),
    GrantGone: (grpc.StatusCode.FAILED_PRECONDITION, ""),
    TooManyGrants: (grpc.StatusCode.RESOURCE_EXHAUSTED, ""),
    IndexDown: (grpc.StatusCode.UNAVAILABLE, "index: "),
    StoreError: (grpc.StatusCode.UNAVAILABLE, "store: "),
}


class Service:
    def __init__(
        self,
        holdings: Holdings,
        store_url: str,
        authorization: str | None,
        notice_garbage: Callable[[], None],
    ) -> None:
        def ask(call: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
            return functools.partial(holdings.on_index, call)

        index = holdings.index
        self._store_url = store_url
        self._authorization = authorization
        self._notice_garbage = notice_garbage
        self.Lookup = self._rpc(holdings.lookup)
        self.Lease = self._rpc(ask(index.lease))
        self.Reserve = self._rpc(ask(index.reserve), frees_bytes=True)
        self.Commit = self._rpc(holdings.commit, frees_bytes=True)
        self.Release = self._rpc(ask(index.release))
        # It takes tails first, so stopping halfway would leave the damaged head on offer.
        self.Remove = self._rpc(lambda it: asyncio.shield(holdings.remove(it)), frees_bytes=True)
        self.Locate = self._rpc(ask(index.locate))
        self.Stats = self._rpc(ask(index.stats))
        self.Usage = self._rpc(ask(index.usage))
        self.Verify = self._rpc(holdings.verify, frees_bytes=True)

    def _rpc(self, call: Callable[[Any], Awaitable[Any]], *, frees_bytes: bool = False) -> Any:
        async def handle(request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
            if self._authorization:
                metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
                if not is_authorized(self._authorization, metadata.get("authorization")):
                    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing token")
            try:
                validate(request)
                reply = await call(request)
            except PoolError as error:
                code, word = next(_REFUSALS[kind] for kind in _REFUSALS if isinstance(error, kind))
                await context.abort(code, word + str(error))
            if frees_bytes:
                self._notice_garbage()
            if isinstance(reply, pb.StatsResponse):
                reply.store = self._store_url
            elif isinstance(reply, pb.LeaseResponse | pb.ReserveResponse) and reply.grant.id:
                reply.grant.store = self._store_url
            return reply

        return handle
