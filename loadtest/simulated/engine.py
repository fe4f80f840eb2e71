"""What a turn costs: a queue, a cache look-up, a load from the pool, prefill and decode."""

import asyncio
import random
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import mmh3

from kvpool.client import Namespace, PoolClient
from loadtest.simulated.cache import BlockCache, chain
from loadtest.simulated.template import BYTES_PER_TOKEN, count_tokens

_WORDS = [f" {a}{b}{c}" for a in "bdfgklmnprstvz" for b in "aeiou" for c in "bdgklmnprstx"]
_MAX_PENDING_SAVES = 256
_LOAD_DEADLINE_S = 2.0


@dataclass
class Profile:
    """The defaults are far faster than any GPU, to suit tests."""

    model: str = "simulated"
    capacity_tokens: int = 2_000_000
    context_tokens: int = 2_000_000
    block_tokens: int = 64
    prefill_tokens_per_s: float = 1_000_000
    load_tokens_per_s: float = 20_000_000
    decode_tokens_per_s: float = 10_000
    output_tokens: int = 8
    """The length of a reply whose request sets no limit. One that does is filled to it."""
    longest_reply_tokens: int = 1_000_000
    reports_cached: bool = True
    any_model: bool = False
    """Whether it answers to every model's name, as llama.cpp does."""


@dataclass
class Counters:
    """Of turns that were answered to the end. `cached_tokens` leaves out `pool_tokens`."""

    turns: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    pool_tokens: int = 0
    output_tokens: int = 0

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens - self.pool_tokens

    def add(self, turn: "Turn") -> None:
        self.turns += 1
        self.prompt_tokens += turn.prompt_tokens
        self.cached_tokens += turn.cached_tokens
        self.pool_tokens += turn.pool_tokens
        self.output_tokens += turn.output_tokens


@dataclass
class Turn:
    prompt: bytes = field(repr=False)
    output_tokens: int
    salt: str = ""
    tag: str = ""
    cached_tokens: int = 0
    pool_tokens: int = 0
    load_s: float = 0.0
    reply: str = ""

    @property
    def prompt_tokens(self) -> int:
        return count_tokens(self.prompt)

    @property
    def found_tokens(self) -> int:
        return self.cached_tokens + self.pool_tokens


class Engine:
    """One run of an engine, from its start to its death."""

    def __init__(self, profile: Profile, pool: PoolClient | None) -> None:
        self.profile = profile
        self.namespace = f"simulated/{profile.model}/{profile.block_tokens}"
        self.boot = secrets.token_hex(8)
        self.started_at = time.time()
        self.counters = Counters()
        self.cache = BlockCache(profile.capacity_tokens // profile.block_tokens)
        self.active = self.waiting = self.active_tokens = 0
        self._pool = pool
        self._block_bytes = profile.block_tokens * BYTES_PER_TOKEN
        self._prefilling = asyncio.Lock()
        self._saving = asyncio.Lock()
        self._saves: set[asyncio.Task[bool]] = set()

    async def prefill(self, turn: Turn) -> None:
        profile = self.profile
        keys = self._keys(turn, turn.prompt)
        # An engine always computes the last token, to have something to sample from.
        usable = keys[: (turn.prompt_tokens - 1) // profile.block_tokens]
        self.waiting += 1
        try:
            await self._prefilling.acquire()
        finally:
            self.waiting -= 1
        try:
            cached = self.cache.match(usable)
            turn.cached_tokens = cached * profile.block_tokens
            if self._pool and cached < len(usable):
                await self._load(self._pool, turn, usable, cached)
            await asyncio.sleep(
                (turn.prompt_tokens - turn.found_tokens) / profile.prefill_tokens_per_s
            )
            self.cache.store(keys)
        finally:
            self._prefilling.release()

    async def decode(self, turn: Turn) -> AsyncIterator[str]:
        """The reply's tokens, which depend on the prompt alone."""
        words = random.Random(mmh3.hash128(turn.prompt)).choices(_WORDS, k=turn.output_tokens)
        began = time.monotonic()
        for index, word in enumerate(words):
            delay = began + index / self.profile.decode_tokens_per_s - time.monotonic()
            if delay > 0.001:
                await asyncio.sleep(delay)
            yield word
        turn.reply = "".join(words)
        text = turn.prompt + turn.reply.encode()
        keys = self._keys(turn, text)
        self.cache.store(keys)
        if self._pool and keys and len(self._saves) < _MAX_PENDING_SAVES:
            save = asyncio.create_task(self._save(self._pool, turn, keys, text))
            self._saves.add(save)
            save.add_done_callback(self._saves.discard)

    async def flush(self) -> tuple[int, int]:
        """Waits for the saves under way, and returns how many worked and how many failed."""
        done = (await asyncio.wait(self._saves))[0] if self._saves else ()
        results = [not save.cancelled() and save.result() for save in done]
        return sum(results), len(results) - sum(results)

    async def stop(self) -> None:
        for save in self._saves:
            save.cancel()
        await asyncio.gather(*self._saves, return_exceptions=True)

    def _keys(self, turn: Turn, text: bytes) -> list[bytes]:
        return chain(text, self._block_bytes, turn.salt.encode())

    async def _load(self, pool: PoolClient, turn: Turn, keys: list[bytes], start: int) -> None:
        began = time.monotonic()
        blocks = await pool.load_blocks(
            Namespace(self.namespace, turn.salt), keys, start=start, deadline_s=_LOAD_DEADLINE_S
        )
        if not turn.prompt.startswith(b"".join(blocks), start * self._block_bytes):
            raise RuntimeError("the pool gave blocks of another prompt")
        if blocks:
            turn.pool_tokens = len(blocks) * self.profile.block_tokens
            await asyncio.sleep(turn.pool_tokens / self.profile.load_tokens_per_s)
            turn.load_s = time.monotonic() - began

    async def _save(self, pool: PoolClient, turn: Turn, keys: list[bytes], text: bytes) -> bool:
        """A block's text stands in for its KV, so that a wrong block would show."""
        size = self._block_bytes
        async with self._saving:
            stored = await pool.save_blocks(
                Namespace(self.namespace, turn.salt),
                keys,
                [text[at * size : (at + 1) * size] for at in range(len(keys))],
                tokens_per_block=self.profile.block_tokens,
                tag=turn.tag,
            )
        return stored == len(keys)
