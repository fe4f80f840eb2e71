"""The HTTP route by which other hosts reach the pool's directory, one grant at a time."""

import asyncio
import contextlib
import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from aiohttp.typedefs import Handler

from kvpool.access import is_authorized, is_loopback
from kvpool.errors import Damaged, GrantGone, IndexDown, InvalidRequest, StoreError
from kvpool.holdings import Holdings
from kvpool.index import MAX_TTL_S
from kvpool.stores.directory import ABSENT, CHUNK_BYTES, PRESENT, Directory, Upload
from kvpool.v1 import pool_pb2 as pb

log = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE = 64
_STALL_S = 20
_WORTH_SENDFILE_BYTES = 64 << 10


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
        self._senders = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "pool-files")
        self.app = web.Application(middlewares=[self._guard])
        self.app.router.add_get("/v1/grants/{id}", self._download, allow_head=False)
        self.app.router.add_put("/v1/grants/{id}", self._upload)

    def close(self) -> None:
        self._senders.shutdown(wait=False)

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
        reply = web.StreamResponse()
        reply.enable_chunked_encoding()
        with contextlib.suppress(OSError):
            await reply.prepare(request)
            if transport := request.transport:
                await self._send_files(transport, blobs)
        return reply

    async def _send_files(self, transport: asyncio.Transport, blobs: list[pb.Blob]) -> None:
        """The kernel does the copying, from a thread, since uvloop has no sendfile."""
        await asyncio.sleep(0)  # uvloop writes the headers at the end of the loop's round.
        while transport.get_write_buffer_size():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        if transport.is_closing():
            return
        with socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno())) as reader:
            reader.settimeout(_STALL_S)
            sending = asyncio.wrap_future(self._senders.submit(self._send, reader, blobs))
            try:
                await asyncio.shield(sending)
            except BaseException:
                # A reply that ends short is a miss. The thread must let go before the close.
                transport.abort()
                with contextlib.suppress(OSError):
                    reader.shutdown(socket.SHUT_RDWR)
                await asyncio.gather(sending, return_exceptions=True)
                raise

    def _send(self, reader: socket.socket, blobs: list[pb.Blob]) -> None:
        """Each blob, after its marker, is one chunk of the reply."""
        waiting = bytearray()
        try:
            for blob in blobs:
                with self._directory.open(blob.name) as file:
                    waiting += b"%x\r\n%s" % (1 + blob.size_bytes, PRESENT)
                    if blob.size_bytes < _WORTH_SENDFILE_BYTES:
                        waiting += file.read(blob.size_bytes)
                    else:
                        reader.sendall(waiting)
                        waiting.clear()
                        reader.sendfile(file, count=blob.size_bytes)
                    if file.tell() < blob.size_bytes:
                        raise OSError("the file has shrunk")
                waiting += b"\r\n"
                if len(waiting) >= CHUNK_BYTES:
                    reader.sendall(waiting)
                    waiting.clear()
        except Damaged:
            waiting += b"1\r\n%s\r\n" % ABSENT
        reader.sendall(waiting)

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
