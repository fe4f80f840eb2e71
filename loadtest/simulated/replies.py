"""A turn's reply in each dialect, whole or as events, with usage where vLLM puts it."""

import itertools
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from loadtest.simulated.engine import Profile, Turn

Json = dict[str, Any]


def _data(payload: Json) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: " + kind.encode() + b"\n" + _data({"type": kind, **fields})


class Reply(ABC):
    id_prefix: str

    def __init__(self, turn: Turn, body: Json, profile: Profile) -> None:
        self.id = self.id_prefix + secrets.token_hex(8)
        self.turn, self.body, self.profile = turn, body, profile
        self.created = int(time.time())

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def token(self, text: str) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...


class Completion(Reply):
    id_prefix = "cmpl-"
    kind = chunk_kind = "text_completion"

    def whole(self) -> Json:
        return self._envelope(self.kind, self._choice(self.turn.reply, "stop")) | self._usage()

    def opening(self) -> bytes:
        return b""

    def token(self, text: str) -> bytes:
        return _data(self._envelope(self.chunk_kind, self._choice(text, None)))

    def closing(self) -> bytes:
        events = _data(self._envelope(self.chunk_kind, self._choice("", "stop")))
        options = self.body.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            events += _data(self._envelope(self.chunk_kind) | self._usage())
        return events + b"data: [DONE]\n\n"

    def _choice(self, text: str, finish: str | None) -> Json:
        return {"text": text, "finish_reason": finish}

    def _envelope(self, kind: str, *choices: Json) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.profile.model,
            "choices": [{"index": 0, "logprobs": None, **choice} for choice in choices],
        }

    def _usage(self) -> Json:
        turn = self.turn
        details = {"cached_tokens": turn.found_tokens} if self.profile.reports_cached else None
        usage = {
            "prompt_tokens": turn.prompt_tokens,
            "total_tokens": turn.prompt_tokens + turn.output_tokens,
            "completion_tokens": turn.output_tokens,
            "prompt_tokens_details": details,
        }
        return {"usage": usage}


class Chat(Completion):
    id_prefix = "chatcmpl-"
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def whole(self) -> Json:
        message = {"role": "assistant", "content": self.turn.reply}
        choice = {"message": message, "finish_reason": "stop"}
        return self._envelope(self.kind, choice) | self._usage()

    def opening(self) -> bytes:
        choice = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return _data(self._envelope(self.chunk_kind, choice))

    def _choice(self, text: str, finish: str | None) -> Json:
        return {"delta": {"content": text}, "finish_reason": finish}


class Message(Reply):
    id_prefix = "msg_"

    def whole(self) -> Json:
        content = [{"type": "text", "text": self.turn.reply}]
        return self._message(content, "end_turn", self._usage())

    def opening(self) -> bytes:
        usage = {"input_tokens": self.turn.prompt_tokens, "output_tokens": 0}
        return _event("message_start", message=self._message([], None, usage)) + _event(
            "content_block_start", index=0, content_block={"type": "text", "text": ""}
        )

    def token(self, text: str) -> bytes:
        return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def closing(self) -> bytes:
        delta = {"stop_reason": "end_turn", "stop_sequence": None}
        return (
            _event("content_block_stop", index=0)
            + _event("message_delta", delta=delta, usage=self._usage())
            + _event("message_stop")
        )

    def _message(self, content: list[Json], stop: str | None, usage: Json) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self.profile.model,
            "stop_reason": stop,
            "stop_sequence": None,
            "usage": usage,
        }

    def _usage(self) -> Json:
        turn = self.turn
        usage = {"input_tokens": turn.prompt_tokens, "output_tokens": turn.output_tokens}
        if self.profile.reports_cached:
            usage["input_tokens"] -= turn.found_tokens
            usage["cache_creation_input_tokens"] = 0
            usage["cache_read_input_tokens"] = turn.found_tokens
        return usage


class Response(Reply):
    id_prefix = "resp_"

    def __init__(self, turn: Turn, body: Json, profile: Profile) -> None:
        super().__init__(turn, body, profile)
        self._sequence = itertools.count()
        self._item_id = "msg_" + secrets.token_hex(8)

    def whole(self) -> Json:
        turn = self.turn
        # vLLM says 0 here, not nothing, when it is not asked to report cached tokens.
        cached = turn.found_tokens if self.profile.reports_cached else 0
        usage = {
            "input_tokens": turn.prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": turn.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": turn.prompt_tokens + turn.output_tokens,
        }
        return self._response("completed", [self._item("completed", self._part())], usage)

    def opening(self) -> bytes:
        response = self._response("in_progress", [], None)
        return (
            self._event("created", response=response)
            + self._event("in_progress", response=response)
            + self._event("output_item.added", output_index=0, item=self._item("in_progress"))
            + self._part_event("content_part.added", part=self._part())
        )

    def token(self, text: str) -> bytes:
        return self._part_event("output_text.delta", delta=text, logprobs=[])

    def closing(self) -> bytes:
        whole = self.whole()
        return (
            self._part_event("output_text.done", text=self.turn.reply, logprobs=[])
            + self._part_event("content_part.done", part=self._part())
            + self._event("output_item.done", output_index=0, item=whole["output"][0])
            + self._event("completed", response=whole)
        )

    def _event(self, kind: str, **fields: Any) -> bytes:
        return _event("response." + kind, sequence_number=next(self._sequence), **fields)

    def _part_event(self, kind: str, **fields: Any) -> bytes:
        return self._event(kind, item_id=self._item_id, output_index=0, content_index=0, **fields)

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.turn.reply, "annotations": []}

    def _item(self, status: str, *parts: Json) -> Json:
        item = {"id": self._item_id, "type": "message", "role": "assistant", "status": status}
        return {**item, "content": parts}

    def _response(self, status: str, output: list[Json], usage: Json | None) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.profile.model,
            "status": status,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "previous_response_id": self.body.get("previous_response_id"),
            "usage": usage,
        }


BY_PATH: dict[str, type[Reply]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/messages": Message,
    "/v1/responses": Response,
}
