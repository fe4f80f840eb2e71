"""The table of live leases and reservations."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from kvpool.errors import GrantGone, TooManyGrants
from kvpool.index import MAX_GRANTS, MAX_TTL_S
from kvpool.v1 import pool_pb2 as pb


@dataclass
class Grant:
    blobs: list[pb.Blob]
    pinned: int | None
    """The deepest entry that it relies on. Only leaves are evicted, so this keeps the chain."""
    reservation: pb.ReserveRequest | None = None
    first_key: int = 0
    expires: float = 0

    @property
    def reserved_bytes(self) -> int:
        return sum(blob.size_bytes for blob in self.blobs)


class Grants:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._live: dict[str, Grant] = {}
        self.reserved_bytes = 0
        self.reserved_names: set[str] = set()

    def add(self, grant: Grant, ttl_ms: int) -> pb.Grant:
        if len(self._live) >= MAX_GRANTS:
            raise TooManyGrants(f"the pool has {MAX_GRANTS} transfers under way")
        grant.expires = self._clock() + min(ttl_ms / 1000, MAX_TTL_S)
        grant_id = secrets.token_hex(16)
        self._live[grant_id] = grant
        if grant.reservation:
            self.reserved_bytes += grant.reserved_bytes
            self.reserved_names.update(blob.name for blob in grant.blobs)
        return pb.Grant(id=grant_id, blobs=grant.blobs)

    def get(self, grant_id: str, *, writing: bool) -> Grant:
        grant = self._live.get(grant_id)
        if not grant or grant.expires <= self._clock() or writing != bool(grant.reservation):
            raise GrantGone("no such reservation" if writing else "no such lease")
        return grant

    def pop(self, grant_id: str) -> Grant | None:
        grant = self._live.pop(grant_id, None)
        if grant and grant.reservation:
            self.reserved_bytes -= grant.reserved_bytes
            self.reserved_names.difference_update(blob.name for blob in grant.blobs)
        return grant

    def expired(self) -> list[str]:
        now = self._clock()
        return [grant_id for grant_id, grant in self._live.items() if grant.expires <= now]

    def pinned(self) -> set[int]:
        return {grant.pinned for grant in self._live.values() if grant.pinned is not None}
