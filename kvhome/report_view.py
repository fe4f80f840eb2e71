"""The report as tables for a terminal."""

import io
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from kvhome.status_view import percent
from router.core.records import label
from router.report.document import Advice, Cost, Report, Row

_MOST_ROWS = 20
_MOST_REMEDIES = 10
_PIPE_WIDTH = 120


def as_text(report: Report, to_terminal: bool) -> str:
    console = Console()
    if not (to_terminal and console.is_terminal):
        console = Console(file=io.StringIO(), width=_PIPE_WIDTH, color_system=None)
    with console.capture() as captured:
        for part in _parts(report):
            console.print(part)
    return "".join(line.rstrip() + "\n" for line in captured.get().splitlines())


def _parts(report: Report) -> Iterator[RenderableType]:
    total = report.total
    if not total.turns:
        yield Text(f"No answered turn {'matches ' + _filters(report) if report.only else 'yet'}.")
        return
    yield _summary(report)
    for finding in report.engines:
        yield Text.assemble(
            (f"\n{finding.node} missed {finding.missed} of its last {finding.appends} ", "bold"),
            ("clean appends. That is not the clients' fault. ", "bold"),
            finding.explanation,
        )
    yield from _groups("client", report.clients, report)
    yield from _groups("model", report.models, report)
    if any(row.name for row in report.tenants):
        yield from _groups("tenant", report.tenants, report)
    yield from _causes(total)
    yield _table(
        ("prompt length", "turns", "deep re-reads", "per 1,000 turns", "of re-read tokens"),
        (
            (d.depth, d.turns, d.deep_rereads, f"{1000 * d.deep_rereads / d.turns:.1f}", share)
            for d in total.depths
            if d.turns and (share := percent(d.token_share))
        ),
    )
    if total.repairs:
        yield _table(
            ("repair", "turns", "tokens saved"),
            (
                (", ".join(r.rules) + (" (dry run)" if r.dry_run else ""), r.turns, r.saved_tokens)
                for r in total.repairs
            ),
        )
    if report.remedies:
        yield Text("\nRemedies, by the tokens that they would have saved (estimated)", "bold")
    for number, remedy in enumerate(report.remedies[:_MOST_REMEDIES], 1):
        yield from _remedy(number, remedy, report.rates.currency)


def _filters(report: Report) -> str:
    return ", ".join(f"{name} {label(value)!r}" for name, value in report.only.items())


def _summary(report: Report) -> Table:
    total = report.total
    since = datetime.fromtimestamp(report.since).astimezone()
    replicas = f", on {report.replicas} replicas" if report.replicas > 1 else ""
    rows = {
        "since": f"{since:%Y-%m-%d %H:%M %Z}{replicas}",
        "only": _filters(report),
        "turns": f"{total.turns:,}, with {total.prompt_tokens:,} prompt tokens",
        "miss rate": percent(total.miss_rate),
        "re-read": f"{total.recomputed_tokens:,} tokens: "
        "{rewritten:,} rewritten, {moved:,} moved, {evicted:,} evicted".format_map(total.tokens),
        "their cost": f"{_cost(total.cost, report.rates.currency)} (estimated)"
        if total.cost
        else "set rates.prefill_tokens_per_gpu_s for an estimate",
        "best client": report.best_client and f"{report.best_client}: the 1.0x of prefill below",
    }
    table = Table.grid(padding=(0, 2))
    for name, value in rows.items():
        if value:
            table.add_row(Text(name, "bold"), Text(value))
    return table


def _groups(by: str, rows: list[Row], report: Report) -> Iterator[RenderableType]:
    def cells(row: Row) -> Iterator[str | int]:
        yield f"{label(row.name) or '(none)'} {row.version}".rstrip()
        yield from (row.turns, percent(row.miss_rate))
        yield "-" if row.relative_prefill is None else f"{row.relative_prefill:.1f}x"
        yield from (f"{row.breaks_per_100_turns or 0:.1f}", row.recomputed_tokens, row.deep_rereads)
        if report.total.cost:
            yield _brief_cost(row.cost, report.rates.currency)
        yield _main_loss(row)

    names = (by, "turns", "miss", "prefill", "breaks\n/100", "re-read", "deep")
    cost = ("cost\n(est.)",) if report.total.cost else ()
    yield _table((*names, *cost, "mostly"), ([*cells(row)] for row in rows[:_MOST_ROWS]))
    if len(rows) > _MOST_ROWS:
        yield Text(f"and {len(rows) - _MOST_ROWS} more: see --format csv", "dim")


def _main_loss(row: Row) -> str:
    losses = {cause.cause: cause.tokens for cause in row.causes}
    evicted = row.tokens["evicted"] - row.rounding_tokens
    losses["engine" if row.engine_at_fault else "evicted"] = evicted
    losses["moved"] = row.tokens["moved"]
    return max(losses, key=losses.__getitem__) if any(losses.values()) else "-"


def _causes(total: Row) -> Iterator[RenderableType]:
    if total.causes:
        yield _table(
            ("cause", "breaks", "of turns", "tokens", "of re-read tokens"),
            (
                (c.cause, c.breaks, percent(c.turn_share), c.tokens, percent(c.token_share))
                for c in total.causes
            ),
        )


def _remedy(number: int, remedy: Advice, currency: str) -> Iterator[RenderableType]:
    who = f"{remedy.client} {', '.join(remedy.versions[:3])}".rstrip() if remedy.client else "you"
    cost = f", {_cost(remedy.saved, currency)}" if remedy.saved and remedy.saved_tokens else ""
    yield Text.assemble(
        (f"\n{number:>2}. {remedy.saved_tokens:,} tokens", "bold"), f"{cost}, by {who}"
    )
    repair = remedy.repair and f"Or let the gateway mend it: --repair {remedy.repair}"
    lines = (remedy.what, remedy.advice, remedy.setting, repair)
    yield Padding(Text("\n".join(filter(None, lines))), (0, 0, 0, 4))


def _cost(cost: Cost, currency: str) -> str:
    amounts = {"GPU s": cost.gpu_seconds, "kWh": cost.kwh, currency: cost.money}
    return ", ".join(f"{_amount(n)} {unit}" for unit, n in amounts.items() if n is not None)


def _brief_cost(cost: Cost | None, currency: str) -> str:
    return _cost(cost, currency).split(", ")[-1] if cost else "-"


def _amount(value: float) -> str:
    if value >= 100 or not value:
        return f"{value:,.0f}"
    return f"{value:.2f}" if value >= 0.1 else f"{value:.6f}".rstrip("0").removesuffix(".")


def _table(names: Sequence[str], rows: Iterable[Sequence[str | int]]) -> Padding:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(names[0], overflow="fold")
    for name in names[1:]:
        table.add_column(name, justify="left" if name == "mostly" else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(cell if isinstance(cell, str) else f"{cell:,}") for cell in row))
    return Padding(table, (1, 0, 0, 0), expand=False)
