"""One file per API: where its prompt parts, identity and usage are."""

from router.dialects.base import Dialect
from router.dialects.chat import Chat
from router.dialects.completions import Completions
from router.dialects.generate import Generate
from router.dialects.messages import Messages
from router.dialects.responses import Responses

__all__ = ["BY_PATH", "OTHER", "Dialect", "error_dialect"]

OTHER = Dialect()
BY_PATH: dict[str, Dialect] = {
    "/v1/chat/completions": Chat(),
    "/v1/completions": Completions(),
    "/v1/responses": Responses(),
    "/v1/messages": Messages(),
    "/generate": Generate(),
}


def error_dialect(path: str) -> Dialect:
    """The dialect in whose shape an error on this route is written."""
    return BY_PATH["/v1/messages"] if path.startswith("/v1/messages") else OTHER
