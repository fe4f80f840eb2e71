"""The official SDKs, through the gateway."""

import anthropic
import openai
import pytest

from tests.simulated.cluster import cluster
from tests.simulated.sdk import MODEL, ask, every_dialect, streamed_or_not

TEXT = "word" * 1000


@every_dialect
@streamed_or_not
async def test_an_sdk_gets_what_the_node_would_give_it(dialect, stream):
    async with cluster(1) as rig:
        cold, warm = [await ask(rig.gateway.url, dialect, stream, TEXT) for _ in range(2)]
        ledger = await rig.ledger()
        assert warm == await ask(rig.nodes["node-0"].url, dialect, stream, TEXT)
    assert (cold.text, cold.cached, warm.cached) == (warm.text, 0, 960)
    assert ledger["prompt_tokens"] == cold.prompt + warm.prompt
    assert (ledger["tokens"]["cached"], ledger["output_tokens"]) == (960, 2 * cold.output)


async def test_a_stream_that_asks_for_no_usage_gets_none_but_is_counted():
    async with (
        cluster(1) as rig,
        openai.AsyncOpenAI(base_url=rig.gateway.url + "/v1", api_key="k") as sdk,
    ):
        messages = [{"role": "user", "content": TEXT}]
        stream = await sdk.chat.completions.create(model=MODEL, messages=messages, stream=True)
        chunks = [chunk async for chunk in stream]
        assert all(chunk.choices and chunk.usage is None for chunk in chunks)
        assert (await rig.ledger())["prompt_tokens"] == rig.counted("prompt_tokens") > 1000


async def test_stored_responses_are_found_among_four_nodes():
    async with (
        cluster() as rig,
        openai.AsyncOpenAI(base_url=rig.gateway.url + "/v1", api_key="k") as sdk,
    ):
        assert [model.id async for model in sdk.models.list()] == [MODEL]
        for number in range(8):
            first = await sdk.responses.create(model=MODEL, input=f"{number} {TEXT}")
            second = await sdk.responses.create(
                model=MODEL, input="Go on.", previous_response_id=first.id
            )
            assert second.usage.input_tokens_details.cached_tokens == 960
            assert (await sdk.responses.retrieve(second.id)).output_text == second.output_text


async def test_each_sdk_understands_the_gateways_own_errors():
    request = {"model": "other", "max_tokens": 8, "messages": [{"role": "user", "content": "Hi"}]}
    async with cluster(1) as rig:
        async with openai.AsyncOpenAI(base_url=rig.gateway.url + "/v1", api_key="k") as sdk:
            with pytest.raises(openai.NotFoundError) as refusal:
                await sdk.chat.completions.create(**request)
            assert refusal.value.code == "model_not_found"
        async with anthropic.AsyncAnthropic(base_url=rig.gateway.url, api_key="k") as sdk:
            with pytest.raises(anthropic.NotFoundError) as refusal:
                await sdk.messages.create(**request)
            assert refusal.value.body["error"]["type"] == "not_found_error"
