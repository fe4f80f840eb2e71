"""The values that the pool's client takes and returns."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpool.v1 import pool_pb2 as pb


@dataclass(frozen=True)
class Namespace:
    """KV is shared only where all three are equal."""

    engine: str
    """The fingerprint of all that makes KV compatible."""
    salt: str = field(default="", repr=False)
    """The tenant's secret. Only a digest of it leaves this process."""
    adapter: str = ""

    def message(self) -> pb.Namespace:
        salt = self.salt.encode(errors="surrogatepass")
        tenant = hashlib.sha256(salt).hexdigest() if salt else ""
        return pb.Namespace(engine=self.engine, tenant=tenant, adapter=self.adapter)

    def chain(self, keys: Sequence[bytes]) -> pb.Chain:
        return pb.Chain(namespace=self.message(), keys=keys)


class Match(NamedTuple):
    """The longest stored prefix. A snapshot's tokens and bytes may reach past its keys."""

    keys: int = 0
    tokens: int = 0
    size_bytes: int = 0


class Stored(NamedTuple):
    namespace: str
    """The engine's fingerprint, without salt or adapter."""
    tokens: int
    size_bytes: int


class PoolStats(NamedTuple):
    entries: int
    used_bytes: int
    reserved_bytes: int
    budget_bytes: int
    saves: int
    saved_bytes: int
    loads: int
    loaded_bytes: int
    evictions: int
    damaged: int
    expired: int
