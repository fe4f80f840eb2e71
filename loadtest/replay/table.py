"""The figures of several policies, averaged over seeds and laid out for a terminal."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rich import box
from rich.table import Table

from loadtest.replay.simulation import OURS

Figures = dict[str, Any]

_COLUMNS = {
    "ttft_mean": ("mean s", "{:.3f}"),
    "ttft_p50": ("p50 s", "{:.3f}"),
    "ttft_p99": ("p99 s", "{:.2f}"),
    "first_turn_ttft_mean": ("first turn s", "{:.2f}"),
    "retention": ("retention", "{:.1%}"),
    "hit_rate": ("hit rate", "{:.2%}"),
    "recomputed_tokens": ("recomputed", "{:,.0f}"),
    "imbalance": ("imbalance", "{:.2f}"),
}


def averaged(runs: Sequence[Figures]) -> Figures:
    if len(runs) == 1:
        return runs[0]
    means: Figures = {}
    for name in runs[0]:
        values = [run[name] for run in runs if run[name] is not None]
        if values:
            means[name] = averaged(values) if isinstance(values[0], dict) else fmean(values)
        else:
            means[name] = None
    return means


def cell(name: str, value: float | None) -> str:
    return "-" if value is None else _COLUMNS[name][1].format(value)


def table(policies: Mapping[str, Figures]) -> Table:
    """The fastest comes first."""
    drawn = Table("policy", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title, _ in _COLUMNS.values():
        drawn.add_column(title, justify="right")
    for policy, figures in sorted(policies.items(), key=lambda pair: pair[1]["ttft_mean"] or 0):
        cells = (cell(name, figures[name]) for name in _COLUMNS)
        drawn.add_row(policy, *cells, style="bold" if policy == OURS else None)
    return drawn


def best_other(policies: Mapping[str, Figures], name: str) -> tuple[float, str] | None:
    """The lowest figure of any baseline, and whose it is."""
    others = ((each[name], policy) for policy, each in policies.items() if policy != OURS)
    return min((pair for pair in others if pair[0]), default=None)


def verdict(policies: Mapping[str, Figures]) -> list[str]:
    lines = []
    for name, title in (("ttft_mean", "Mean"), ("ttft_p99", "p99")):
        if OURS in policies and (best := best_other(policies, name)):
            change = policies[OURS][name] / best[0] - 1
            side = "below" if change < 0 else "above"
            lines.append(f"{title}: kvhome is {abs(change):.1%} {side} the best other, {best[1]}.")
    return lines
