"""Reads Mooncake's traces: one request per line, with global block IDs and no sessions."""

from collections.abc import Iterable
from itertools import count

from msgspec import Struct, json

from loadtest.traces.files import Text
from loadtest.traces.model import Request, Seconds, Session, Tokens, Trace, continues
from loadtest.traces.tree import PrefixTree

BLOCK_TOKENS = 512


class _Line(Struct, gc=False):
    timestamp: Seconds
    """In milliseconds."""
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[int]


_LINE = json.Decoder(_Line, strict=False)


def read(files: Iterable[Text]) -> Trace:
    trace = Trace("mooncake", BLOCK_TOKENS, [])
    segment_ids = count()
    for file in files:  # Each file counts its IDs and its time from 0.
        _add_sessions(trace.sessions, _lines(file), PrefixTree(segment_ids))
    for session in trace.sessions:
        for request in session.requests:
            if request.previous is not None:
                # Strangers who share a long prompt are linked too, and must not wait in turn.
                previous = session.requests[request.previous]
                grown = request.input_tokens >= previous.input_tokens + previous.output_tokens
                if grown and continues(request, previous, BLOCK_TOKENS):
                    request.after = (request.previous,)
    return trace


def _lines(file: Text) -> list[_Line]:
    lines = []
    for text in file.lines():
        line = text.decode(_LINE)
        if not -1 < line.input_length / BLOCK_TOKENS - len(line.hash_ids) < 1:
            raise text.fault(
                f"{len(line.hash_ids)} hash_ids do not fit {line.input_length} tokens"
                f" in blocks of {BLOCK_TOKENS}"
            )
        lines.append(line)
    return sorted(lines, key=lambda line: line.timestamp)


def _add_sessions(sessions: list[Session], lines: list[_Line], tree: PrefixTree) -> None:
    """A request follows the latest one that held its deepest known block, unless that is the first.

    Every prompt begins with the same block, which stands for the system prompt.
    """
    holders: dict[int, tuple[Session, int]] = {}
    for line in lines:
        at = (line.timestamp - lines[0].timestamp) / 1000
        head = BLOCK_TOKENS if line.input_length > BLOCK_TOKENS else 0
        request = Request(line.input_length, line.output_length, head_tokens=head)
        known = tree.add_blocks(request, line.hash_ids, BLOCK_TOKENS)
        if known >= 2:
            session, request.previous = holders[line.hash_ids[known - 1]]
        else:
            session = Session(f"chat-{len(sessions)}", [], named=False, start_s=at)
            sessions.append(session)
        request.not_before_s = at - (session.start_s or 0.0)
        holders.update(dict.fromkeys(line.hash_ids, (session, len(session.requests))))
        session.requests.append(request)
    tree.finish()
