"""A prefix cache of whole blocks, keyed by a hash chain."""

from collections import OrderedDict
from collections.abc import Sequence

import mmh3


def chain(text: bytes, block_bytes: int, seed: bytes = b"") -> list[bytes]:
    """One key per whole block. Equal keys mean equal prefixes."""
    keys, key = [], seed
    for end in range(block_bytes, len(text) + 1, block_bytes):
        key = mmh3.mmh3_x64_128_digest(key + text[end - block_bytes : end])
        keys.append(key)
    return keys


class BlockCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._blocks: OrderedDict[bytes, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._blocks)

    def match(self, keys: Sequence[bytes]) -> int:
        return next((at for at, key in enumerate(keys) if key not in self._blocks), len(keys))

    def store(self, keys: Sequence[bytes]) -> None:
        # Backwards, so that a chain loses its tail before its head.
        for key in reversed(keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self.capacity:
            self._blocks.popitem(last=False)
