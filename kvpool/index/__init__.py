"""What the service needs from an index."""

import hashlib
import json
from collections.abc import Sequence
from typing import Protocol

from kvpool.v1 import pool_pb2 as pb

MAX_KEYS = 20_000_000
"""Bounds the index itself, which the byte budget does not when blobs are tiny."""
MAX_TAGS = 1_000_000
MAX_GARBAGE = 1_000_000
"""Past this, the bytes of dropped entries are left for a sweep to find."""
MAX_GRANTS = 4096
MAX_TTL_S = 900
PAGE = 500
"""About how much is listed or dropped in one call, so that look-ups never wait long."""


def digest(namespace: pb.Namespace) -> bytes:
    fields = [namespace.engine, namespace.tenant, namespace.adapter]
    return hashlib.sha256(json.dumps(fields).encode()).digest()


class Index(Protocol):
    """Knows what is stored, in the contract's own messages, which the service has validated.

    Calls may block, and may raise IndexDown. Each is atomic. An entry exists only while all
    those before it in its chain do.
    """

    threads: int
    """How many calls it takes at a time."""
    lookup_waits: bool
    """If not, a look-up is cheaper than a hop to a thread, and may run beside those calls."""

    def lookup(self, request: pb.LookupRequest) -> pb.LookupResponse: ...

    def lease(self, request: pb.LeaseRequest) -> pb.LeaseResponse: ...

    def reserve(self, request: pb.ReserveRequest) -> pb.ReserveResponse: ...

    def commit(self, request: pb.CommitRequest) -> pb.CommitResponse: ...

    def release(self, request: pb.ReleaseRequest) -> pb.ReleaseResponse: ...

    def remove(self, request: pb.RemoveRequest) -> pb.RemoveResponse:
        """Drops up to PAGE entries, tails first. Call it until it drops fewer."""

    def locate(self, request: pb.LocateRequest) -> pb.LocateResponse: ...

    def stats(self, request: pb.StatsRequest) -> pb.StatsResponse: ...

    def usage(self, request: pb.UsageRequest) -> pb.UsageResponse: ...

    def blobs(self, cursor: str, count: int) -> tuple[list[pb.Blob], str]:
        """About `count` committed blobs, and the next cursor. The first and the last are empty."""

    def granted(self, grant_id: str, *, writing: bool) -> list[pb.Blob]:
        """The blobs of a live reservation (`writing`) or lease. Raises GrantGone."""

    def tend(self) -> str:
        """Ends expired grants. Returns a word that changes when the index has lost its contents."""

    def garbage(self) -> list[str]:
        """Up to PAGE blobs to delete from the store. They are offered until `collected`."""

    def collected(self, names: Sequence[str]) -> None: ...

    def unknown(self, names: Sequence[str]) -> list[str]:
        """Those of the names that are neither committed nor reserved."""

    def close(self) -> None: ...
