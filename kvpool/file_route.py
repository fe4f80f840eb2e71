"""The HTTP route by which other hosts reach the pool's directory, one grant at a time."""

import asyncio
import contextlib
import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from kvpool.access import is_authorized, is_loopback
from kvpool.errors import GrantGone, IndexDown, InvalidRequest, StoreError
from kvpool.holdings import Holdings
from kvpool.index import MAX_TTL_S
from kvpool.stores.directory import CHUNK_BYTES, Directory, Upload

log = logging.getLogger(__name__)


def is_from_a_page(request: web.Request, *, loopback_only: bool) -> bool:
    """Browsers name the page in Origin; after DNS rebinding, they name its site in Host."""
    if "Origin" in request.headers or "Sec-Fetch-Site" in request.headers:
        return True
    try:
        return loopback_only and not is_loopback(request.url.host or "")
    except ValueError:
        return True


class FileRoute:
    def __init__(
        self, holdings: Holdings, directory: Directory, authorization: str | None, host: str
    ) -> None:
        self._holdings = holdings
        self._directory = directory
        self._authorization = authorization
        self._loopback_only = is_loopback(host) and authorization is None
        self.app = web.Application(middlewares=[self._guard])
        self.app.router.add_get("/v1/grants/{id}", self._download, allow_head=False)
        self.app.router.add_put("/v1/grants/{id}", self._upload)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if is_from_a_page(request, loopback_only=self._loopback_only):
            raise web.HTTPForbidden(text="the pool does not serve web pages")
        if not is_authorized(self._authorization, request.headers.get("Authorization")):
            raise web.HTTPUnauthorized(text="wrong or missing token")
        try:
            async with asyncio.timeout(MAX_TTL_S):
                return await handler(request)
        except GrantGone as error:
            raise web.HTTPNotFound(text=str(error)) from error
        except InvalidRequest as error:
            raise web.HTTPBadRequest(text=str(error)) from error
        except (IndexDown, StoreError) as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from error

    async def _download(self, request: web.Request) -> web.StreamResponse:
        blobs = await self._holdings.granted(request.match_info["id"], writing=False)
        chunks = self._directory.download(blobs)
        reply = web.StreamResponse()
        # A reader that leaves, or a file that fails, ends the reply short: the client misses.
        with contextlib.suppress(OSError):
            await reply.prepare(request)
            while chunk := await asyncio.to_thread(next, chunks, b""):
                await reply.write(chunk)
        return reply

    async def _upload(self, request: web.Request) -> web.StreamResponse:
        blobs = await self._holdings.granted(request.match_info["id"], writing=True)
        upload = Upload(self._directory, blobs)
        try:
            async for chunk in request.content.iter_chunked(CHUNK_BYTES):
                await asyncio.to_thread(upload.write, chunk)
        except ConnectionError as error:
            raise InvalidRequest("the upload was cut off") from error
        except FileExistsError as error:
            raise web.HTTPConflict(text="the reservation was written before") from error
        except OSError as error:
            log.warning("cannot write to %s: %s", self._directory.root, error.strerror)
            raise web.HTTPInsufficientStorage(text=error.strerror) from error
        finally:
            # The reservation may have ended, and been collected, before these files were made.
            await self._holdings.collect_unknown([blob.name for blob in blobs])
        if not upload.complete:
            raise InvalidRequest("the upload is shorter than its reservation")
        return web.Response(status=204)
