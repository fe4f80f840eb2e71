"""Background jobs that are sure to end when told to."""

import asyncio
import logging
from collections.abc import Collection, Coroutine
from contextlib import AsyncExitStack
from typing import Any

log = logging.getLogger(__name__)


async def cancel(tasks: Collection[asyncio.Task[Any]], again_s: float = 1.0) -> None:
    """Python 3.11's `wait_for`, which redis-py uses, can swallow a cancellation."""
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=again_s)


def spawn(stack: AsyncExitStack, job: Coroutine[Any, Any, object]) -> None:
    """Runs the job until the stack closes."""
    task = asyncio.create_task(job)
    task.add_done_callback(_report_failure)
    stack.push_async_callback(cancel, [task])


def _report_failure(task: asyncio.Task[object]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("a background job has failed", exc_info=error)
