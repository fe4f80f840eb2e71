"""The chat template: turns a request of any dialect into the text that the engine caches.

It shares no code with the gateway's outline, so that one can be checked against the other.
"""

from typing import Any

import msgspec

BYTES_PER_TOKEN = 4
END = b"<end>"
_TEXT_TYPES = ("text", "input_text", "output_text")
_NOT_RENDERED = ("cache_control", "id", "status", "annotations", "logprobs")


def count_tokens(text: bytes) -> int:
    return -(-len(text) // BYTES_PER_TOKEN)


def render(path: str, body: dict[str, Any], earlier: bytes = b"") -> bytes:
    """`earlier` is a stored response's text. Raises ValueError for a body with no prompt."""
    field = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(path, "messages")
    messages = body.get(field)
    if field == "prompt" and messages and isinstance(messages, str | list):
        return _content(messages)
    if field == "input" and isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        raise ValueError(f"`{field}` is missing or malformed.")
    return b"".join([earlier or _head(body), *map(_message, messages), b"<assistant>"])


def _head(body: dict[str, Any]) -> bytes:
    effort = [body.get("reasoning_effort"), body.get("thinking")]
    effort += [_field(body.get(name), "effort") for name in ("reasoning", "output_config")]
    sections = {
        b"<effort>": [setting for setting in effort if setting],
        b"<tools>": body.get("tools"),
        b"<system>": body.get("system") or body.get("instructions"),
    }
    return b"".join(tag + _content(value) + END for tag, value in sections.items() if value)


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _message(message: dict[str, Any]) -> bytes:
    role = str(message.get("role") or message.get("type")).encode()
    rest = {k: v for k, v in message.items() if k not in ("role", "type", "content")}
    return b"<%s>%s%s%s" % (role, _content(message.get("content")), _content(rest), END)


def _content(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, list):
        return b"".join(map(_content, value))
    if not isinstance(value, dict):
        return b"" if value is None else msgspec.json.encode(value)
    if value.get("type") in _TEXT_TYPES:
        return _content(value.get("text"))
    return b"".join(
        b"%s:%s;" % (key.encode(), _content(item))
        for key, item in value.items()
        if item is not None and key not in _NOT_RENDERED
    )
