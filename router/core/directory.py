"""Says which session and thread a request belongs to."""

from functools import lru_cache
from itertools import count

from msgspec import Struct

from router.core import diagnosis, matching
from router.core.lru import Lru
from router.core.outline import RECORD, Outline, digest
from router.core.sessions import Session, Sessions, Thread, scoped_key
from router.core.verdict import APPEND, FIRST, Verdict
from router.errors import Refusal


class Prompt(Struct, gc=False):
    """A request as the core sees it."""

    outline: Outline | None
    """None for a body that could not be read."""
    model: str = ""
    tenant: str = ""
    session_id: str | None = None
    thread_id: str | None = None
    previous_response_id: str | None = None
    text: bytes = b""
    """A plain-text prompt. It is compared, and never kept."""
    verdict: Verdict | None = None
    """Set by `Directory.identify`, unless the body could not be read."""


class StoredResponse(Struct, frozen=True, array_like=True, gc=False):
    """A response that an engine holds, which later calls name by its ID."""

    tenant: str
    node: str
    session: int
    thread: int
    tokens: int = 0


_UNREAD = Outline()


@lru_cache(maxsize=1024)
def _scope(tenant: str, model: str) -> int:
    return scoped_key(scoped_key(0, _bytes(tenant)), _bytes(model))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def session_key(tenant: str, model: str, session_id: str) -> int:
    return scoped_key(_scope(tenant, model[:256]), b"id:" + _bytes(session_id))


def response_key(response_id: str) -> int:
    return scoped_key(0, _bytes(response_id))


class Directory:
    def __init__(self, most_sessions: int, most_bytes: int) -> None:
        self.marks = matching.Marks()
        self.sessions = Sessions(most_sessions, most_bytes, self.marks.remove)
        self.responses: Lru[int, StoredResponse] = Lru(most_sessions)
        self._twins = count()

    def response(self, tenant: str, response_id: str) -> StoredResponse | None:
        """Engines don't know tenants, so a tenant may name only responses known to be its own."""
        found = self.responses.get(response_key(response_id))
        if tenant != (found.tenant if found else ""):
            raise Refusal(404, "not_found", f"Response {response_id[:200]!r} was not found.")
        return found

    def identify(self, prompt: Prompt, follows: StoredResponse | None) -> Thread:
        """Finds or starts the thread, and records the prompt as its newest."""
        outline = prompt.outline or _UNREAD
        scope = _scope(prompt.tenant, prompt.model[:256])
        label = digest(_bytes(prompt.thread_id)) if prompt.thread_id else 0
        name = prompt.session_id or prompt.previous_response_id
        thread = self.thread(follows.session, follows.thread) if follows else None
        if thread is None and name:
            key = scoped_key(scope, b"id:" + _bytes(name))
            session = self.sessions.get(key) or Session(key, scope, anonymous=False)
            thread = matching.within(session.threads, outline, prompt.text, label)
            thread = thread or _new_thread(session, outline, label)
        elif thread is None:
            thread = self.marks.find(scope, outline, prompt.text)
            thread = thread or _new_thread(self._new_session(scope, prompt), outline, label)
        if follows:
            prompt.verdict = APPEND
        elif prompt.outline is not None:
            known = thread.sent is not outline
            prompt.verdict = (
                diagnosis.compare(thread.sent, outline, prompt.text) if known else FIRST
            )
            thread.sent = outline
        self.remember(thread)
        return thread

    def thread(self, session_key: int, thread_key: int) -> Thread | None:
        session = self.sessions.get(session_key)
        return next((t for t in session.threads if t.key == thread_key), None) if session else None

    def remember(self, thread: Thread) -> None:
        if thread.session.anonymous and thread.sent.messages:
            self.marks.place(thread)
        self.sessions.used(thread)

    def _new_session(self, scope: int, prompt: Prompt) -> Session:
        """Its key comes from its opening, so that any gateway finds the same place on the ring."""
        outline = prompt.outline or _UNREAD
        key = scoped_key(scope, _opening(outline))
        if self.sessions.get(key):
            key = scoped_key(key, outline.messages)
        if self.sessions.get(key):
            key = scoped_key(key, next(self._twins).to_bytes(8))
        return Session(key, scope, anonymous=True)


def _opening(outline: Outline) -> bytes:
    length = 1 if outline.is_text else max(1, outline.opening())
    return outline.head.to_bytes(8) + outline.messages[: length * RECORD]


def _new_thread(session: Session, outline: Outline, label: int) -> Thread:
    # The key is the thread's tag in the pool, so it should come out the same after a restart.
    key = scoped_key(session.key, label.to_bytes(8) + _opening(outline))
    while any(thread.key == key for thread in session.threads):
        key = scoped_key(key, b"")
    return Thread(key, session, label, outline, outline.count)
