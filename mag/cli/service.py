"""The life of a serving process. The main thread owns the signals."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import signal
import sys
import time
from pathlib import Path
from typing import Self

from mag.cli import running
from mag.cli.background import LISTENING
from mag.cli.console import note
from mag.cli.log import echo_log, open_log
from mag.cli.meter import Meter
from mag.cli.options import as_options
from mag.engine import EngineOptions, Snapshot
from mag.engine.commands import Load
from mag.errors import MagError
from mag.replicas import open_engine
from mag.settings import Settings
from mag.system import signals
from mag.system.memory import use_one_heap
from mag.tui.host import Host

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_HEALTH_TICKS = 10  # the snapshot of many replicas takes a while to put together
_SWITCH_SECONDS = 0.0005  # the engine waits at most this long for the GIL after a step
_TERMINALS = [*filter(os.isatty, (0, 1, 2))]  # noted now, since a lost one denies it


class _StopError(Exception):
    """Breaks off a wait, because a signal asked for a stop."""


def _let_go_of_terminal() -> None:
    """Point what was the terminal at nothing, so that no later write fails or blocks."""
    with Path(os.devnull).open("r+b") as nothing:
        for descriptor in _TERMINALS:
            os.dup2(nothing.fileno(), descriptor)


class ServingProcess:
    """An engine and its server. Leaving the context stops both, and saves live prefixes."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        use_one_heap()
        self.engine = open_engine(as_options(EngineOptions, settings), settings.replicas)
        self._host, self._url = Host(self.engine), ""
        self._cleanup = contextlib.ExitStack()
        self._stopping = False  # a plain flag: a signal handler sets it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _take_signals(self) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        signals.on_stop(self._on_stop)
        signals.on_hangup(_let_go_of_terminal)

    def _start(self) -> None:
        from mag.server import ServerOptions, ServerThread
        from mag.tui.routes import routes

        options = as_options(ServerOptions, self._settings)
        server = ServerThread(self.engine, options, routes(self._host))
        record = self._cleanup.enter_context(contextlib.ExitStack())  # the last thing to go
        self._cleanup.enter_context(server)
        # It stops first: the server waits only briefly for replies, and a load or a step can
        # take longer to end them.
        self._cleanup.enter_context(self.engine)
        self._cleanup.callback(self._host.close)
        record.enter_context(running.recorded(server.url))
        self._cleanup.callback(self._remember)
        self._remember()
        self._url = server.url
        log.info("listening on %s/v1", self._url)

    def _remember(self) -> None:
        from mag.cli import choice

        if model := self.engine.model():
            choice.remember(model)

    def _on_stop(self) -> None:
        self._stopping = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second ^C does not wait

    def serve(self) -> None:
        """Load the pinned and pooling models and the default, then serve until a signal.

        A first load that fails is fatal. Other chat models load at their first request.
        """
        self._take_signals()
        self._start()
        note(f"{LISTENING}{self._url}/v1")

        def watch(snapshot: Snapshot) -> None:
            if self._stopping:
                raise _StopError
            meter.loading(snapshot)

        with contextlib.suppress(_StopError):
            models = self.engine.models()
            for model in reversed(models):  # the default last, so that it is sure to stay
                if model.pinned or model.pooling or model is models[0]:
                    with Meter() as meter:
                        self.engine.load(model.id, watch)
            snapshot, names = self.engine.snapshot, ", ".join(model.id for model in models)
            devices = snapshot.device
            if self._settings.replicas not in (None, 1):
                devices = ", ".join(device.name for device in snapshot.devices)
            note(f"serving {names} on {devices} at {self._url}/v1")
        echo_log()
        self._wait()

    def serve_behind_workbench(self, loads: list[Load]) -> None:
        """Serve until a signal, even with no model or one that fails: the screen shows that.

        The workbench reads this process's output up to the line with the URL. The rest is logged.
        """
        self._take_signals()
        self._start()
        for load in loads:
            self.engine.command(load)
        note(f"{LISTENING}{self._url}/v1")
        with open_log() as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        self._wait()

    def _wait(self) -> None:
        for tick in itertools.count():
            if self._stopping:
                return
            if tick % _HEALTH_TICKS == 0 and (snapshot := self.engine.snapshot).health == "failed":
                raise MagError(f"the engine failed: {snapshot.error}")
            time.sleep(_TICK_SECONDS)
