"""The checksum of stored bytes: MurmurHash3 x64 128. It detects damage, not forgery."""

from pathlib import Path

import mmh3

CHUNK_BYTES = 1 << 20
Checksum = mmh3.mmh3_x64_128


def of_bytes(data: bytes) -> bytes:
    return mmh3.mmh3_x64_128_digest(data)


def of_file(path: Path) -> bytes:
    checksum = Checksum()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            checksum.update(chunk)
    return checksum.digest()
