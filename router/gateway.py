"""Puts the gateway together, starts it, reconfigures it and stops it."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from aiohttp import web

from kvpool.client import PoolClient
from kvpool.errors import PoolError
from kvpool.server import PoolServer
from router import config, listening, request_log
from router.admin import dashboard, guard
from router.admin.app import Admin
from router.admin.operations import Operations
from router.admin.reports import Reports
from router.admin.status import Observer
from router.core.books import Books
from router.core.budgets import ByteBudget, RetryBudget
from router.core.dispatcher import Dispatcher, Turn
from router.core.ledger import Usage
from router.core.placement import Policy
from router.core.sessions import Thread
from router.discovery.follower import Discovery, sources
from router.drains import Drains
from router.errors import SetupError
from router.fleet import Fleet
from router.node_client import NodeClient
from router.prober import Prober
from router.proxy.accounts import Accounts
from router.proxy.courier import Courier
from router.proxy.forwarder import Forwarder
from router.proxy.gate import Gate
from router.proxy.journey import Services
from router.proxy.outgoing import Composer
from router.proxy.own_routes import OwnRoutes
from router.proxy.pool_prices import PoolPrices
from router.proxy.port import DataPort
from router.proxy.repairs import Repairs
from router.proxy.upstream import Connections
from router.recorder import Recorder
from router.repair.repairer import Repairer
from router.replicas.mesh import Mesh
from router.replicas.messages import Edited
from router.replicas.peers import Peers
from router.settings import MIB, Settings
from router.telemetry import otlp, series
from router.telemetry.metrics import Metrics
from router.telemetry.spans import Tracing
from router.trace_format import trace_line

log = logging.getLogger(__name__)

_START_WAIT_S = 2.0
"""For the first probes and the shared state. What is slower joins in later."""


@dataclass(frozen=True)
class Role:
    """A process's place in its replica. The default does everything itself."""

    replica: str = field(default_factory=lambda: os.urandom(6).hex())
    worker: int = 0
    """0 is the main process, which has the admin port and the books."""
    mesh: Path | None = None
    """The folder of the workers' sockets. With one, the main process serves no turns."""
    listener: socket.socket | None = None


class Gateway:
    """An async context manager. Port 0 takes a free port, which `url` or `admin_url` then names."""

    url: str
    admin_url: str

    def __init__(
        self, settings: Settings, policy: Policy | None = None, role: Role | None = None
    ) -> None:
        self.settings = settings
        self.role = role or Role()
        self.books = Books()
        self.dispatcher = Dispatcher(settings, time.monotonic, policy)
        self.fleet = Fleet(self.dispatcher, self.books)
        self.pool: PoolClient | None = None
        self._prices_moves = policy is None
        self._server: asyncio.Server | None = None

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as self._stack:
            try:
                await self._start()
            except PoolError as error:
                raise SetupError(str(error)) from None
            started = self._stack.pop_all()
        self._stack = started
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()

    def configure(self, settings: Settings) -> None:
        """Raises SetupError, with nothing changed, if the settings can't be used."""
        nodes, node_tls = config.nodes(settings), listening.node_context(settings.tls)
        self._check_access(settings)
        node_sources = [] if self.role.worker else sources(settings.discovery)
        services = self._services
        self.settings = services.settings = settings
        self.dispatcher.configure(settings)
        self._gate.configure(settings.limits)
        self.budget.most = int(settings.limits.buffered_mib * MIB)
        self.budget.largest_body = int(settings.limits.body_mib * MIB)
        self._client.key, self._client.tls = settings.access.node_key, node_tls
        services.courier.connections.tls, services.courier.timeouts = node_tls, settings.timeouts
        services.composer = Composer(settings)
        services.prober.settings = settings.health
        services.repairs.repairer.configure(settings.repair)
        self.port.configure()
        self.fleet.list_nodes("settings", nodes)
        self.discovery.configure(settings.discovery, node_sources)

    async def finish_requests(self) -> None:
        """Fails readiness and takes no new connection, then waits for the open requests."""
        self.operations.closing = self.port.closing = True
        if self._server:
            self._server.close()
        give_up = time.monotonic() + self.settings.timeouts.shutdown_s
        while self.port.open_requests and time.monotonic() < give_up:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def _start(self) -> None:
        settings, role, stack = self.settings, self.role, self._stack
        self._check_access(settings)
        tls = listening.server_context(settings.tls)
        data, admin = role.listener, None
        if not role.mesh:
            data = listening.listen("the data port", settings.host, settings.port)
        if data:
            stack.enter_context(data)
        if not role.worker:
            admin = listening.listen("the admin port", settings.admin_host, settings.admin_port)
            stack.enter_context(admin)
        await self._open_pool()
        self._assemble()
        self.configure(settings)
        await self._join_peers()
        await self.discovery.first_round(_START_WAIT_S)
        await self._services.prober.first_round(_START_WAIT_S)
        if admin:
            self.admin_url = listening.url_of(admin, settings.tls)
            await self._serve_admin(admin, tls)
        if data:
            self.url = listening.url_of(data, settings.tls)
            self._start_recording()
            await self._serve_data(data, tls)

    def _check_access(self, settings: Settings) -> None:
        guard.check_listener("the admin port", settings.admin_host, settings.access)
        if settings.worker_routes:
            guard.check_listener("the worker routes", settings.host, settings.access)

    async def _open_pool(self) -> None:
        settings, access, address = self.settings, self.settings.access, self.settings.pool
        if settings.pool_dir:
            server = PoolServer(
                *(_folder(settings.pool_dir), settings.pool_host, settings.pool_port),
                *(int(settings.pool_budget_mib * MIB), access.pool_token),
                allow_unauthenticated=access.allow_unauthenticated,
            )
            address = (await self._stack.enter_async_context(server)).address
        if address:
            client = PoolClient(address, access.pool_token)
            self.pool = await self._stack.enter_async_context(client)
            self._spawn(self.pool.stats())  # Connects, so that the first move need not.

    def _assemble(self) -> None:
        settings, role, stack = self.settings, self.role, self._stack
        dispatcher, books, fleet, pool = self.dispatcher, self.books, self.fleet, self.pool
        clock, node_tls = dispatcher.clock, listening.node_context(settings.tls)
        self._gate, self.budget = Gate(settings.limits), ByteBudget(0, 0)
        self._client = NodeClient(node_tls, settings.access.node_key)
        prober = Prober(dispatcher.cluster, self._client, settings.health, clock)
        peers = Peers(role.replica, role.worker, dispatcher, fleet, books, self._gate.admission)
        courier = Courier(Connections(node_tls, clock), settings.timeouts, clock)
        accounts = Accounts(dispatcher, books, prober, peers)
        repairs = Repairs(Repairer(settings.repair, clock), dispatcher, prober)
        prices = PoolPrices(pool, dispatcher, prober) if pool and self._prices_moves else None
        self._services = services = Services(
            *(settings, dispatcher, prober, peers, Composer(settings), courier, accounts),
            *(repairs, RetryBudget(clock()), prices),
        )
        drains = Drains(dispatcher, prober, self._client, peers, pool)
        self.discovery = Discovery(dispatcher, fleet, drains)
        self.discovery.on_change = lambda: peers.share(peers.heartbeat(full=True))
        observer = Observer(dispatcher, books, peers, self._gate.admission, pool)
        self.operations = Operations(dispatcher, fleet, prober, peers, drains, observer)
        self._forwarder = Forwarder(services, self._gate)
        self.port = DataPort(
            self._forwarder, self.budget, OwnRoutes(services, self.operations).serve
        )

        def cluster_changed() -> None:
            prober.follow_cluster()
            drains.follow_cluster()

        fleet.on_change = cluster_changed
        fleet.on_edit = lambda edit: peers.share(Edited([edit]))
        observer.discovery = self.discovery.problems
        prober.book = accounts.book
        prober.on_silent = lambda node: courier.abandon(node, prober.settings.timeout_s)
        drains.salt_of = self._salt_of
        stack.callback(courier.connections.close_idle, -1)
        for close in (self._client.close, prober.close, drains.close):
            stack.push_async_callback(close)
        self._spawn(self.discovery.run())
        self._spawn(courier.sweep_forever())
        self._spawn(repairs.expire_forever())

    def _salt_of(self, thread: Thread) -> str | None:
        tenants = self._services.composer.tenants
        tenant = self._forwarder.tenants_by_scope.get(thread.session.scope)
        return tenants.salt(tenant) if tenants.isolated and tenant is not None else None

    async def _join_peers(self) -> None:
        settings, role, peers = self.settings, self.role, self._services.peers
        waits = []
        if role.mesh:
            mesh = Mesh(role.mesh, role.worker, settings.workers, peers)
            peers.links.append(mesh)
            self._spawn(mesh.run())
            if role.worker:
                self._services.accounts.enter = mesh.tell_main
                waits += [mesh.connected, peers.briefed]
        if settings.redis:
            from router.replicas.redis_link import RedisLink

            link = RedisLink(settings.redis, settings.cluster, peers)
            peers.links.append(link)
            self._spawn(link.run())
            waits.append(link.loaded)
        if peers.links:
            self._spawn(peers.beat_forever())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_START_WAIT_S):
                for event in waits:
                    await event.wait()

    def _start_recording(self) -> None:
        settings = self.settings

        def recorder(path: str) -> Recorder:
            opened = Recorder(path, int(settings.record_mib * MIB))
            self._stack.push_async_callback(opened.close)
            return opened

        if settings.record:
            requests = recorder(settings.record)
            self._forwarder.on_request = lambda call: requests.add(
                request_log.line(
                    call.path,
                    call.request.headers,
                    call.plain,
                    self.settings.session_headers,
                    call.tenant,
                )
            )
        if settings.record_trace:
            turns = recorder(settings.record_trace)

            def add_turn(turn: Turn, usage: Usage | None, seconds: float) -> None:
                turns.add(trace_line(turn, usage, time.time() - seconds, seconds))

            self._services.accounts.on_answer = add_turn
        if otlp.is_wanted(settings.otlp_endpoint, "traces"):
            with otlp.starting("traces"):
                self.port.tracing = Tracing(settings.otlp_endpoint, self.role.replica)
                self._stack.push_async_callback(asyncio.to_thread, self.port.tracing.close)

    async def _serve_admin(self, listener: socket.socket, tls: Any) -> None:
        async def collect() -> Iterable[series.Series]:
            return series.collect(self.books, await self.operations.observer.status())

        metrics = Metrics(collect, self.role.replica)
        if otlp.is_wanted(self.settings.otlp_endpoint, "metrics"):
            self._spawn(metrics.export_forever(self.settings.otlp_endpoint))
        app = Admin(self.operations, metrics, lambda: self.settings.access).app()
        app.add_routes(Reports(self.books, self._services.peers, lambda: self.settings).routes())
        app.add_routes(dashboard.routes())
        runner = web.AppRunner(app, shutdown_timeout=1, **listening.HTTP_OPTIONS)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, ssl_context=tls).start()

    async def _serve_data(self, listener: socket.socket, tls: Any) -> None:
        server = web.Server(self.port.handle, **listening.HTTP_OPTIONS)
        self._server = await asyncio.get_running_loop().create_server(
            server, sock=listener, backlog=listening.BACKLOG, ssl=tls
        )
        self._stack.push_async_callback(server.shutdown, 0.1)
        self._stack.callback(server.pre_shutdown)
        self._stack.callback(self._server.close)

    def _spawn(self, job: Coroutine[Any, Any, object]) -> None:
        task = asyncio.create_task(job)
        task.add_done_callback(_report_failure)
        self._stack.push_async_callback(asyncio.wait, [task])
        self._stack.callback(task.cancel)


def _folder(text: str) -> Path:
    return Path(text).expanduser()


def _report_failure(task: asyncio.Task[object]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("a background job has failed", exc_info=error)
