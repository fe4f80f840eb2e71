"""Turns prompts of thousands of block IDs into a few runs each, so a replay never walks blocks."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from loadtest.traces.model import Request, Run

Measure = Callable[[int, int], Iterable[int]]
"""Given how many items and tokens of a prompt are known, the token at which each new item ends."""


@dataclass(slots=True, eq=False)
class _Strand:
    """Items that were first seen one after the other. Offsets count from the strand's start."""

    parent: "_Strand | None" = None
    fork: int = 0
    """The offset in the parent at which it leaves."""
    items: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=lambda: [0])
    """The prompt's length in tokens at each offset."""
    children: dict[tuple[int, int], "_Strand"] = field(default_factory=dict)
    cuts: set[int] = field(default_factory=set)
    stops: list[int] = field(default_factory=list)
    runs: tuple[Run, ...] = ()
    """Its segments, which end at `stops`."""
    before: tuple[Run, ...] = ()


class PrefixTree:
    """`add` every prompt of one ID space, then `finish` to give the requests their runs."""

    def __init__(self, segment_ids: Iterator[int]) -> None:
        self._segment_ids = segment_ids
        self._strands = [_Strand()]
        self._tips: list[tuple[Request, _Strand, int]] = []

    def add_blocks(self, request: Request, ids: list[int], block_tokens: int) -> int:
        end = len(ids) * block_tokens + 1
        return self.add(request, ids, lambda _, at: range(at + block_tokens, end, block_tokens))

    def add(self, request: Request, items: list[int], measure: Measure) -> int:
        """Returns how many leading items an earlier prompt had."""
        strand, known = self._strands[0], 0
        while True:
            offset = _equal_count(strand.items, items[known : known + len(strand.items)])
            known += offset
            child = strand.children.get((offset, items[known])) if known < len(items) else None
            if child is None:
                break
            strand = child
        if offset < len(strand.items):
            strand.cuts.add(offset)
            if known < len(items):
                child = _Strand(strand, offset, ends=[strand.ends[offset]])
                strand.children[offset, items[known]] = child
                self._strands.append(child)
                strand = child
        if known < len(items):
            strand.items += items[known:]
            strand.ends += measure(known, strand.ends[-1])
            offset = len(strand.items)
        self._tips.append((request, strand, offset))
        return known

    def finish(self) -> None:
        for strand in self._strands:
            strand.stops = sorted((strand.cuts | {len(strand.items)}) - {0})
            strand.runs = tuple(
                (next(self._segment_ids), strand.ends[stop] - strand.ends[start])
                for start, stop in zip([0, *strand.stops], strand.stops, strict=False)
            )
            if strand.parent:
                strand.before = _runs_to(strand.parent, strand.fork)
            strand.children.clear()
        for request, strand, offset in self._tips:
            request.runs = _runs_to(strand, offset)
            if strand.ends[offset] > request.input_tokens:
                request.runs = _clipped(request.runs, request.input_tokens)


def _runs_to(strand: _Strand, offset: int) -> tuple[Run, ...]:
    if not offset:
        return strand.before
    last = bisect_left(strand.stops, offset)
    tokens = strand.ends[offset] - strand.ends[strand.stops[last - 1] if last else 0]
    return (*strand.before, *strand.runs[:last], (strand.runs[last][0], tokens))


def _clipped(runs: tuple[Run, ...], room: int) -> tuple[Run, ...]:
    kept = []
    for segment, tokens in runs:
        if room > 0:
            kept.append((segment, min(tokens, room)))
        room -= tokens
    return tuple(kept)


def _equal_count(long: list[int], short: list[int]) -> int:
    if len(long) == len(short) and long == short:
        return len(short)
    low, high = 0, len(short)
    while low < high:
        middle = (low + high + 1) // 2
        if long[low:middle] == short[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
