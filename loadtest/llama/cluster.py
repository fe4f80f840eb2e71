"""Starts llama-servers, agents, a pool and a gateway as real processes on loopback."""

import contextlib
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

START_S = 120
KVHOME = [sys.executable, "-m", "kvhome"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return int(trial.getsockname()[1])


@dataclass
class Process:
    popen: subprocess.Popen[bytes]
    port: int
    log: Path

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()

    def wait_for(self, url: str | None = None) -> Self:
        """Until the URL answers 200; without one, until the port is open."""
        give_up = time.monotonic() + START_S
        while self.popen.poll() is None and time.monotonic() < give_up:
            try:
                if url:
                    _DIRECT.open(url, timeout=10).close()
                else:
                    socket.create_connection(("127.0.0.1", self.port)).close()
                return self
            except OSError as error:
                getattr(error, "close", lambda: None)()
                time.sleep(0.05)
        raise RuntimeError(f"{self.log.stem} did not start:\n{self.log.read_text()[-2000:]}")


@dataclass
class Node:
    engine: Process
    agent: Process

    @property
    def url(self) -> str:
        return self.agent.url

    def kill(self) -> None:
        self.agent.kill()
        self.engine.kill()


class Cluster(contextlib.ExitStack):
    """Kills all that it started when the `with` block ends."""

    def __init__(self, directory: Path, llama_server: str = "llama-server") -> None:
        super().__init__()
        self.directory = directory
        self._llama_server = llama_server

    def _start(self, name: str, port: int, command: Sequence[object]) -> Process:
        log = self.directory / f"{name}-{port}.log"
        with log.open("ab") as file:
            words = [*map(str, command), "--port", str(port)]
            popen = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=file, stderr=file, cwd=self.directory
            )
        process = Process(popen, port, log)
        self.callback(process.kill)
        return process

    def slot_dir(self, engine_port: int) -> Path:
        path = self.directory / f"slots-{engine_port}"
        path.mkdir(exist_ok=True)
        return path

    def engine(self, model: Path, *flags: str, port: int = 0) -> Process:
        """Later flags override the ones here."""
        port = port or _free_port()
        command = [self._llama_server, "-m", model, "-a", "model", "--host", "127.0.0.1"]
        command += ["--offline", "--no-ui", "-c", "16384", "-np", "2", "-t", "1", "--metrics"]
        command += ["--cache-ram", "0", "--slot-save-path", self.slot_dir(port), *flags]
        engine = self._start("engine", port, command)
        return engine.wait_for(engine.url + "/health")

    def pool(self, *flags: str, port: int = 0) -> Process:
        command = [*KVHOME, "pool", "--dir", self.directory / "pool", *flags]
        return self._start("pool", port or _free_port(), command).wait_for()

    def node(self, model: Path, pool: Process, *engine_flags: str) -> Node:
        engine = self.engine(model, *engine_flags)
        command = [*KVHOME, "agent", "--engine", engine.url, "--pool", pool.address]
        agent = self._start(
            "agent", _free_port(), [*command, "--slot-dir", self.slot_dir(engine.port)]
        )
        return Node(engine, agent.wait_for(agent.url + "/health"))

    def gateway(self, nodes: Sequence[Node], pool: Process) -> tuple[str, str]:
        """The URLs of its data port and its admin port."""
        admin_port = _free_port()
        command = [*KVHOME, "serve", "--pool", pool.address, "--admin-port", str(admin_port)]
        command += [word for node in nodes for word in ("--node", node.url)]
        admin = f"http://127.0.0.1:{admin_port}"
        return self._start("gateway", _free_port(), command).wait_for(admin + "/readyz").url, admin


def drain(node: Node, admin_url: str) -> None:
    command = [*KVHOME, "drain", node.url, "--admin", admin_url]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=START_S)
