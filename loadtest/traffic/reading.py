"""Reads a streamed reply as a client does. It shares no code with the gateway that it checks."""

import json
from collections.abc import Callable, Mapping
from typing import Any

NODE_HEADERS = ("x-kvhome-node", "x-served-by")
_ENDINGS = ("message_stop", "response.completed", "response.incomplete")


class BrokenReply(Exception):
    pass


class Reading:
    """Make it just before the request is sent."""

    def __init__(self, clock: Callable[[], float], node_header: str | None = None) -> None:
        self.text = ""
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.first_token_s: float | None = None
        self.total_s = 0.0
        self.headers: Mapping[str, str] = {}
        self._clock, self._began = clock, clock()
        self._node_headers = (node_header,) if node_header else NODE_HEADERS
        self._rest = b""
        self._ended = False

    @property
    def node(self) -> str | None:
        return next(
            (self.headers[name] for name in self._node_headers if name in self.headers), None
        )

    def feed(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for payload in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if payload == b"[DONE]":
                self._ended = True
                continue
            try:
                self._take(json.loads(payload))
            except (ValueError, AttributeError, TypeError, KeyError) as error:
                raise BrokenReply("the stream has a malformed event") from error

    def finish(self) -> None:
        self.feed(b"\n")
        if not self._ended:
            raise BrokenReply("the stream stopped before its last event")
        self.total_s = self._clock() - self._began
        if self.first_token_s is None:
            self.first_token_s = self.total_s

    def _take(self, event: dict[str, Any]) -> None:
        kind = event.get("type")
        if event.get("error") or kind in ("error", "response.failed"):
            raise BrokenReply("the stream has an error event")
        self._ended |= kind in _ENDINGS
        choice = (event.get("choices") or [{}])[0]
        delta = choice.get("delta") or event.get("delta") or {}
        if isinstance(delta, str):
            delta = {"text" if kind == "response.output_text.delta" else "other": delta}
        # Reasoning and tool calls are tokens too, though not text.
        generated = any(value for key, value in delta.items() if key not in ("role", "type"))
        if generated and self.first_token_s is None:
            self.first_token_s = self._clock() - self._began
        self.text += delta.get("content") or delta.get("text") or ""
        if usage := (event.get("message") or event.get("response") or event).get("usage"):
            self._count(usage)

    def _count(self, usage: dict[str, Any]) -> None:
        prompt = usage.get("prompt_tokens", usage.get("input_tokens"))
        if prompt is None:
            return
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        read = usage.get("cache_read_input_tokens")
        self.prompt_tokens = prompt + (read or 0) + (usage.get("cache_creation_input_tokens") or 0)
        self.cached_tokens = details.get("cached_tokens", read)
