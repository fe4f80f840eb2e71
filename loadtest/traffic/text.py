"""Made-up text that costs a JSON parser what source code does."""

import random

_SYLLABLES = [c + v for c in "bdfgklmnprstvz" for v in "aeiou"]
_WORDS = [a + b + end for a in _SYLLABLES for b in _SYLLABLES for end in ("", "n")]
_SHAPES = ["{} "] * 16 + ["{}. ", "{}\n", '"{}" ', "{}()\n    "]
_PIECES = [_SHAPES[at % len(_SHAPES)].format(word) for at, word in enumerate(_WORDS)]


def prose(rng: random.Random, size: int) -> str:
    """Exactly `size` ASCII characters, with some that JSON must escape."""
    return "".join(rng.choices(_PIECES, k=size // 5 + 1))[:size]
