"""Times a moved turn on real llama.cpp, loaded from the pool against recomputed."""

import asyncio
import json
import os
import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import click

from loadtest.llama.cluster import Cluster, Node, drain

_NOUNS = ["mill", "river", "bridge", "barge", "market", "granary", "orchard", "forge", "harbour"]


class Reply(NamedTuple):
    text: str
    first_token_s: float
    prompt_tokens: int
    recomputed: int


async def _ask(url: str, messages: list[dict[str, str]], session: str) -> Reply:
    body: dict[str, Any] = {"model": "model", "messages": messages, "stream": True}
    body |= {"temperature": 0, "max_tokens": 24}
    text, first_token_s, timings = "", 0.0, dict[str, int]()
    async with aiohttp.ClientSession(
        headers={"x-session-id": session}, timeout=aiohttp.ClientTimeout(), raise_for_status=True
    ) as http:
        started = time.perf_counter()
        async with http.post(url + "/v1/chat/completions", json=body) as reply:
            async for line in reply.content:
                event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
                timings = event.get("timings", timings)
                for choice in event.get("choices", []):
                    text += choice["delta"].get("content") or ""
                if text and not first_token_s:
                    first_token_s = time.perf_counter() - started
    return Reply(text, first_token_s, timings["cache_n"] + timings["prompt_n"], timings["prompt_n"])


async def _notes(engine_url: str, tokens: int) -> str:
    """Generated text of about that many tokens, by the engine's own count."""
    pick = random.Random(0).choice
    lines = [f"The {pick(_NOUNS)} stands north of the {pick(_NOUNS)}.\n" for _ in range(tokens)]
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        request = {"content": "".join(lines[:100])}
        async with http.post(engine_url + "/tokenize", json=request) as reply:
            per_line = len((await reply.json())["tokens"]) / 100
    return "".join(lines[: round(tokens / per_line)])


def _measure(cluster: Cluster, model: Path, tokens: int, flags: list[str]) -> dict[str, Reply]:
    pool = cluster.pool()
    nodes = [cluster.node(model, pool, *flags) for _ in range(2)]
    gateway, admin = cluster.gateway(nodes, pool)
    messages: list[dict[str, str]] = []

    def turn(question: str) -> Reply:
        messages.append({"role": "user", "content": question})
        reply = asyncio.run(_ask(gateway, messages, "move"))
        messages.append({"role": "assistant", "content": reply.text})
        return reply

    turn(asyncio.run(_notes(nodes[0].engine.url, tokens)) + "What do these notes describe?")
    at_home = turn("What stands north of the mill?")
    home = max(nodes, key=lambda node: asyncio.run(_computed(node)))
    drain(home, admin)
    home.kill()
    loaded = turn("What stands north of the river?")
    cold = cluster.engine(model, *flags)
    recomputed = asyncio.run(_ask(cold.url, messages[:-1], "cold"))
    return {"at home (the turn before)": at_home, "loaded": loaded, "recomputed": recomputed}


async def _computed(node: Node) -> float:
    async with aiohttp.ClientSession() as http, http.get(node.url + "/metrics") as reply:
        metrics = dict(line.split(" ", 1) for line in (await reply.text()).splitlines())
    return float(metrics["llamacpp:prompt_tokens_total"])


def _default_model() -> Path:
    path = Path.home() / ".cache" / "kvhome" / "SmolLM2-135M-Instruct-f16.gguf"
    if not path.exists():
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        try:
            from loadtest.llama.smollm import write_smollm
        except ImportError as error:
            raise click.ClickException("run: pip install gguf huggingface-hub") from error
        path.parent.mkdir(parents=True, exist_ok=True)
        write_smollm(path)
    return path


@click.command(
    help=__doc__,
    context_settings={"show_default": True},
    epilog="Example: python -m loadtest.llama.move --tokens 2000 -- -t 4",
)
@click.option("--tokens", type=click.IntRange(100), default=2000, help="Length of the history.")
@click.option(
    "--model",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="A GGUF file. Without it, SmolLM2-135M-Instruct is downloaded and converted.",
)
@click.option("--llama-server", default="llama-server", help="The engine's program.")
@click.argument("engine_flags", nargs=-1)
def main(tokens: int, model: Path | None, llama_server: str, engine_flags: tuple[str, ...]) -> None:
    program = shutil.which(llama_server)
    if program is None:
        raise click.ClickException(f"{llama_server} is not on PATH: name it with --llama-server")
    flags = ["-c", str(2 * tokens + 2048), *engine_flags]
    model = model or _default_model()
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(Path(directory), os.path.abspath(program)) as cluster,
    ):
        replies = _measure(cluster, model, tokens, flags)
    click.echo(f"{'turn':26}{'prompt tokens':>14}{'recomputed':>12}{'first token':>13}")
    for name, r in replies.items():
        click.echo(f"{name:26}{r.prompt_tokens:14}{r.recomputed:12}{r.first_token_s:11.2f} s")
    loaded, recomputed = replies["loaded"], replies["recomputed"]
    click.echo(f"\nrecomputed / loaded: {recomputed.first_token_s / loaded.first_token_s:.1f}")
    click.echo(f"loaded text:     {loaded.text!r}\nrecomputed text: {recomputed.text!r}")
    if loaded.recomputed > loaded.prompt_tokens / 2:
        raise click.ClickException("the moved turn was not loaded from the pool")


if __name__ == "__main__":
    main()
