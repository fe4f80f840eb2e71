"""Calls the pool's service, at whichever of its replicas answers."""

import asyncio
from typing import Any

import grpc

from kvpool.access import bearer, join_address, split_address
from kvpool.v1 import pool_pb2 as pb
from kvpool.v1 import pool_pb2_grpc
from kvpool.validate import MAX_MESSAGE_BYTES

PATIENCE_S = 2.0
"""How long one replica may keep a call while another is yet to be tried."""

_CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Despite its name, this one is the time that an attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 2000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 2 * MAX_MESSAGE_BYTES),
]
_ANOTHER_MAY_ANSWER = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
}


class Replicas:
    """Stays with one until it fails or is too slow. Any of them honours another's grants."""

    def __init__(self, target: str, token: str | None) -> None:
        """Raises PoolError for a malformed target or token. Connects at the first call."""
        given = [address for address in target.split(",") if address.strip()] or [target]
        self._order = list(dict.fromkeys(map(split_address, given)))
        self.target = ",".join(join_address(*address) for address in self._order)
        self.authorization = bearer(token)
        self._metadata = [("authorization", self.authorization)] if self.authorization else None
        self._links: dict[tuple[str, int], tuple[grpc.aio.Channel, Any]] = {}

    async def call(self, method: str, request: object, patience_s: float = PATIENCE_S) -> Any:
        """Raises the last replica's error. Repeating a call costs at worst an unused grant."""
        *earlier, last = self._order
        for address in earlier:
            try:
                return await self._call(address, method, request, patience_s)
            except grpc.aio.AioRpcError as error:
                if error.code() not in _ANOTHER_MAY_ANSWER:
                    raise
        return await self._call(last, method, request, None)

    async def close(self) -> None:
        links, self._links = self._links, {}
        for channel, _ in links.values():
            await channel.close(None)

    async def _call(
        self, address: tuple[str, int], method: str, request: object, timeout_s: float | None
    ) -> Any:
        if address not in self._links:
            channel = grpc.aio.insecure_channel(
                f"dns:///{join_address(*address)}", _CHANNEL_OPTIONS
            )
            self._links[address] = channel, pool_pb2_grpc.PoolServiceStub(channel)  # type: ignore[no-untyped-call]
        call = getattr(self._links[address][1], method)
        try:
            reply = await call(request, metadata=self._metadata, timeout=timeout_s)
        except (grpc.aio.AioRpcError, asyncio.CancelledError) as error:
            # A caller's deadline comes as a cancellation.
            if isinstance(error, asyncio.CancelledError) or error.code() in _ANOTHER_MAY_ANSWER:
                self._order.sort(key=address.__eq__)
            raise
        if isinstance(reply, pb.LeaseResponse | pb.ReserveResponse):
            port = reply.grant.store.removeprefix("http://:")
            if port.isdigit():
                reply.grant.store = f"http://{join_address(address[0], int(port))}"
        return reply
