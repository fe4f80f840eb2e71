"""Deals out the sessions, gathers the workers' counts, ends the run and sets the exit code.

Sessions are numbered in one place, so that a run is the same with any number of workers.
"""

import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple, cast

import gevent
import gevent.queue
from locust.env import Environment
from locust.runners import WorkerRunner
from locust.stats import console_logger

from loadtest.swarm.endpoint import Endpoint
from loadtest.swarm.figures import Figures, figures, misses, rows
from loadtest.swarm.options import Common
from loadtest.traces import InputError
from loadtest.traffic.score import Score

log = logging.getLogger("kvhome")

BAD_INPUT = 2


class Ticket(NamedTuple):
    number: int
    seed: str
    model: str
    elapsed_s: float
    """Since the run began."""


class Member:
    """The part in each process that runs users."""

    def __init__(self, environment: Environment) -> None:
        self.score = Score()
        self.ended = 0
        """Sessions."""
        self._runner = cast(Any, environment.runner)
        self._tickets: dict[str, Any] = {}
        self._runner.register_message("kvhome_ticket", self._receive)
        environment.events.test_start.add_listener(self._start)
        environment.events.reset_stats.add_listener(self._reset)
        environment.events.report_to_master.add_listener(self._report)
        environment.events.worker_report.add_listener(self._gather)

    def ticket(self, kind: str) -> Ticket | None:
        """The next session for a user of that class, if there is one."""
        dealt = self._tickets.setdefault(kind, gevent.queue.Queue())
        self._runner.send_message("kvhome_ask", kind)
        fields = dealt.get()
        return Ticket(*fields) if fields else None

    def refuse(self, error: InputError) -> None:
        self._runner.send_message("kvhome_refusal", str(error))

    def _receive(self, msg: Any, **_: object) -> None:
        kind, fields = msg.data
        self._tickets.setdefault(kind, gevent.queue.Queue()).put(fields)

    def _start(self, **_: object) -> None:
        self._tickets.clear()
        self.score, self.ended = Score(), 0

    def _reset(self, **_: object) -> None:
        self.score = Score()

    def _report(self, data: dict[str, Any], **_: object) -> None:
        data["kvhome"] = astuple(self.score), self.ended
        self.score, self.ended = Score(), 0

    def _gather(self, data: dict[str, Any], **_: object) -> None:
        score, ended = data["kvhome"]
        self.score += Score(*score)
        self.ended += ended


class Conductor:
    """The part in the master, or in a Locust that has no workers."""

    def __init__(self, environment: Environment, member: Member) -> None:
        self._environment, self._member = environment, member
        self._runner = cast(Any, environment.runner)
        self._given: Any = environment.parsed_options
        self._options = Common()
        self._limits: dict[str, float] = {}
        self._dealt: Counter[str] = Counter()
        self._seed = self._model = self._refusal = ""
        self._began = 0.0
        self._watcher: Any = None
        self._runner.register_message("kvhome_ask", self._deal)
        self._runner.register_message("kvhome_refusal", lambda msg, **_: self._refuse(msg.data))
        environment.events.test_start.add_listener(self._start)
        environment.events.quitting.add_listener(self._judge)

    def figures(self) -> Figures:
        return figures(self._runner.stats, self._member.score)

    def _start(self, **_: object) -> None:
        self._limits, self._dealt, self._refusal = {}, Counter(), ""
        try:
            self._options = options = Common.read(self._given)
            kinds: list[Any] = self._environment.user_classes
            limits = {
                kind.__name__: kind.limit(self._given) for kind in kinds if hasattr(kind, "limit")
            }
            endpoint = Endpoint(self._environment.host, options)
            self._model = options.model or endpoint.first_model()
            endpoint.close()
            if options.summary:
                _write(options.summary, "")
        except InputError as error:
            self._refuse(str(error))
            return
        self._limits, self._began = limits, time.monotonic()
        self._seed = options.seed or secrets.token_hex(4)
        log.info("Sending the model %r sessions of the seed %s", self._model, self._seed)
        if self._watcher:
            self._watcher.kill()
        self._watcher = gevent.spawn(self._end_when_played)

    def _deal(self, msg: Any, **_: object) -> None:
        kind, ticket = msg.data, None
        if self._dealt[kind] < self._limits.get(kind, 0):
            elapsed_s = time.monotonic() - self._began
            ticket = list(Ticket(self._dealt[kind], self._seed, self._model, elapsed_s))
            self._dealt[kind] += 1
        self._runner.send_message("kvhome_ticket", [kind, ticket], client_id=msg.node_id)

    def _end_when_played(self) -> None:
        while self._member.ended < sum(self._limits.values()):
            gevent.sleep(0.1)
        self._end()

    def _refuse(self, reason: str) -> None:
        if not self._refusal:
            self._refusal, self._limits = reason, {}
            log.error("%s", reason)
            gevent.spawn(self._end)

    def _end(self) -> None:
        self._runner.quit() if self._given.headless else self._runner.stop()

    def _judge(self, **_: object) -> None:
        environment = self._environment
        if self._refusal:
            environment.process_exit_code = BAD_INPUT
        if self._refusal or not self._began:
            return
        found = self.figures()
        found["missed"] = missed = list(misses(found, self._options))
        if self._options.summary:
            _write(self._options.summary, json.dumps(found, indent=2) + "\n")
        failed = missed or self._runner.exceptions
        environment.process_exit_code = self._given.exit_code_on_error if failed else 0
        lines = [f"{name:30}{value}" for name, value in rows(found).items()]
        lines += [f"FAILED: {miss}" for miss in missed]
        # Below Locust's own tables.
        environment.events.quit.add_listener(lambda **_: console_logger.info("\n".join(lines)))


def _write(path: str, text: str) -> None:
    try:
        Path(path).expanduser().write_text(text)
    except OSError as error:
        raise InputError(f"--summary: cannot write {path}: {error.strerror}") from None


def join(environment: Environment) -> Member:
    member = Member(environment)
    if not isinstance(environment.runner, WorkerRunner):
        conductor = Conductor(environment, member)
        if environment.web_ui:
            _add_tab(environment.web_ui, conductor.figures)
    return member


def _add_tab(web_ui: Any, found: Callable[[], Figures]) -> None:
    from flask import request

    columns = [{"key": key, "title": key.title()} for key in ("figure", "value")]
    web_ui.template_args["extended_tabs"] = [{"key": "kvhome", "title": "Cache"}]
    web_ui.template_args["extended_tables"] = [{"key": "kvhome", "structure": columns}]

    def add_rows(response: Any) -> Any:
        if request.path.endswith("/stats/requests") and response.status_code == 200:
            data = [{"figure": name, "value": value} for name, value in rows(found()).items()]
            extended = {"extended_stats": [{"key": "kvhome", "data": data}]}
            response.set_data(json.dumps(response.json | extended))
        return response

    web_ui.app.after_request(add_rows)
