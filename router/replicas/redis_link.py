"""The link between replicas: changes are published, and stored for replicas that start later.

Before a turn, a PING on the subscribed connection acts as a barrier: its answer comes after all
that Redis had published by then.
"""

import asyncio
import contextlib
import logging
import os
from collections import deque
from typing import Any

from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from router import tasks
from router.errors import SetupError
from router.replicas import messages
from router.replicas.messages import Message
from router.replicas.peers import Peers, encode

log = logging.getLogger(__name__)

STATE_LIFE_S = 6 * 3600
EDIT_LIFE_S = 7 * 24 * 3600
_MOST_UNSENT = 10_000
_TIMEOUT_S = 3.0
_RECONNECT_S = 0.25
_SLOW_AFTER_S = 0.1
"""With a PING unanswered for this long, turns stop waiting for Redis."""
_SENDER_BYTES = 8


class RedisLink:
    private = False

    def __init__(self, url: str, cluster: str, peers: Peers) -> None:
        try:
            self._pool = ConnectionPool.from_url(
                url.strip(),
                protocol=2,
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                retry=Retry(NoBackoff(), 0),
            )
            self._subscription = self._pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError) as error:
            raise SetupError(f"redis is not a URL like redis://host:6379: {error}") from None
        self.connected_at: float | None = None
        self.loaded = asyncio.Event()
        """Set once the stored state has been read, or has failed to be."""
        self._redis: Any = Redis(connection_pool=self._pool)
        self._peers = peers
        self._prefix = f"kvhome:{messages.FORMAT}:{cluster}:"
        self._channel = self._prefix + "changes"
        self._sender = os.urandom(_SENDER_BYTES)
        self._unsent: deque[Message] = deque(maxlen=_MOST_UNSENT)
        self._has_unsent = asyncio.Event()
        self._wants_ping = asyncio.Event()
        self._next_ping: list[asyncio.Future[None]] = []
        self._pings: deque[tuple[float, list[asyncio.Future[None]]]] = deque()

    def send(self, message: Message) -> None:
        if self.connected_at is not None or isinstance(message, messages.Edited):
            self._unsent.append(message)
            self._has_unsent.set()

    async def catch_up(self, deadline_s: float) -> None:
        loop = asyncio.get_running_loop()
        slow = self._pings and loop.time() - self._pings[0][0] > _SLOW_AFTER_S
        if self.connected_at is None or slow or not deadline_s:
            return
        answered: asyncio.Future[None] = loop.create_future()
        self._next_ping.append(answered)
        self._wants_ping.set()
        timer = loop.call_later(deadline_s, _resolve, answered)
        try:
            await answered
        finally:
            timer.cancel()

    async def run(self) -> None:
        reported = False
        try:
            while True:
                try:
                    await self._stay_connected()
                except (RedisError, OSError) as error:
                    if self.connected_at is not None or not reported:
                        log.warning("going on without Redis: %s", error)
                    reported = True
                self.loaded.set()
                await self._disconnect()
                await asyncio.sleep(_RECONNECT_S)
        finally:
            await self._disconnect()

    async def _stay_connected(self) -> None:
        await self._subscription.send_command("SUBSCRIBE", self._channel)
        await self._subscription.read_response()
        self.connected_at = asyncio.get_running_loop().time()
        log.info("sharing state through Redis")
        jobs = [
            asyncio.create_task(job())
            for job in (self._listen, self._ping, self._write, self._load)
        ]
        try:
            await asyncio.gather(*jobs)
        finally:
            await tasks.cancel(jobs, again_s=0.05)

    async def _disconnect(self) -> None:
        self.connected_at = None
        self._pings.clear()
        self._next_ping.clear()
        with contextlib.suppress(RedisError, OSError):
            await self._subscription.disconnect(nowait=True)
            await self._pool.disconnect()

    async def _listen(self) -> None:
        # Our own heartbeats come back here, so silence for `_TIMEOUT_S` means a dead connection.
        while True:
            kind, *_, data = await self._subscription.read_response()
            if kind == b"pong":
                for answered in self._pings.popleft()[1]:
                    _resolve(answered)
            elif kind == b"message" and not data.startswith(self._sender):
                self._peers.hear(data[_SENDER_BYTES:], self)

    async def _ping(self) -> None:
        while True:
            await self._wants_ping.wait()
            self._wants_ping.clear()
            self._pings.append((asyncio.get_running_loop().time(), self._next_ping))
            self._next_ping = []
            await self._subscription.send_command("PING", check_health=False)

    async def _write(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            pipeline = self._redis.pipeline(transaction=False)
            while self._unsent:
                self._queue(pipeline, self._unsent.popleft())
            # A Redis that is out of memory refuses to store, but still publishes.
            await pipeline.execute(raise_on_error=False)

    def _queue(self, pipeline: Any, message: Message) -> None:
        data, stored = encode(message), self._prefix + "state:"
        pipeline.publish(self._channel, self._sender + data)
        match message:
            case messages.ThreadState():
                pipeline.set(f"{stored}thread:{message.key:016x}", data, ex=STATE_LIFE_S)
            case messages.ResponseState():
                pipeline.set(f"{stored}response:{message.key:016x}", data, ex=STATE_LIFE_S)
            case messages.Released() if message.threads:
                pipeline.delete(*(f"{stored}thread:{key:016x}" for key in message.threads))
            case messages.Edited():
                for edit in message.edits:
                    one = encode(messages.Edited([edit]))
                    pipeline.set(f"{stored}node:{edit.spec.url}", one, ex=EDIT_LIFE_S)

    async def _load(self) -> None:
        cursor = None
        while cursor != 0:
            cursor, keys = await self._redis.scan(cursor or 0, self._prefix + "state:*", 500)
            for data in await self._redis.mget(keys) if keys else ():
                if data:
                    self._peers.hear(data, self)
        self.loaded.set()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
