"""What the diagnosis says of a request."""

from typing import Literal, get_args

from msgspec import Struct

Cause = Literal["date", "system", "tools", "effort", "reminder", "pruned", "compaction", "edited"]
CAUSES: tuple[Cause, ...] = get_args(Cause)

Place = Literal["tools", "system", "settings"] | int
"""A number is an index into the request's `messages` or `input`."""


class Verdict(Struct, frozen=True, gc=False):
    kind: Literal["first", "append", "break", "side"]
    cause: Cause | None = None
    """None unless the kind is `break`."""
    at: Place | None = None
    detail: str | None = None
    """One of a few fixed words, never a client's text. `router.core.remedies` explains each."""
    lost_bytes: int = 0
    """Of this prompt, what lies after the break and had been computed before."""


FIRST = Verdict("first")
APPEND = Verdict("append")
