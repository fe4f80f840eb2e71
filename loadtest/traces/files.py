"""Finds the trace files in a file, folder or archive, and names the place of a fault in one."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar

import msgspec

from loadtest.traces.model import InputError

MAX_FILE_BYTES = 1 << 30

T = TypeVar("T")

_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}
_TRACE_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.(gz|xz|bz2))?$", re.IGNORECASE)
_TAR_NAME = re.compile(r"\.(tar(\.(gz|xz|bz2))?|tgz|txz)$", re.IGNORECASE)
_DAMAGE = (OSError, EOFError, lzma.LZMAError, zlib.error, tarfile.TarError, zipfile.BadZipFile)


class Text(NamedTuple):
    """A file, or a part of one."""

    name: str
    data: bytes
    first_line: int = 1

    def lines(self) -> Iterator["Text"]:
        for number, line in enumerate(io.BytesIO(self.data), self.first_line):
            if not line.isspace():
                yield Text(self.name, line, number)

    def fault(self, message: str, offset: int = 0) -> InputError:
        line = self.first_line + self.data.count(b"\n", 0, min(offset, len(self.data) - 1))
        return InputError(f"{self.name}, line {line}: {message}")

    def fault_in(self, part: msgspec.Raw, message: str, offset: int = 0) -> InputError:
        return self.fault(message, self.data.find(bytes(part)) + offset)

    def decode(self, decoder: msgspec.json.Decoder[T], part: msgspec.Raw | None = None) -> T:
        try:
            return decoder.decode(self.data if part is None else part)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            byte = re.search(r"\(byte (\d+)\)", str(error))
            offset = int(byte[1]) if byte else len(self.data) if "truncated" in str(error) else 0
            if part is None:
                raise self.fault(str(error), offset) from None
            raise self.fault_in(part, str(error), offset) from None


def texts(path: Path) -> Iterator[Text]:
    """In a folder or archive, only files named like JSON count, and no hidden ones."""
    try:
        if path.is_dir():
            for file in sorted(path.rglob("*")):
                name = file.relative_to(path).as_posix()
                if file.is_file() and (_is_trace(name) or _is_archive(name)):
                    yield from texts(file)
        elif _TAR_NAME.search(path.name):
            with tarfile.open(path) as tar:
                for member in tar:
                    if member.isfile() and _is_trace(member.name):
                        stream = tar.extractfile(member)
                        assert stream is not None
                        yield _read(f"{path}:{member.name}", stream)
        elif path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                for name in filter(_is_trace, archive.namelist()):
                    yield _read(f"{path}:{name}", archive.open(name))
        else:
            yield _read(str(path), path.open("rb"))
    # zipfile raises RuntimeError for a password or an unknown compression.
    except (*_DAMAGE, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or str(error).splitlines()[0].rstrip(":")
        raise InputError(f"cannot read {path}: {reason}") from None


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") and part != ".." for part in PurePosixPath(name).parts)


def _is_trace(name: str) -> bool:
    return bool(_TRACE_NAME.search(name)) and not _is_hidden(name)


def _is_archive(name: str) -> bool:
    return bool(_TAR_NAME.search(name) or name.lower().endswith(".zip")) and not _is_hidden(name)


def _read(name: str, stream: IO[bytes]) -> Text:
    opener = _OPENERS.get(PurePosixPath(name).suffix.lower())
    whole = io.BytesIO()
    with stream, opener(stream) if opener else stream as plain:
        while chunk := plain.read(1 << 22):
            whole.write(chunk)
            if whole.tell() > MAX_FILE_BYTES:
                raise InputError(f"{name} unpacks to over {MAX_FILE_BYTES >> 20} MiB; split it")
    return Text(name, whole.getvalue().removeprefix(b"\xef\xbb\xbf"))
