"""Which headers cross the gateway, in each direction."""

from collections.abc import Iterable
from typing import NamedTuple

Pairs = Iterable[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade content-length".split()
)
NOT_TO_NODES = _HOP_BY_HOP | {b"host", b"expect", b"accept-encoding"}
CREDENTIALS = frozenset({b"authorization", b"x-api-key"})
_NOT_TO_CLIENTS = _HOP_BY_HOP | {b"x-accel-buffering", b"x-request-id", b"alt-svc"}
_OURS = b"x-kvhome-"
_NOTED = frozenset(
    b"content-type content-length content-encoding transfer-encoding connection retry-after "
    b"x-kvhome-pool-tokens x-kvhome-pool-seconds".split()
)
_PLAIN_CONNECTION = (b"keep-alive", b"close")


class ReplyHeaders(NamedTuple):
    lines: bytes
    """Those for the client."""
    noted: dict[bytes, bytes]
    """Those that the gateway reads, by lower-case name."""


def for_node(pairs: Pairs, connection: str | None, dropped: frozenset[bytes]) -> bytes:
    if connection and connection != "keep-alive":
        dropped = dropped | _named_by(connection.encode(errors="replace"))
    return b"".join(
        [
            b"%b: %b\r\n" % pair
            for pair in pairs
            if (name := pair[0].lower()) not in dropped and not name.startswith(_OURS)
        ]
    )


def for_client(pairs: Pairs, dropped: frozenset[bytes] = _NOT_TO_CLIENTS) -> ReplyHeaders:
    lines, noted = [], {}
    for pair in pairs:
        name = pair[0].lower()
        if name in _NOTED:
            noted[name] = pair[1]
        if name not in dropped and not name.startswith(_OURS):
            lines.append(b"%b: %b\r\n" % pair)
    connection = noted.get(b"connection")
    if connection and connection not in _PLAIN_CONNECTION and dropped is _NOT_TO_CLIENTS:
        return for_client(pairs, dropped | _named_by(connection))
    return ReplyHeaders(b"".join(lines), noted)


def _named_by(connection: bytes) -> set[bytes]:
    return {name.strip() for name in connection.lower().split(b",")}
