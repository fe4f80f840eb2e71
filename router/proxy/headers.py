"""Which headers cross the gateway, in each direction."""

from collections.abc import Sequence

Pairs = Sequence[tuple[bytes, bytes]]
Names = tuple[bytes, ...]

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade content-length".split()
)
NOT_TO_NODES = _HOP_BY_HOP | {b"host", b"expect", b"accept-encoding"}
CREDENTIALS = frozenset({b"authorization", b"x-api-key"})
_NOT_TO_CLIENTS = _HOP_BY_HOP | {b"x-accel-buffering", b"x-request-id", b"alt-svc"}
_OURS = b"x-kvhome-"
_PLAIN_CONNECTION = (b"keep-alive", b"close")
_MOST_LAYOUTS = 512
_LONGEST_LAYOUT = 2048

_layouts: dict[tuple[Names, frozenset[bytes]], tuple[bytes, Names]] = {}


def for_node(pairs: Pairs, connection: str | None, dropped: frozenset[bytes]) -> bytes:
    if not pairs:
        return b""
    if connection and connection != "keep-alive":
        dropped = dropped | _named_by(connection.encode(errors="replace"))
    names, values = zip(*pairs)  # noqa: B905
    return (_layouts.get((names, dropped)) or _layout(names, dropped))[0] % values


def for_client(pairs: Pairs) -> tuple[bytes, dict[bytes, bytes]]:
    """The lines to pass on, and all values by lower-case name."""
    if not pairs:
        return b"", {}
    names, values = zip(*pairs)  # noqa: B905
    template, lowered = _layouts.get((names, _NOT_TO_CLIENTS)) or _layout(names, _NOT_TO_CLIENTS)
    by_name = dict(zip(lowered, values))  # noqa: B905
    connection = by_name.get(b"connection")
    if connection and connection not in _PLAIN_CONNECTION:
        template, _ = _layout(names, _NOT_TO_CLIENTS | _named_by(connection))
    return template % values, by_name


def _layout(names: Names, dropped: frozenset[bytes]) -> tuple[bytes, Names]:
    """A program sends the same names each time, so what to keep is stored as a format string."""
    lowered = tuple(name.lower() for name in names)
    template = b""
    for name, low in zip(names, lowered, strict=True):
        kept = low not in dropped and not low.startswith(_OURS)
        template += name.replace(b"%", b"%%") + b": %b\r\n" if kept else b"%.0b"
    if sum(map(len, (*names, *dropped))) <= _LONGEST_LAYOUT:
        if len(_layouts) >= _MOST_LAYOUTS:
            _layouts.clear()
        _layouts[names, dropped] = template, lowered
    return template, lowered


def _named_by(connection: bytes) -> set[bytes]:
    return {name.strip() for name in connection.lower().split(b",")}
