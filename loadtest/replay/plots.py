"""The pictures of `kvhome replay` and `kvhome tune`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from loadtest.replay.results import WINDOW_S, Result
from loadtest.replay.simulation import OURS
from loadtest.replay.table import Figures

_MEAN = "mean first-token time of returning turns (s)"


def policies(path: Path, figures: Mapping[str, Figures], results: Mapping[str, Result]) -> None:
    figure = Figure(figsize=(16, 5), layout="constrained")
    figure.suptitle("Simulated first-token times of returning turns")
    trade, tail, timeline = figure.subplots(1, 3)
    for index, (policy, result) in enumerate(results.items()):
        ours = policy == OURS
        style: dict[str, Any] = {"color": "black" if ours else colormaps["tab20"](index)}
        style["zorder"] = 3 if ours else 2
        _dots(trade, [figures[policy]], "ttft_mean", label=policy, s=60, **style)
        style["linewidth"] = 2.2 if ours else 1.0
        times = sorted(result.returning_s)
        tail.plot(times, [1 - rank / len(times) for rank in range(len(times))], **style)
        windows = defaultdict(list)
        for at, seconds in zip(result.returning_at, result.returning_s, strict=True):
            windows[at // WINDOW_S * WINDOW_S / 60].append(seconds)
        minutes = sorted(windows)
        timeline.plot(minutes, [fmean(windows[minute]) for minute in minutes], ".-", **style)
    trade.set(xlabel="retention (%)", ylabel=_MEAN)
    tail.set(xlabel="first-token time (s)", ylabel="share of turns that took longer")
    timeline.set(xlabel="minutes", ylabel=f"mean over {WINDOW_S / 60:g} minutes (s)")
    if any(result.returning_s for result in results.values()):
        tail.set_xscale("log")
        for axes in (trade, tail, timeline):
            axes.set_yscale("log")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def trials(path: Path, tried: Sequence[Figures], best: Figures, name: str) -> None:
    """`tried` begins with the settings that the search started from."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    _dots(axes, tried, name, label="tried", color="silver")
    _dots(axes, tried[:1], name, label="start", color="tab:blue", s=90)
    _dots(axes, [best], name, label="best", color="tab:orange", marker="*", s=200)
    axes.set(title="Simulated trials on the tuning sessions", xlabel="retention (%)", ylabel=name)
    axes.legend()
    figure.savefig(path, dpi=110)


def _dots(axes: Axes, runs: Sequence[Figures], name: str, **style: Any) -> None:
    known = [run for run in runs if run["retention"] is not None and run[name] is not None]
    axes.scatter([100 * run["retention"] for run in known], [run[name] for run in known], **style)
