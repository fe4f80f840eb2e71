"""Where a message's text is, in any of the three dialects."""

from typing import Any

import msgspec
from msgspec import Raw

Json = dict[str, Any]

TEXT_TYPES = ("text", "input_text", "output_text")

decode = msgspec.json.Decoder().decode


def encode(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))


def content_key(holder: Json) -> str:
    """A Responses item holds a tool's result in `output`; all else uses `content`."""
    return "output" if str(holder.get("type")).endswith("_output") else "content"


def is_text(block: object) -> bool:
    return (
        isinstance(block, dict)
        and block.get("type") in TEXT_TYPES
        and isinstance(block.get("text"), str)
    )


def is_result(holder: object) -> bool:
    return isinstance(holder, dict) and (
        holder.get("role") in ("tool", "function")
        or holder.get("type") == "tool_result"
        or content_key(holder) == "output"
    )


def blocks(content: Any) -> list[Any]:
    """Text comes as strings, and any other block as it is."""
    listed = content if isinstance(content, list) else [] if content is None else [content]
    return [block["text"] if is_text(block) else block for block in listed]


def unmarked(holder: Any) -> Any:
    """Removes `cache_control` in place. Markers move on, and a request may have only a few."""
    if isinstance(holder, dict):
        holder.pop("cache_control", None)
        content = holder.get(content_key(holder))
        for block in content if isinstance(content, list) else ():
            unmarked(block)
    return holder
