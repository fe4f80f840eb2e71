"""The ledger over time, as snapshots of its totals. A turn between two of them costs nothing."""

from collections import deque
from itertools import pairwise

from router.core.ledger import Ledger

POINTS = 60
STEPS_S = {"2m": 2, "15m": 15, "2h": 120, "24h": 1440}
"""By the name of the span that `POINTS` such steps cover."""


class Timeline:
    def __init__(self) -> None:
        self.due = 0.0
        """A turn that ends at this time or later needs a `mark` before it is booked."""
        self._marks: dict[int, deque[tuple[int, Ledger]]] = {
            step: deque(maxlen=POINTS) for step in STEPS_S.values()
        }

    def mark(self, now: float, totals: Ledger) -> None:
        for step, marks in self._marks.items():
            start = _start(now, step)
            if not marks or start > marks[-1][0]:
                marks.append((start, totals))
        self.due = min(_start(now, step) + step for step in self._marks)

    def points(self, step: int, now: float, totals: Ledger) -> list[tuple[int, Ledger]]:
        """When each step began, and what was booked in it. The last one is not over."""
        marks = [*self._marks[step], (0, totals)]
        booked = {start: after - before for (start, before), (_, after) in pairwise(marks)}
        last = _start(now, step)
        starts = range(last - (POINTS - 1) * step, last + step, step)
        return [(start, booked.get(start) or Ledger()) for start in starts]


def _start(now: float, step: int) -> int:
    return int(now // step) * step
