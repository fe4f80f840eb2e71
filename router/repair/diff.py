"""The exact difference between a request and its repaired form, for people to read."""

import difflib
import json
from collections.abc import Iterator


def diff(original: bytes, repaired: bytes) -> str:
    """A unified diff, in which each hunk is headed by the field or message that it is in."""
    before, after = dict(_parts(original)), dict(_parts(repaired))
    output: list[str] = []
    for name in before | after:
        if before.get(name) != after.get(name):
            old, new = (_lines(side[name]) if name in side else [] for side in (before, after))
            hunks = list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:]
            output += [f"{line} {name}" if line.startswith("@@") else line for line in hunks]
    return "\n".join(["--- client", "+++ engine", *output]) if output else ""


def _parts(body: bytes) -> Iterator[tuple[str, object]]:
    for name, value in json.loads(body).items():
        if name in ("messages", "input") and isinstance(value, list):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
        else:
            yield name, value


def _lines(value: object) -> list[str]:
    """JSON, broken after each escaped newline too. Control characters stay escaped."""
    text = json.dumps(value, indent=1, ensure_ascii=False).replace("\\n", "\\n\n")
    return [
        line if line.isprintable() else line.encode("ascii", "backslashreplace").decode()
        for line in text.split("\n")
    ]
