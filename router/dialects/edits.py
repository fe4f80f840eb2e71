"""The only changes made to a request's bytes: setting one top-level field, all else untouched."""

import re
from typing import Any

import msgspec
from msgspec import Raw

from router.dialects.base import Body


def set_field(data: bytes, name: bytes, old: Raw, value: object) -> bytes:
    """`data` is a JSON object, and `old` the field's present value, empty if it has none."""
    encoded = msgspec.json.encode(value)
    key = b'"' + name + b'"'
    if old and data.count(key) == 1 and not _may_be_disguised(data, name):
        start = data.index(key) + len(key)
        colon = re.compile(rb"\s*:\s*").match(data, start)
        if colon and data.startswith(bytes(old), colon.end()):
            return data[: colon.end()] + encoded + data[colon.end() + len(old) :]
    # Where the key repeats, every engine's parser takes the last.
    end = data.rindex(b"}")
    view = memoryview(data)
    comma = b"" if _EMPTY.match(data) else b","
    return b"".join((view[:end], comma, key, b":", encoded, view[end:]))


_EMPTY = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{\s*\}")


def _may_be_disguised(data: bytes, name: bytes) -> bool:
    """Whether the key could also be there in a spelling with escapes."""
    return any(b"\\u00%x" % high in data for high in {letter >> 4 for letter in name})


def ask_for_usage(data: bytes, body: Body) -> bytes | None:
    """The request with `include_usage` set, or None if it needs no change."""
    if body.stream is not True:
        return None
    options: Any = None
    if body.stream_options:
        try:
            options = msgspec.json.decode(body.stream_options)
        except (ValueError, RecursionError):
            return None
    if options is None:
        options = {}
    if not isinstance(options, dict) or options.get("include_usage") not in (None, False):
        return None
    # This one has no effect until usage is asked for, and would then alter every event.
    options.pop("continuous_usage_stats", None)
    return set_field(
        data, b"stream_options", body.stream_options, options | {"include_usage": True}
    )
