"""Describes an answered turn for the books."""

from router.core.books import OTHER, TurnRecord
from router.core.dispatcher import Turn
from router.core.ledger import Split, Usage
from router.proxy.call import Call
from router.repair.repairer import Repaired


def turn_record(
    call: Call,
    turn: Turn,
    tokens: Split | None,
    usage: Usage | None,
    repaired: Repaired | None,
    model_is_listed: bool,
    now: float,
) -> TurnRecord:
    assert turn.node is not None
    model, first_token_s = turn.prompt.model, turn.first_token_s
    record = TurnRecord(
        model if model_is_listed or (len(model) <= 128 and model.isprintable()) else OTHER,
        call.dialect.operation,
        turn.node.name,
        turn.route,
        tokens,
        usage.output if usage else 0,
        None if first_token_s is None else first_token_s + turn.placed_at - call.started_at,
        now - call.started_at,
        turn.prompt.verdict.cause if turn.prompt.verdict else None,
    )
    if repaired:
        record.repaired = repaired.mended
        record.repair_saved_tokens = repaired.saved_tokens
        record.repair_dry_run = repaired.dry_run
    return record
