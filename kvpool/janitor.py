"""Keeps the index and the store in agreement. Every replica runs one; none needs another."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from kvpool.errors import IndexDown, StoreError
from kvpool.holdings import Holdings
from kvpool.v1 import pool_pb2 as pb

log = logging.getLogger(__name__)

TEND_S = 1.0
AUDIT_S = 10.0
SWEEP_S = 600.0
RETRY_S = 2.0


class Janitor:
    def __init__(self, holdings: Holdings, on_health: Callable[[bool], Awaitable[None]]) -> None:
        self._holdings = holdings
        self._on_health = on_health
        self._garbage_made = asyncio.Event()
        self._sweep_due = asyncio.Event()
        self._epoch = self._cursor = ""

    def notice_garbage(self) -> None:
        self._garbage_made.set()

    async def run(self) -> None:
        """Each job has its own task, so that a stalled store holds up no grant's expiry."""
        await asyncio.gather(
            _repeat(self.tend, TEND_S, asyncio.Event()),
            _repeat(self._holdings.collect, TEND_S, self._garbage_made),
            _repeat(self.sweep, SWEEP_S, self._sweep_due),
            _repeat(self.audit, AUDIT_S, asyncio.Event()),
        )

    async def tend(self) -> None:
        try:
            epoch = await self._holdings.on_index(self._holdings.index.tend)
        except IndexDown:
            await self._on_health(False)
            raise
        await self._on_health(True)
        if epoch != self._epoch:
            self._epoch = epoch
            self._sweep_due.set()

    async def sweep(self) -> None:
        """Deletes bytes that the index has forgotten, as after a crash."""
        deleted = 0
        async for names in self._holdings.store.names():
            deleted += await self._holdings.collect_unknown(names)
        if deleted:
            log.info("deleted %d blobs that the index does not know", deleted)

    async def audit(self) -> None:
        """Drops entries whose bytes are gone: one page, and more for as long as it finds any."""
        while True:
            page = await self._holdings.verify(pb.VerifyRequest(cursor=self._cursor, quick=True))
            self._cursor = page.cursor
            if not page.damaged:
                return
            log.info("dropped %d entries, since bytes are gone from the store", page.dropped)


async def _repeat(job: Callable[[], Awaitable[None]], every_s: float, due: asyncio.Event) -> None:
    wait_s, failing = every_s, False
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await due.wait()
        due.clear()
        try:
            await job()
            wait_s, failing = every_s, False
        except Exception as error:
            if not failing:
                unforeseen = not isinstance(error, IndexDown | StoreError)
                log.warning("cannot %s: %s", job.__name__, error, exc_info=unforeseen)
            wait_s, failing = min(every_s, RETRY_S), True
