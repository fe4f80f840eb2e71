"""Puts a turn before the repairer, and its result before placement and the client."""

import asyncio
from dataclasses import replace

from router.core.dispatcher import Dispatcher, Turn
from router.dialects.base import Body
from router.prober import Prober
from router.proxy.call import Call
from router.repair.repairer import Repaired, Repairer, Request


class Repairs:
    def __init__(self, repairer: Repairer, dispatcher: Dispatcher, prober: Prober) -> None:
        self.repairer = repairer
        self._dispatcher = dispatcher
        self._prober = prober

    def apply(self, call: Call, turn: Turn, fields: Body | None) -> Repaired | None:
        prompt, thread = turn.prompt, turn.thread
        warm, context_tokens = True, None
        if turn.previous:
            node = self._dispatcher.cluster.nodes.get(turn.previous.node)
            watch = self._prober.watches.get(node) if node else None
            context_tokens = watch.context_tokens if watch else None
            at_home = node and node.state == "up" and node.residency.tokens(thread.key) > 0
            warm = bool(at_home) or any(
                n.namespace for n in self._dispatcher.cluster.nodes.values()
            )
        request = Request(
            *(call.path, call.plain, call.request.headers, call.tenant, prompt.model, thread.key),
            *(warm, context_tokens, (prompt, fields)),
        )
        repaired = self.repairer.repair(request)
        if repaired and not repaired.dry_run:
            self._dispatcher.revise(turn, repaired.outline)
        return repaired

    def withdraw(self, call: Call, turn: Turn) -> None:
        """The engine refused the repaired request."""
        self.repairer.refused(call.tenant, turn.thread.key)
        self._dispatcher.revise(turn, turn.thread.sent)

    async def expire_forever(self) -> None:
        while True:
            await asyncio.sleep(5)
            self.repairer.expire()


def header_line(repaired: Repaired) -> bytes:
    rules, note = ",".join(repaired.rules), "; dry-run" if repaired.dry_run else ""
    return f"x-kvhome-repair: {rules}; saved={repaired.saved_tokens}{note}\r\n".encode()


def without_body(repaired: Repaired) -> Repaired:
    return replace(repaired, body=b"")
