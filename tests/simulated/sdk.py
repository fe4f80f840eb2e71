"""One turn through an official SDK, in any dialect."""

import warnings
from typing import NamedTuple

import anthropic
import openai
import pytest

MODEL = "simulated"
every_dialect = pytest.mark.parametrize("dialect", ["chat", "completions", "responses", "messages"])
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Answer(NamedTuple):
    text: str
    prompt: int
    cached: int
    output: int


async def ask(url, dialect, stream, text):
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": not stream}
    if dialect == "messages":
        client = anthropic.AsyncAnthropic(base_url=url, **options)
    else:
        client = openai.AsyncOpenAI(base_url=url + "/v1", **options)
    turn = {"chat": _chat, "completions": _text, "responses": _responses, "messages": _messages}
    async with client:
        return await turn[dialect](client, stream, text)


def _openai_answer(text, usage):
    cached = usage.prompt_tokens_details.cached_tokens
    return Answer(text, usage.prompt_tokens, cached, usage.completion_tokens)


async def _chat(client, stream, text):
    request = {"model": MODEL, "messages": [{"role": "user", "content": text}]}
    if stream:
        options = {"include_usage": True}
        async with client.chat.completions.stream(**request, stream_options=options) as events:
            reply = await events.get_final_completion()
    else:
        reply = await client.chat.completions.create(**request)
    return _openai_answer(reply.choices[0].message.content, reply.usage)


async def _text(client, stream, text):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The SDK deprecates this dialect.
        return await _complete(client, stream, text)


async def _complete(client, stream, text):
    if stream:
        events = await client.completions.create(
            model=MODEL, prompt=text, stream=True, stream_options={"include_usage": True}
        )
        chunks = [chunk async for chunk in events]
    else:
        chunks = [await client.completions.create(model=MODEL, prompt=text)]
    return _openai_answer("".join(c.text for k in chunks for c in k.choices), chunks[-1].usage)


async def _responses(client, stream, text):
    if stream:
        async with client.responses.stream(model=MODEL, input=text) as events:
            reply = await events.get_final_response()
    else:
        reply = await client.responses.create(model=MODEL, input=text)
    usage = reply.usage
    cached = usage.input_tokens_details.cached_tokens
    return Answer(reply.output_text, usage.input_tokens, cached, usage.output_tokens)


async def _messages(client, stream, text):
    request = {"model": MODEL, "max_tokens": 8, "messages": [{"role": "user", "content": text}]}
    if stream:
        async with client.messages.stream(**request) as events:
            reply = await events.get_final_message()
    else:
        reply = await client.messages.create(**request)
    usage = reply.usage
    cached = usage.cache_read_input_tokens
    return Answer(reply.content[0].text, usage.input_tokens + cached, cached, usage.output_tokens)
