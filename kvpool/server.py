"""Starts and stops a pool: index, store, gRPC service and, for a directory, the file route."""

import asyncio
import contextlib
import fcntl
import logging
import socket
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import grpc
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvpool.access import bearer, is_loopback, join_address, listen
from kvpool.errors import IndexDown, PoolError, WrongIndex
from kvpool.file_route import FileRoute
from kvpool.holdings import Holdings
from kvpool.index import Index
from kvpool.index.embedded import EmbeddedIndex
from kvpool.janitor import Janitor
from kvpool.service import Service
from kvpool.stores import StoreKeeper
from kvpool.stores.directory import CHUNK_BYTES, Directory
from kvpool.stores.urls import StoreUrl
from kvpool.v1 import pool_pb2, pool_pb2_grpc
from kvpool.validate import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)

DEFAULT_BUDGET_BYTES = 10 << 30
STORE_WAIT_S = 30
SERVICE_NAME = pool_pb2.DESCRIPTOR.services_by_name["PoolService"].full_name


class PoolServer:
    """An async context manager. Port 0 takes any free port; `address` then names it."""

    address: str
    store_url: str
    """As in a grant: an empty host stands for this one."""

    def __init__(
        self,
        directory: Path,
        host: str = "127.0.0.1",
        port: int = 0,
        budget_bytes: int = DEFAULT_BUDGET_BYTES,
        token: str | None = None,
        *,
        redis: str | None = None,
        store: str | None = None,
        files_port: int = 0,
        allow_unauthenticated: bool = False,
    ) -> None:
        """With both `redis` and `store`, nothing is kept in `directory`."""
        self._authorization = bearer(token)
        if not (self._authorization or is_loopback(host) or allow_unauthenticated):
            raise PoolError(
                f"the pool will not listen on {host} without a token: "
                "set KVHOME_POOL_TOKEN, or pass --allow-unauthenticated"
            )
        if budget_bytes <= 0:
            raise PoolError(f"the pool's budget must be above 0 bytes, not {budget_bytes}")
        self._directory = Path(directory).expanduser()
        self._redis = redis
        self._remote = StoreUrl.parse(store) if store else None
        self._host, self._port, self._files_port = host, port, files_port
        self._budget_bytes = budget_bytes

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            await self._start(stack)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()

    async def _start(self, stack: contextlib.AsyncExitStack) -> None:
        # gRPC does not say why it cannot bind, so try the port first.
        with listen(self._host, self._port) as trial:
            host = trial.getsockname()[0]
            if not self._remote:
                files = stack.enter_context(listen(self._host, self._files_port))
        store, store_id = await self._open_store(stack)
        index = self._open_index(stack, store_id)
        stack.callback(index.close)
        holdings = self.holdings = Holdings(index, store)
        stack.push_async_callback(holdings.close)
        self._health = health.aio.HealthServicer()
        janitor = self.janitor = Janitor(holdings, self._set_health)
        try:
            await janitor.tend()
        except WrongIndex:
            raise
        except IndexDown as error:
            log.warning("every call will miss until the index answers: %s", error)
        self.store_url = store_id
        if isinstance(store, Directory):
            await self._serve_files(stack, store, files)
        service = Service(holdings, self.store_url, self._authorization, janitor.notice_garbage)
        self.address = join_address(host, await self._serve(stack, service, host))
        chores = asyncio.create_task(janitor.run())
        stack.push_async_callback(asyncio.wait, [chores])
        stack.callback(chores.cancel)

    async def _open_store(self, stack: contextlib.AsyncExitStack) -> tuple[StoreKeeper, str]:
        """Also returns a name for it, which is the same at every replica that uses it."""
        if not self._remote:
            with self._in_directory() as root:
                directory = Directory(root / "blobs")
                return directory, directory.identity() if self._redis else ""
        store = self._remote.open()
        stack.push_async_callback(store.close)
        try:
            await asyncio.wait_for(store.check(), STORE_WAIT_S)
        except TimeoutError:
            raise PoolError(f"the store {self._remote} is silent for {STORE_WAIT_S} s") from None
        return store, str(self._remote)

    def _open_index(self, stack: contextlib.AsyncExitStack, store_id: str) -> Index:
        if self._redis:
            from kvpool.index.redis import RedisIndex

            return RedisIndex(self._redis, self._budget_bytes, store_id)
        with self._in_directory() as root:
            lock = stack.enter_context((root / "lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return EmbeddedIndex(root / "index.sqlite", self._budget_bytes)

    @contextlib.contextmanager
    def _in_directory(self) -> Iterator[Path]:
        root = self._directory
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            yield root
        except BlockingIOError as error:
            raise PoolError(f"another pool is using {root}") from error
        except FileExistsError as error:
            raise PoolError(f"{error.filename} is not a directory") from error
        except OSError as error:
            raise PoolError(f"cannot keep the pool in {root}: {error.strerror}") from error
        except sqlite3.Error as error:
            raise PoolError(
                f"cannot open {root / 'index.sqlite'}: {error}; delete it to start empty"
            ) from error

    async def _set_health(self, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        await self._health.set(SERVICE_NAME, states.SERVING if serving else states.NOT_SERVING)

    async def _serve_files(
        self, stack: contextlib.AsyncExitStack, directory: Directory, listener: socket.socket
    ) -> None:
        route = FileRoute(self.holdings, directory, self._authorization, self._host)
        stack.callback(route.close)
        runner = web.AppRunner(
            route.app, access_log=None, shutdown_timeout=1, read_bufsize=CHUNK_BYTES
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener).start()
        self.store_url = f"http://:{listener.getsockname()[1]}"

    async def _serve(self, stack: contextlib.AsyncExitStack, service: Service, host: str) -> int:
        server = grpc.aio.server(
            options=[
                ("grpc.so_reuseport", 0),
                ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ],
            maximum_concurrent_rpcs=1024,
        )
        pool_pb2_grpc.add_PoolServiceServicer_to_server(service, server)  # type: ignore[no-untyped-call]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        address = join_address(host, self._port)
        try:
            port = server.add_insecure_port(address)
        except RuntimeError as error:
            raise PoolError(f"cannot listen on {address}") from error
        await server.start()
        stack.push_async_callback(server.stop, 1)
        return port
