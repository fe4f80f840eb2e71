"""A session goes from one real llama-server to another."""

import asyncio

import pytest

from tests.llama.rig import ROUTES, damage_blobs, eventually, flip_a_bit, metric, prose


@pytest.mark.parametrize("tag", ["ab12", None])
@pytest.mark.parametrize("dialect", ROUTES)
async def test_a_moved_turn_is_loaded_and_says_what_it_would_at_home(rig, dialect, tag):
    a, b = await asyncio.gather(rig.node(), rig.node("-t", "2", "-c", "8192"))
    chat = rig.chat(dialect, tag)
    await chat.say(a.url, prose(1))
    await rig.flush(a)
    assert (await chat.say(a.url, prose(2, 300))).from_pool == 0
    assert await rig.flush(a) == {"saved": 1, "failed": 0}
    assert (await rig.client.stats()).entries == 1

    before = await metric(rig.http, b.url, "prompt_tokens_total")
    moved = await chat.fork().say(b.url, "go on")
    computed = await metric(rig.http, b.url, "prompt_tokens_total") - before
    at_home = await chat.say(a.url, "go on")

    assert computed < 0.05 * moved.prompt_tokens
    assert (moved.text, moved.from_pool) == (at_home.text, at_home.cached)
    assert float(moved.headers["x-kvhome-pool-seconds"]) > 0


async def test_the_gateway_can_find_a_save_that_nobody_asked_for(rig):
    node = await rig.node()
    answer = await rig.chat(tag="ab").say(node.url, prose(1))
    (stored,) = await eventually(lambda: rig.client.locate("ab"))
    assert stored.namespace == (await rig.health(node.url))["namespace"]
    assert answer.prompt_tokens <= stored.tokens <= answer.prompt_tokens + 16


@pytest.mark.parametrize("tag", ["ab", None])
async def test_an_edited_history_loads_what_is_left_of_it(rig, tag):
    a, b = await asyncio.gather(rig.node(), rig.node())
    chat = rig.chat(tag=tag)
    await chat.say(a.url, prose(1, 2000))
    await rig.flush(a)
    chat.history[0]["content"] = prose(1, 2000)[:1200] + prose(2, 800)
    assert 1200 <= (await chat.say(b.url, "go on")).from_pool < 1220


async def test_a_stale_slot_is_replaced_and_a_tag_alone_loads_nothing(rig):
    a, b = await asyncio.gather(rig.node(), rig.node())
    chat = rig.chat(tag="ab")
    await chat.say(a.url, prose(1))
    await rig.flush(a)
    await chat.say(b.url, prose(2))
    await rig.flush(b)
    back = await chat.say(a.url, "go on")
    assert back.from_pool > 3000
    stranger = await rig.chat(tag="ab").say(b.url, prose(3))
    assert stranger.headers["x-kvhome-pool-tokens"] == "0"


@pytest.mark.parametrize("damage", [flip_a_bit, lambda data: data[:-1]], ids=["flipped", "cut"])
async def test_a_damaged_snapshot_is_recomputed_and_then_mended(rig, damage):
    a, b = await asyncio.gather(rig.node(), rig.node())
    chat = rig.chat(tag="ab")
    await chat.say(a.url, prose(1))
    await rig.flush(a)
    damage_blobs(rig.cluster.directory / "pool", damage)
    right = await chat.fork().say(rig.engine().url, "go on")
    moved = await chat.say(b.url, "go on")
    assert (moved.text, moved.cached) == (right.text, 0)
    assert (await rig.client.stats()).damaged == 1
    assert await rig.flush(b) == {"saved": 1, "failed": 0}
    assert (await rig.client.stats()).entries == 1


async def test_wrong_kv_would_show_in_the_tiny_models_text(rig, models):
    """Without this, equal texts would prove nothing."""
    ours, other = rig.engine(), rig.engine(model=models[1])
    chat = rig.chat(id_slot=0)
    await chat.say(other.url, prose(1))
    right = await chat.fork().say(ours.url, "go on")
    await rig.http.post(other.url + "/slots/0?action=save", json={"filename": "x"})
    (rig.cluster.slot_dir(other.port) / "x").rename(rig.cluster.slot_dir(ours.port) / "x")
    await rig.http.post(ours.url + "/slots/0?action=restore", json={"filename": "x"})
    wrong = await chat.say(ours.url, "go on")
    assert wrong.cached > 1000
    assert wrong.text != right.text


async def test_whatever_changes_kv_changes_the_namespace(rig, models, tmp_path):
    (tmp_path / "copy.gguf").write_bytes(models[0].read_bytes())
    variants = [["--rope-freq-base", "500"], ["-ctk", "f32"], ["-np", "1"], ["-fa", "off"]]
    nodes = await asyncio.gather(
        rig.node(model="copy.gguf"),  # Relative to the engine's directory, not to ours.
        rig.node(),
        rig.node(model=models[1]),
        *(rig.node(*flags) for flags in variants),
    )
    copied, *names = [(await rig.health(node.url))["namespace"] for node in nodes]
    assert copied == names[0]
    assert len(set(names)) == len(names)


async def test_mixed_hardware_still_tells_weights_and_layouts_apart(rig, models):
    nodes = await asyncio.gather(
        rig.node("--rope-freq-base", "10001", mixed_hardware=True),
        rig.node(mixed_hardware=True),
        rig.node(model=models[1], mixed_hardware=True),
        rig.node("-ctk", "f32", mixed_hardware=True),
    )
    nearly_equal, *names = [(await rig.health(node.url))["namespace"] for node in nodes]
    assert nearly_equal == names[0]
    assert len(set(names)) == 3


async def test_an_engine_that_restarts_with_another_model_gets_none_of_the_old_kv(rig, models):
    node = await rig.node()
    chat = rig.chat(tag="ab")
    await chat.say(node.url, prose(1))
    await rig.flush(node)
    right = await chat.fork().say(rig.engine(model=models[1]).url, "go on")
    before = await rig.health(node.url)
    # Both calls block the agent's loop, so it never sees the engine down.
    node.engine.kill()
    rig.engine(model=models[1], port=node.engine.port)
    answer = await chat.say(node.url, "go on")
    after = await rig.health(node.url)
    assert (answer.text, answer.cached) == (right.text, 0)
    assert after["boot"] != before["boot"]
    assert after["namespace"] != before["namespace"]


async def test_an_engine_that_restarts_as_it_was_is_refilled(rig):
    node = await rig.node()
    chat = rig.chat(tag="ab")
    await chat.say(node.url, prose(1))
    await rig.flush(node)
    node.engine.kill()
    rig.engine(port=node.engine.port)
    assert (await chat.say(node.url, "go on")).from_pool > 1500
