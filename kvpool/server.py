"""Starts and stops a pool: index, directory, gRPC service and file route."""

import asyncio
import contextlib
import fcntl
import sqlite3
from pathlib import Path
from typing import Self

import grpc
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvpool.access import bearer, is_loopback, join_address, listen
from kvpool.checksum import CHUNK_BYTES
from kvpool.errors import PoolError
from kvpool.file_route import FileRoute
from kvpool.index.embedded import EmbeddedIndex
from kvpool.service import Service
from kvpool.stores.directory import Directory
from kvpool.v1 import pool_pb2, pool_pb2_grpc
from kvpool.validate import MAX_MESSAGE_BYTES

DEFAULT_BUDGET_BYTES = 10 << 30
SERVICE_NAME = pool_pb2.DESCRIPTOR.services_by_name["PoolService"].full_name


class PoolServer:
    """An async context manager. Port 0 takes any free port; `address` then names it."""

    address: str
    files_address: str

    def __init__(
        self,
        directory: Path,
        host: str = "127.0.0.1",
        port: int = 0,
        budget_bytes: int = DEFAULT_BUDGET_BYTES,
        token: str | None = None,
        *,
        files_port: int = 0,
        allow_unauthenticated: bool = False,
    ) -> None:
        self._authorization = bearer(token)
        if not (self._authorization or is_loopback(host) or allow_unauthenticated):
            raise PoolError(
                f"the pool will not listen on {host} without a token: "
                "set KVHOME_POOL_TOKEN, or pass --allow-unauthenticated"
            )
        if budget_bytes <= 0:
            raise PoolError(f"the pool's budget must be above 0 bytes, not {budget_bytes}")
        self._directory = Path(directory)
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
            files = stack.enter_context(listen(self._host, self._files_port))
            bound_host = trial.getsockname()[0]
        index, store = self._open(stack)
        files_port = files.getsockname()[1]
        service = Service(index, store, f"http://:{files_port}", self._authorization)
        stack.callback(service.close)
        await service.collect_unknown(store.names)

        route = FileRoute(service, store, self._authorization, self._host)
        runner = web.AppRunner(
            route.app, access_log=None, shutdown_timeout=1, read_bufsize=CHUNK_BYTES
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, files).start()
        self.files_address = join_address(bound_host, files_port)
        self.address = join_address(bound_host, await self._serve(stack, service, bound_host))
        stack.callback(asyncio.create_task(_collect_forever(service)).cancel)

    def _open(self, stack: contextlib.AsyncExitStack) -> tuple[EmbeddedIndex, Directory]:
        root = self._directory
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context((root / "lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            store = Directory(root / "blobs")
            index = EmbeddedIndex(root / "index.sqlite", self._budget_bytes)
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
        stack.callback(index.close)
        return index, store

    async def _serve(self, stack: contextlib.AsyncExitStack, service: Service, host: str) -> int:
        server = grpc.aio.server(
            options=[
                ("grpc.so_reuseport", 0),
                ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ],
            maximum_concurrent_rpcs=1024,
        )
        pool_pb2_grpc.add_PoolServiceServicer_to_server(service, server)  # type: ignore[no-untyped-call]
        checker = health.aio.HealthServicer()
        await checker.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checker, server)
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


async def _collect_forever(service: Service) -> None:
    while True:
        await asyncio.sleep(1)
        await service.collect()
