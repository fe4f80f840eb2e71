"""How the commands talk to a gateway's admin port."""

import functools
import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

_TIMEOUT_S = 10
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class AdminClient:
    def __init__(self, url: str, token: str | None) -> None:
        url = url.strip().rstrip("/")
        self.url = url if "://" in url else f"http://{url}"
        if not self.url.lower().startswith(("http://", "https://")):
            raise click.UsageError(f"--admin {url!r} is not a URL like http://host:8001")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise click.UsageError("the admin token must be printable ASCII")
        self._headers = {"authorization": f"Bearer {token}"} if token else {}

    def call(self, method: str, path: str) -> Any:
        try:
            request = urllib.request.Request(self.url + path, None, self._headers, method=method)
            with _DIRECT.open(request, timeout=_TIMEOUT_S) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                raise click.ClickException(self._explain(error)) from None
        except json.JSONDecodeError:
            raise click.ClickException(f"{self.url} is not kvhome's admin port") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            message = f"cannot reach the admin port at {self.url}: {reason}"
            raise click.ClickException(message) from None

    def _explain(self, error: urllib.error.HTTPError) -> str:
        try:
            detail = json.load(error)["error"]
            if detail["code"] != "not_found":
                return str(detail["message"])
        except (ValueError, KeyError, TypeError):
            pass
        return f"{self.url} is not kvhome's admin port: it answers {error.code}"


def admin_options(command: F) -> Callable[..., Any]:
    """Adds --admin and --token, and passes the command an `AdminClient` as `admin`."""

    @click.option(
        "--admin",
        metavar="URL",
        default="http://127.0.0.1:8001",
        show_default=True,
        envvar="KVHOME_ADMIN",
        help="The gateway's admin port.",
    )
    @click.option(
        "--token", "--admin-token", envvar="KVHOME_ADMIN_TOKEN", help="The admin port's token."
    )
    @functools.wraps(command)
    def with_client(admin: str, token: str | None, **others: Any) -> Any:
        return command(admin=AdminClient(admin, token), **others)

    return with_client
