"""Reads a TOML file into a struct, and names the line of what is wrong with it."""

import re
import tomllib
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from loadtest.traces import InputError

MAX_BYTES = 1 << 20

T = TypeVar("T")


class TomlFile(Generic[T]):
    def __init__(self, path: Path, kind: type[T]) -> None:
        self._path = path
        try:
            with path.open(encoding="utf-8-sig") as file:
                self._text = file.read(MAX_BYTES + 1)
            if len(self._text) > MAX_BYTES:
                raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
            self.value = msgspec.convert(tomllib.loads(self._text), kind)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            found = re.search(r"at line (\d+)", str(error))
            line = found[1] if found else len(self._text.splitlines())
            raise InputError(f"{path}, line {line}: not TOML: {error}") from None
        except msgspec.ValidationError as error:
            raise self._invalid(str(error)) from None

    def fault(self, message: str, table: str = "", index: int = 0, key: str = "") -> InputError:
        """About `key` in the table `[[table]]` number `index`, as far as those can be found."""
        at = 0
        name = re.escape(table)
        if table and (found := list(re.finditer(rf"(?m)^[ \t]*\[\[\s*{name}\s*\]\]", self._text))):
            at = found[min(index, len(found) - 1)].start()
        elif table and (inline := re.search(rf"(?m)^[ \t]*{name}\s*=", self._text)):
            braces = [brace.start() for brace in re.compile("{").finditer(self._text, inline.end())]
            at = braces[index] if index < len(braces) else inline.start()
        assignment = re.compile(rf"(?m)^[^#\n]*?(?<!\w){re.escape(key)}\s*[=\]]")
        if key and (assigned := assignment.search(self._text, self._text.rfind("\n", 0, at) + 1)):
            at = assigned.start()
        line = 1 + self._text.count("\n", 0, at)
        return InputError(f"{self._path}, line {line}: {message}")

    def _invalid(self, message: str) -> InputError:
        place = re.search(r"`\$(?:\.(\w+)\[(\d+)\])?(?:\.(\w+))*`", message)
        unknown = re.search(r"unknown field `(.*?)`", message)
        table, index, key = place.groups("") if place else ("", "", "")
        return self.fault(message, table, int(index or 0), unknown[1] if unknown else key)
