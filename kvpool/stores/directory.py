"""Blobs as files in a directory. All calls block."""

import contextlib
import os
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from kvpool.checksum import CHUNK_BYTES
from kvpool.errors import InvalidRequest
from kvpool.v1 import pool_pb2 as pb

PRESENT, ABSENT = b"\1", b"\0"
"""In a download, one of these comes before each blob. ABSENT ends the download."""

_NAME = re.compile("[0-9a-f]{32}-[0-9]{1,12}")


class Directory:
    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700, exist_ok=True)
        self.root = root

    def holds(self, blobs: Iterable[pb.Blob]) -> bool:
        try:
            return all((self.root / b.name).stat().st_size == b.size_bytes for b in blobs)
        except FileNotFoundError:
            return False

    def names(self) -> Iterator[str]:
        with os.scandir(self.root) as files:
            yield from (file.name for file in files if _NAME.fullmatch(file.name))

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.root / name).unlink(missing_ok=True)

    def download(self, blobs: Iterable[pb.Blob]) -> Generator[bytes, None, None]:
        """The blobs with their markers, gathered into chunks that are worth a thread's hop."""
        pieces: list[bytes] = []
        size = 0
        with contextlib.closing(self._pieces(blobs)) as source:
            for piece in source:
                pieces.append(piece)
                size += len(piece)
                if size >= CHUNK_BYTES:
                    yield b"".join(pieces)
                    pieces, size = [], 0
        yield b"".join(pieces)

    def _pieces(self, blobs: Iterable[pb.Blob]) -> Generator[bytes, None, None]:
        for blob in blobs:
            if not self.holds([blob]):
                yield ABSENT
                return
            with (self.root / blob.name).open("rb", buffering=0) as file:
                yield PRESENT
                while piece := file.read(min(CHUNK_BYTES, blob.size_bytes)):
                    yield piece


class Upload:
    """Cuts a stream into the files of a reservation."""

    def __init__(self, directory: Directory, blobs: Iterable[pb.Blob]) -> None:
        self._root = directory.root
        self._blobs = deque(blobs)
        self._written = 0

    @property
    def complete(self) -> bool:
        return not self._blobs

    def write(self, data: bytes | bytearray) -> None:
        rest = memoryview(data)
        while rest:
            if self.complete:
                raise InvalidRequest("the upload is longer than its reservation")
            blob = self._blobs[0]
            piece = rest[: blob.size_bytes - self._written]
            # "x", so that a second upload cannot change bytes which the first has written.
            with (self._root / blob.name).open("ab" if self._written else "xb") as file:
                file.write(piece)
            self._written += len(piece)
            rest = rest[len(piece) :]
            if self._written == blob.size_bytes:
                self._blobs.popleft()
                self._written = 0
