"""The life of a workbench's process. Its server is always another process.

So leaving the screen, or losing the terminal, never touches a reply or a loaded model.
"""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from mag.cli.background import WorkbenchServer
from mag.cli.console import note
from mag.cli.log import log_file, open_log
from mag.errors import MagError
from mag.settings import Settings
from mag.system import signals
from mag.tui.source import HttpSource
from mag.tui.terminal import TerminalSession

if TYPE_CHECKING:
    from mag.tui.client import ControlClient

_STALL_SECONDS = 1.0  # how long an exit waits for a screen whose terminal has stopped reading


def attach(client: "ControlClient") -> None:
    """Show a server that is running already. However the screen ends, the server goes on."""
    with open_log() as log:
        screen = TerminalSession(HttpSource(client), log)
        signals.on_hangup(screen.close)
        signals.on_stop(screen.close)
        screen.run()
    _check(screen)


def start_and_show(settings: Settings, model: str | None, flags: Mapping[str, object]) -> None:
    """Draw the first frame, then start a server and show it.

    SIGTERM and SIGINT stop that server too, as they would stop `mag serve`. SIGHUP leaves it.
    """
    with open_log() as log:
        source = HttpSource(None, settings.device)
        screen = TerminalSession(source, log, lambda: keeper.start())
        keeper = _Keeper(lambda: WorkbenchServer(settings, model, flags), source, screen, settings)
        signals.on_hangup(screen.close)
        signals.on_stop(keeper.stop)
        try:
            outcome = screen.run()
        finally:
            keeper.screen_ended.set()
    if outcome == "stop":
        keeper.stop()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a ^C does not wait for the server
    keeper.conclude()
    _check(screen)


class _Keeper:
    """Starts the server, hands it to the screen once it listens, and closes the screen after it."""

    def __init__(
        self,
        spawn: Callable[[], WorkbenchServer],
        source: HttpSource,
        screen: TerminalSession,
        settings: Settings,
    ) -> None:
        self._spawn, self._source, self._screen, self._settings = spawn, source, screen, settings
        self._server: WorkbenchServer | None = None
        self._stopping = False
        self._settled, self.screen_ended = threading.Event(), threading.Event()

    def start(self) -> None:
        gc.freeze()
        gc.enable()
        self._server = self._spawn()
        threading.Thread(target=self._follow, args=[self._server], daemon=True).start()

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stopping = True
        self._screen.close()
        if self._server:
            signals.ask_to_stop(self._server.process)

    def _follow(self, server: WorkbenchServer) -> None:
        try:
            from mag.tui.client import ControlClient

            if self._stopping:  # the signal came as it was spawned
                signals.ask_to_stop(server.process)
            if url := server.wait_for_url():
                self._source.client = ControlClient(url, self._settings.api_key)
        finally:
            self._settled.set()
        status = server.process.wait()
        self._screen.close()
        time.sleep(_STALL_SECONDS)
        if not self.screen_ended.is_set():
            os._exit(int(status > 0))  # the main thread is stuck in a write that may never return

    def conclude(self) -> None:
        """Say what has become of the server, or raise its failure."""
        if (server := self._server) is None:
            return
        self._settled.wait()
        client = self._source.client
        if client and not self._stopping and server.process.poll() is None:
            for warning in server.warnings:
                note(warning)
            port = int(client.url.rpartition(":")[2])
            where = "" if port == Settings.port else f" --port {port}"
            note(f"still serving at {client.url}/v1")
            note(f"`mag{where}` shows it again, and `mag stop{where}` ends it")
        elif server.process.wait() in (0, signals.TERMINATED):
            note("the server has stopped")
        else:
            raise server.failure()


def _check(screen: TerminalSession) -> None:
    if screen.crashed:
        raise MagError(f"the workbench failed, and the server runs on: see {log_file()}")
