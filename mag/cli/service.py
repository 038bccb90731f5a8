"""The life of a serving process. The main thread owns the signals, and outlives the screen."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from mag.cli import running
from mag.cli.console import note
from mag.cli.log import echo_log, log_file, open_log
from mag.cli.meter import Meter
from mag.cli.options import as_options
from mag.engine import Engine, EngineOptions, Snapshot
from mag.engine.commands import Load
from mag.errors import MagError
from mag.settings import Settings
from mag.tui.host import Host

if TYPE_CHECKING:
    from mag.tui.terminal import TerminalSession

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_STALL_SECONDS = 1.0  # how long a stop waits for a screen whose terminal has stopped reading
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
        self.engine = Engine(as_options(EngineOptions, settings))
        self._host, self._url = Host(self.engine), ""
        self._cleanup = contextlib.ExitStack()
        self._closing = threading.Lock()  # also held while starting
        self._closed = False
        self._screen: TerminalSession | None = None
        self._stopping = self._hung_up = False  # plain flags: signal handlers set them

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def _close(self) -> None:
        with self._closing:
            self._closed = True
            self._cleanup.close()

    def _take_signals(self) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        signal.signal(signal.SIGTERM, self._on_stop)
        signal.signal(signal.SIGINT, self._on_stop)
        signal.signal(signal.SIGHUP, self._on_hang_up)

    def _start(self) -> None:
        from mag.server import ServerOptions, ServerThread
        from mag.tui.routes import routes

        options = as_options(ServerOptions, self._settings)
        server = ServerThread(self.engine, options, routes(self._host))
        with self._closing:
            if self._closed:
                return
            record = self._cleanup.enter_context(contextlib.ExitStack())  # the last thing to go
            self._cleanup.enter_context(server)
            # It stops first: the server waits only briefly for replies, and a load or a step
            # can take longer to end them.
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

    def _on_stop(self, number: int, frame: object) -> None:
        self._stopping = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second ^C does not wait
        if self._screen is not None:
            self._screen.close()
            threading.Thread(target=self._stop_past_screen, daemon=True).start()

    def _stop_past_screen(self) -> None:
        time.sleep(_STALL_SECONDS)
        if self._screen is not None:
            self._close()
            if self._screen is not None:
                os._exit(0)  # the main thread is stuck in a write that may never return

    def _on_hang_up(self, number: int, frame: object) -> None:
        self._hung_up = True
        if self._screen is not None:
            self._screen.close()
        else:
            _let_go_of_terminal()

    def serve(self) -> None:
        """Load the pooling models and the default, then serve until a signal.

        A first load that fails is fatal. Other chat models load at their first request.
        """
        self._take_signals()
        self._start()
        note(f"listening on {self._url}/v1")

        def watch(snapshot: Snapshot) -> None:
            if self._stopping:
                raise _StopError
            meter.loading(snapshot)

        with contextlib.suppress(_StopError):
            models = self.engine.models()
            for model in reversed(models):  # the default last, so that it is sure to stay
                if model.pooling or model is models[0]:
                    with Meter() as meter:
                        self.engine.load(model.id, watch)
            snapshot, names = self.engine.snapshot, ", ".join(model.id for model in models)
            note(f"serving {names} on {snapshot.device} at {self._url}/v1")
        self._wait()

    def show(self, choose: Callable[[], Load | None]) -> None:
        """Run the workbench. If it closes without the user's word, serve on without it.

        `choose` and the server's start follow the first frame, and a failure of either ends it.
        """
        from mag.tui.source import LocalSource
        from mag.tui.terminal import TerminalSession

        source = LocalSource(self._host, "", self._settings.api_key)
        faults: list[Exception] = []

        def start() -> None:
            try:
                load = choose()
                self._start()
                source.url = self._url
                if load:
                    self.engine.command(load)
            except Exception as error:
                faults.append(error)
                screen.close()
            finally:
                gc.freeze()
                gc.enable()

        self._take_signals()
        starter = threading.Thread(target=start, name="mag-start", daemon=True)
        with open_log() as file:
            screen = self._screen = TerminalSession(source, file, starter.start)
            if self._stopping or self._hung_up:
                screen.close()
            try:
                quit = screen.run()
            finally:
                self._screen = None
        if quit or self._stopping:
            return
        if starter.ident is None:  # the screen went before its first frame
            starter.start()
        starter.join()
        if faults:
            raise faults[0]
        if self._hung_up or not os.isatty(1):
            _let_go_of_terminal()
        else:
            note(f"the workbench failed (see {log_file()}); still serving at {self._url}/v1")
        self._wait()

    def _wait(self) -> None:
        echo_log()
        while not self._stopping:
            if (snapshot := self.engine.snapshot).health == "failed":
                raise MagError(f"the engine failed: {snapshot.error}")
            time.sleep(_TICK_SECONDS)
