"""What the pool needs from a byte store. Neither side trusts it: clients verify every read."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from typing import Protocol

from kvpool.v1 import pool_pb2 as pb


class StoreError(Exception):
    """The store could not be reached, or refused. It says nothing about the stored bytes."""


class ByteStore(Protocol):
    """A client's side: moves the bytes of a grant."""

    async def write(self, grant: pb.Grant, data: AsyncIterable[bytes]) -> None:
        """Stores the grant's blobs, given one after another and cut anywhere."""

    def read(self, grant: pb.Grant) -> AsyncGenerator[bytes, None]:
        """Yields the grant's blobs in pieces, none of which spans two blobs.

        Ends early, without an error, at a blob that is gone or has the wrong size.
        """

    async def close(self) -> None: ...


class StoreKeeper(Protocol):
    """The service's side: checks uploads and collects garbage. Calls may block."""

    def holds(self, blobs: Iterable[pb.Blob]) -> bool:
        """Whether all of them are there, at their full size."""

    def names(self) -> Iterable[str]: ...

    def delete(self, names: Iterable[str]) -> None: ...
