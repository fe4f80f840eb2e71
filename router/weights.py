"""The weights of placement."""

from typing import Annotated

from router.schema import Amount, Positive, Section, doc


class Weights(Section, frozen=True, kw_only=True):
    wait: Annotated[Amount, doc("Per second of prefill queued on the node.")] = 1.0
    compute: Annotated[Amount, doc("Per second of loading or computing this prompt there.")] = 1.0
    others: Annotated[Amount, doc("Per second of delay to each request running there.")] = 0.25
    memory: Annotated[Amount, doc("Per second of active sessions' cache pushed out.")] = 1.0
    stickiness_s: Annotated[Amount, doc("What a move must save before a session makes it.")] = 4.0
    ring_stickiness_s: Annotated[
        Amount, doc("What a new session must save to start away from its place on the ring.")
    ] = 0.2
    batch_delay_s: Annotated[
        Amount, doc("The delay that one more decoding request adds to each of the others.")
    ] = 0.5
    active_s: Annotated[Positive, doc("How long after a turn its cache counts as active.")] = 300.0
