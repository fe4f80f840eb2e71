"""Prices each node in seconds, and picks the cheapest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Protocol

from router.core.cluster import Candidates
from router.core.node import Node
from router.core.ring import Ring
from router.weights import Weights

PRICE_ALL_UP_TO = 16
_RING_NEIGHBOURS = 6
_CHILL_S = 2.0


@dataclass(slots=True)
class Demand:
    """A turn, as placement sees it."""

    key: int
    """The session's place on the ring."""
    tokens: int
    home: str | None = None
    thread: int = 0
    reusable: int = 0
    """Leading tokens that the thread's previous turn had too."""
    head: int = 0
    head_tokens: int = 0
    head_worth: float = 1.0
    """The share of a cached head's worth that should draw this turn to a node."""
    begun_elsewhere: bool = False
    """It has no home here but has a history: another gateway may have put it on the ring."""
    pooled: Mapping[str, int] = field(default_factory=dict)
    """Tokens of the thread that the pool has, by namespace."""


class Price(NamedTuple):
    """Weighted seconds."""

    node: str
    wait: float
    compute: float
    others: float
    memory: float
    stickiness: float

    @property
    def total(self) -> float:
        return self.wait + self.compute + self.others + self.memory + self.stickiness


class Choice(NamedTuple):
    node: Node
    prices: tuple[Price, ...] = ()


class Policy(Protocol):
    def choose(self, demand: Demand, candidates: Candidates, ring: Ring, now: float) -> Choice: ...


def resident_tokens(node: Node, demand: Demand, head_worth: float = 1.0) -> int:
    own = min(node.residency.tokens(demand.thread), demand.reusable)
    if own >= demand.head_tokens:
        return own
    return max(own, int(min(node.residency.tokens(demand.head), demand.head_tokens) * head_worth))


def prefill_seconds(node: Node, demand: Demand, resident: int) -> float:
    """To make the whole prompt resident, with a load from the pool where that is faster."""
    computing = node.prefill.seconds_per_token
    seconds = max(0, demand.tokens - resident) * computing
    if demand.pooled and node.namespace:
        loadable = min(demand.pooled.get(node.namespace, 0), demand.reusable or demand.tokens)
        seconds -= max(0, loadable - resident) * max(0, computing - node.loading.seconds_per_token)
    return max(0.0, seconds)


class Placement:
    def __init__(self, weights: Weights, warm_up_s: float = 0.0) -> None:
        self.weights = weights
        self.warm_up_s = warm_up_s

    def choose(self, demand: Demand, candidates: Candidates, ring: Ring, now: float) -> Choice:
        nodes = candidates.nodes
        preferred = nodes.get(demand.home) if demand.home else None
        settled = preferred is not None or (demand.begun_elsewhere and demand.home is None)
        stickiness = self.weights.stickiness_s if settled else self.weights.ring_stickiness_s
        if preferred is None:
            preferred = next(nodes[name] for name in ring.walk(demand.key) if name in nodes)
        first = self.price(preferred, demand, now, 0.0)
        if first.total <= stickiness:  # No other node can be cheaper.
            return Choice(preferred, (first,))

        if len(nodes) <= PRICE_ALL_UP_TO:
            rivals = nodes
        else:
            near = islice((n for n in ring.walk(demand.key) if n in nodes), _RING_NEIGHBOURS)
            rivals = {name: nodes[name] for name in near}
            rivals.update((node.name, node) for node in candidates.quietest(now))
        others = (node for node in rivals.values() if node is not preferred)
        prices = (first, *(self.price(node, demand, now, stickiness) for node in others))
        return Choice(nodes[min(prices, key=lambda price: price.total).node], prices)

    def price(self, node: Node, demand: Demand, now: float, stickiness: float) -> Price:
        weights = self.weights
        resident = resident_tokens(node, demand, demand.head_worth)
        prefill_s = prefill_seconds(node, demand, resident)
        running = node.all_running / node.spec.weight
        others = memory = 0.0
        if running:
            others = running * weights.others * (prefill_s + weights.batch_delay_s)
            others += running * _CHILL_S * node.health.chill(now, self.warm_up_s)
        if capacity := node.residency.capacity:
            active = node.residency.active_tokens(since=now - weights.active_s)
            needed = max(0, demand.tokens - resident)
            overflow = max(active, node.engine.kv_usage * capacity) + needed - capacity
            memory = weights.memory * max(0, min(needed, overflow)) * node.prefill.seconds_per_token
        wait = weights.wait * node.queued_s(now)
        return Price(node.name, wait, weights.compute * prefill_s, others, memory, stickiness)
