"""The text that `kvhome why` prints."""

from collections.abc import Iterator

from router.why.excerpt import printable
from router.why.rows import RESET, Row, Totals

_PLACES = {"tools": "in the tools", "system": "in the system prompt", "settings": "in the settings"}


def describe(row: Row) -> Iterator[str]:
    """Nothing for a request that lost nothing."""
    if row.cause:
        place = _PLACES.get(str(row.at), f"at message {row.at}")
        cause = f"{row.cause} ({row.detail})" if row.detail else row.cause
        lost = f"{row.lost_tokens:,} of {row.prompt_tokens:,} tokens lost"
        named = cause if row.cause == row.at else f"{cause} {place}"
        yield f"line {row.line}: {named}, {lost}"
        facts = [row.client, row.model, row.session and f"session {row.session}"]
        facts.append(f"against line {row.previous_line}" if row.previous_line else None)
        yield "  " + ", ".join(printable(fact) for fact in facts if fact and fact != "unknown")
        yield f"  {row.what}"
        yield from (f"    {line}" for line in row.diff)
        yield f"  Remedy: {row.remedy}" + (f" {row.setting}" if row.setting else "")
    elif row.left_tokens:
        yield f"line {row.line}: the repair ends, {row.left_tokens:,} tokens lost"
    else:
        return
    if row.repair and row.repair.mended:
        rules, left = ", ".join(row.repair.mended), row.repair.lost_tokens
        yield f"  Repaired by {rules}: {row.lost_tokens - left:,} tokens saved, {left:,} left."
        yield from (f"    {line}" for line in row.repair.diff.split("\n"))
    elif row.repair and row.cause:
        yield f"  Not repaired, and earlier repairs end: {row.left_tokens:,} tokens lost."
    yield ""


def summarise(totals: Totals, repairing: bool, bytes_per_token: float) -> Iterator[str]:
    counts, breaks = totals.verdicts, totals.breaks.total()
    kinds = ", ".join(f"{counts[kind]:,} {kind}" for kind in ("first", "append", "break", "side"))
    yield f"{counts.total():,} request{'s' * (counts.total() != 1)}: {kinds}."
    sent, computed = totals.prompt_tokens, totals.computed_tokens
    yield (
        f"They send {sent:,} tokens, at {bytes_per_token:g} bytes each by estimate."
        f" A warm cache leaves {computed:,} to compute."
    )
    if not breaks:
        yield "No request broke the cache."
        return
    lost, turns = totals.lost.total(), counts.total() - counts["side"]
    shares = lost / max(1, sent), lost / max(1, computed)
    yield (
        f"{breaks / turns * 100:.1f} breaks per 100 turns lost {lost:,} tokens:"
        f" {shares[0]:.1%} of those sent, {shares[1]:.0%} of those computed."
    )
    yield ""
    yield f"{'cause':<12}{'breaks':>8}{'tokens lost':>14}" + f"{'after repair':>15}" * repairing
    causes = sorted(totals.breaks, key=lambda cause: -totals.lost[cause])
    for cause in causes + [RESET] * (RESET in totals.left):
        line = f"{cause:<12}{totals.breaks[cause]:>8,}{totals.lost[cause]:>14,}"
        yield line + f"{totals.left[cause]:>15,}" * repairing
