"""Finds the side requests that only what follows them gives away. A live gateway can't wait."""

from collections import deque
from dataclasses import dataclass

from router.core import gist
from router.core.outline import Outline
from router.core.sessions import Thread
from router.core.verdict import SUMMARY_CACHED, Closeup
from router.why.rows import Row

_WINDOW = 200
_LONGEST_TITLE_REQUEST = 16_384


@dataclass(slots=True)
class _Held:
    row: Row
    thread: Thread
    may_be_title: bool = False
    may_be_summary: bool = False
    lines: frozenset[int] = frozenset()


class Hindsight:
    """A title request comes before its conversation, and one for a summary may only append."""

    def __init__(self) -> None:
        self._held: deque[_Held] = deque()

    def add(self, row: Row, thread: Thread, outline: Outline, closeup: Closeup | None) -> list[Row]:
        held = _Held(row, thread)
        lone = not outline.tools and not outline.has_reply
        if not lone:
            self._settle(row, thread, outline)
        if closeup and outline.messages and row.verdict in ("first", "append"):
            held.may_be_title = lone and outline.size < _LONGEST_TITLE_REQUEST
            held.may_be_summary = bool(thread.past and thread.past.instructed)
            if held.may_be_title and thread.session.anonymous:
                held.lines = closeup.lines()
        self._held.append(held)
        final = []
        while self._held:
            oldest = self._held[0]
            if (oldest.may_be_title or oldest.may_be_summary) and len(self._held) <= _WINDOW:
                break
            final.append(self._held.popleft().row)
        return final

    def finish(self) -> list[Row]:
        return [held.row for held in self._held]

    def _settle(self, row: Row, thread: Thread, outline: Outline) -> None:
        begins = row.verdict == "first" and outline.tools and outline.messages
        lead = (
            gist.lead(outline.part(outline.opening() - 1).gist)
            if begins and outline.opening()
            else 0
        )
        for held in self._held:
            if held.thread is thread:
                if (
                    held.may_be_summary
                    and row.cause == "compaction"
                    and row.detail == SUMMARY_CACHED
                ):
                    held.row.verdict, held.row.detail = "side", SUMMARY_CACHED
                held.may_be_title = held.may_be_summary = False
            elif held.may_be_title and begins:
                same = held.thread.session is thread.session and held.thread.label == thread.label
                if same or lead in held.lines:
                    held.row.verdict, held.may_be_title = "side", False
