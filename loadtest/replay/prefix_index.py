"""A router's guess at one node's cache: the prefixes that it has sent there."""

import math
from collections import OrderedDict

from loadtest.traces import Run


class PrefixIndex:
    def __init__(
        self, capacity: int | None = None, life_s: float = math.inf, first_tokens: int = 2**62
    ) -> None:
        self._capacity = capacity or math.inf
        self._life_s = life_s
        self._first_tokens = first_tokens
        self._entries: OrderedDict[int, tuple[int, float]] = OrderedDict()
        self._tokens = 0

    def match(self, runs: tuple[Run, ...], now: float) -> tuple[int, float]:
        """The leading tokens that it has, and when the last of them were sent."""
        found, sent_at = 0, 0.0
        for segment, tokens in runs:
            entry = self._entries.get(segment)
            if entry is None or now - entry[1] > self._life_s:
                break
            present, sent_at = entry
            if present < tokens:
                return found + present, sent_at
            found += tokens
        return found, sent_at

    def store(self, runs: tuple[Run, ...], now: float) -> None:
        entries, room, kept = self._entries, self._first_tokens, []
        for segment, tokens in runs:
            if room > 0:
                kept.append((segment, min(tokens, room)))
            room -= tokens
        for segment, tokens in reversed(kept):
            present = entries.pop(segment, (0, now))[0]
            entries[segment] = max(tokens, present), now
            self._tokens += max(0, tokens - present)
        while entries:
            oldest, (tokens, sent_at) = next(iter(entries.items()))
            excess = tokens if now - sent_at > self._life_s else self._tokens - self._capacity
            if excess < tokens:
                if excess > 0:
                    entries[oldest] = tokens - int(excess), sent_at
                    self._tokens -= int(excess)
                break
            del entries[oldest]
            self._tokens -= tokens
