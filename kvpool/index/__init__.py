"""What the service needs from an index."""

from collections.abc import Iterable
from typing import Protocol

from kvpool.v1 import pool_pb2 as pb


class Index(Protocol):
    """Knows what is stored, in the contract's own messages, which the service has validated.

    Calls may block; they come from one thread. Each is atomic. An entry exists only while
    all those before it in its chain do.
    """

    def lookup(self, request: pb.LookupRequest) -> pb.LookupResponse: ...

    def lease(self, request: pb.LeaseRequest) -> pb.LeaseResponse: ...

    def reserve(self, request: pb.ReserveRequest) -> pb.ReserveResponse: ...

    def commit(self, request: pb.CommitRequest) -> pb.CommitResponse: ...

    def release(self, request: pb.ReleaseRequest) -> pb.ReleaseResponse: ...

    def remove(self, request: pb.RemoveRequest) -> pb.RemoveResponse: ...

    def locate(self, request: pb.LocateRequest) -> pb.LocateResponse: ...

    def stats(self, request: pb.StatsRequest) -> pb.StatsResponse: ...

    def granted(self, grant_id: str, *, writing: bool) -> list[pb.Blob]:
        """The blobs of a live reservation (`writing`) or lease. Raises GrantGone."""

    def take_garbage(self) -> list[str]:
        """Ends expired grants, and hands over the names of blobs that can now be deleted."""

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Those of the names that are neither committed nor reserved."""

    def close(self) -> None: ...
