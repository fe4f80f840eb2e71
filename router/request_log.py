"""The log that `kvhome serve --record` writes and `kvhome why` reads: one request a line."""

from collections.abc import Mapping

import msgspec

from router.dialects.identity import SESSION_HEADERS, THREAD_HEADERS

VERSION = 1

# A list of what is kept, because a credential can come under any name.
_KEPT_HEADERS = tuple(
    dict.fromkeys(("user-agent", "x-kvhome-repair", *SESSION_HEADERS, *THREAD_HEADERS))
)


def line(path: str, headers: Mapping[str, str], body: bytes) -> bytes:
    """`headers` must answer to lower-case names. A query string may hold a key, so it goes."""
    entry = {
        "kvhome_log": VERSION,
        "path": _valid(path.partition("?")[0]),
        "headers": {name: _valid(value) for name in _KEPT_HEADERS if (value := headers.get(name))},
        "body": body.decode(errors="replace"),
    }
    return msgspec.json.encode(entry) + b"\n"


def _valid(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
