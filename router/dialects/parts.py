"""Turns the JSON of one message or tool into a record that ignores all but the prompt.

Spacing, escapes, `cache_control` markers and a text's wrapping in a one-part array change
between turns without changing the prompt. Undoing that needs a full parse, so each distinct part
is parsed once and remembered by the hash of its bytes.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from mmh3 import mmh3_x64_128_digest as raw_hash

from router.core.outline import Kind, digest, record

_REMEMBERED = 65_536
_TEXT_TYPES = ("text", "input_text", "output_text")
_REPLY_TYPES = ("reasoning", "function_call", "custom_tool_call")
_ROLES = {
    "system": Kind.SYSTEM,
    "developer": Kind.SYSTEM,
    "assistant": Kind.REPLY,
    "tool": Kind.RESULT,
    "function": Kind.RESULT,
}
_NOT_PROMPT = ("cache_control", "id", "status")
_NESTED = ("content", "tool_calls", "output")
_MEDIA = re.compile(rb'(?:;base64,|"data":")[A-Za-z0-9+/]{4096}[A-Za-z0-9+/]*')
_MEDIA_SIZE = 4096
"""An image or sound counts as this many bytes of text, whatever its encoded size."""

_decode = msgspec.json.Decoder(float_hook=float).decode
_encode = msgspec.json.Encoder().encode

Described = tuple[bytes, int]
"""A part's record, and its size."""


class Memo:
    """Two generations of results: what is not used for a whole generation is forgotten."""

    def __init__(self, describe: Callable[[Any], Described]) -> None:
        self._describe = describe
        self._young: dict[bytes, Described] = {}
        self._old: dict[bytes, Described] = {}
        self._weight = 0

    def one(self, raw: msgspec.Raw) -> Described:
        key = raw_hash(raw)
        return self._young.get(key) or self._learn(key, raw)

    def many(self, raws: Sequence[msgspec.Raw]) -> list[Described]:
        found: list[Any] = list(map(self._young.get, map(raw_hash, raws)))
        index = -1
        for _ in range(found.count(None)):
            index = found.index(None, index + 1)
            found[index] = self.one(raws[index])
        return found

    def _learn(self, key: bytes, raw: msgspec.Raw) -> Described:
        described = self._old.get(key) or self._describe(_decode(raw))
        self._weight += 1 + len(described[0]) // 256
        if self._weight > _REMEMBERED:
            self._old, self._young, self._weight = self._young, {}, 0
        self._young[key] = described
        return described


def _described(value: Any, kind: Kind) -> Described:
    encoded = _encode(value)
    size = len(encoded)
    if size > _MEDIA_SIZE:
        size -= sum(m.end() - m.start() - _MEDIA_SIZE for m in _MEDIA.finditer(encoded))
    return record(digest(encoded), size, kind), size


def _plain(blocks: list[Any]) -> Any:
    for block in blocks:
        if isinstance(block, dict):
            block.pop("cache_control", None)
            if isinstance(block.get("content"), list):
                block["content"] = _plain(block["content"])
    only = blocks[0] if len(blocks) == 1 else None
    if isinstance(only, dict) and only.get("type") in _TEXT_TYPES and "text" in only:
        return only["text"]
    return blocks


def _kind(message: dict[str, Any]) -> Kind:
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str):
        item_type = str(message.get("type"))
        if item_type.endswith("_output"):
            return Kind.RESULT
        return Kind.REPLY if item_type in _REPLY_TYPES or item_type.endswith("_call") else Kind.USER
    first = content[0] if isinstance(content, list) and content else None
    if isinstance(first, dict) and first.get("type") == "tool_result":
        return Kind.RESULT
    return _ROLES.get(role, Kind.USER)


def _message(message: Any) -> Described:
    if not isinstance(message, dict):
        message = {"role": "user", "content": message}
    if message.get("type") != "item_reference":
        for key in _NOT_PROMPT:
            message.pop(key, None)
    if message.get("type") == "message":
        del message["type"]
    for key in _NESTED:
        if isinstance(message.get(key), list):
            message[key] = _plain(message[key])
    # Templates read a message by key, so the order of its keys and null values are no part of it.
    fields = {key: message[key] for key in sorted(message) if message[key] is not None}
    return _described(fields, _kind(message))


def _joined(described: list[Described]) -> Described:
    return b"".join(part for part, _ in described), sum(size for _, size in described)


def _tools(tools: Any) -> Described:
    listed = tools if isinstance(tools, list) else [] if tools is None else [tools]
    for tool in listed:
        if isinstance(tool, dict):
            tool.pop("cache_control", None)
    return _joined([_described(tool, Kind.TOOL) for tool in listed])


def _system(system: Any) -> Described:
    blocks = system if isinstance(system, list) else [system] if system else []
    return _joined([_described(_plain([block]), Kind.SYSTEM) for block in blocks])


messages = Memo(_message)
tools = Memo(_tools)
system = Memo(_system)
