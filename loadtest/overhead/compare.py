"""Runs each workload through each gateway in turn, and sets the costs side by side."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import aiohttp
import uvloop
from rich.table import Table

from loadtest.overhead.programs import Program
from loadtest.overhead.workloads import WORKLOADS, WrongReply, drive

RIVALS = ("vllm-router", "smg")
TARGETS = {"small": 1.0, "agent": 0.4, "event": 1.0, "paced": 1.0}
_DIRECT = "no gateway"


def _run(name: str, url: str, workload: str, seed: str, count: int, at_once: int) -> list[float]:
    sessions = WORKLOADS[workload].make(f"{workload}-{seed}", count)
    try:
        return uvloop.run(drive(url, sessions.items(), at_once, WORKLOADS[workload].events))
    except (WrongReply, aiohttp.ClientError, TimeoutError) as error:
        raise WrongReply(f"{name} failed the {workload} workload: {error!r}") from error


def cpu_us(name: str, gateway: Program, workload: str, seed: str) -> float:
    """Per request, or per event of a stream."""
    shape, before = WORKLOADS[workload], gateway.cpu_s()
    requests = len(_run(name, gateway.url, workload, seed, shape.sessions, shape.at_once))
    return (gateway.cpu_s() - before) * 1e6 / (requests * (shape.events or 1))


def compare(
    gateways: Mapping[str, Program],
    upstream: str,
    workloads: Sequence[str],
    rounds: int,
    progress: Callable[[str], None],
) -> dict[str, dict[str, Any]]:
    cpu: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    waits: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    urls = {_DIRECT: upstream} | {name: gateway.url for name, gateway in gateways.items()}
    for workload in workloads:
        progress(f"{workload}: warm-up")
        shape = WORKLOADS[workload]
        for name, gateway in gateways.items():
            _run(name, gateway.url, workload, "warm", shape.sessions // 4, shape.at_once)
        for number in range(rounds):
            progress(f"{workload}: round {number + 1} of {rounds}")
            for name, gateway in gateways.items():
                cpu[name, workload].append(cpu_us(name, gateway, workload, str(number)))
            for name, url in urls.items():
                timed = _run(name, url, workload, f"timed{number}", shape.timed_sessions, 1)
                waits[name, workload] += timed

    def figures(name: str, workload: str) -> dict[str, Any]:
        median = statistics.median(cpu[name, workload])
        rivals = [statistics.median(cpu[r, workload]) for r in RIVALS if r in gateways]
        return {
            "cpu_us": median,
            "rounds_us": cpu[name, workload],
            "ratio": median / min(rivals) if rivals else None,
            "added_ms": _added_ms(waits[name, workload], waits[_DIRECT, workload]),
        }

    return {
        name: {"resident_mib": gateway.resident_mib(), **{w: figures(name, w) for w in workloads}}
        for name, gateway in gateways.items()
    }


def _added_ms(through: list[float], direct: list[float]) -> dict[str, float] | None:
    if not through:
        return None
    ours, base = (statistics.quantiles(s, n=100, method="inclusive") for s in (through, direct))
    return {f"p{rank}": (ours[rank - 1] - base[rank - 1]) * 1000 for rank in (50, 99)}


def tables(results: Mapping[str, Mapping[str, Any]], workloads: Sequence[str]) -> list[Table]:
    headings = [f"{w} (≤{TARGETS[w]})" if w in TARGETS else w for w in workloads]
    timed = [workload for workload in workloads if WORKLOADS[workload].timed_sessions]
    cpu = Table("gateway", *headings, "MiB", title="CPU in µs (ratio to the better Rust router)")
    latency = Table("gateway", *timed, title="Added ms to the first byte, p50 / p99")
    for name, row in results.items():
        costs = (
            f"{row[w]['cpu_us']:,.1f}" + (f" ({row[w]['ratio']:.2f})" if row[w]["ratio"] else "")
            for w in workloads
        )
        cpu.add_row(name, *costs, f"{row['resident_mib']:.0f}")
        latency.add_row(
            name, *("{p50:.2f} / {p99:.2f}".format(**row[w]["added_ms"]) for w in timed)
        )
    return [cpu, latency] if timed else [cpu]
