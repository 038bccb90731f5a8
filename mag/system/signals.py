"""Asking a process to stop, and hearing that.

Windows has no signal for it, and its `terminate` kills at once. So there a process waits for an
event that is named after it, and which only its own account can set.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from typing import Protocol


class Process(Protocol):
    """Of `subprocess` or of `psutil`."""

    @property
    def pid(self) -> int: ...
    def terminate(self) -> None: ...


def _on_signals(act: Callable[[], None], *numbers: signal.Signals) -> None:
    for number in numbers:
        signal.signal(number, lambda *_: act())


if sys.platform == "win32":
    import contextlib
    import ctypes
    import threading

    import psutil

    from mag.system import private, win32

    TERMINATED = 1
    KILL, FORCE_KILL = "taskkill /f /pid", "taskkill /f /pid"
    _MODIFY_STATE, _FOR_EVER = 2, 0xFFFF_FFFF

    def _event_name(process: psutil.Process) -> str:
        """Global, since a login over SSH is another session. Ids are reused, but not at once."""
        return f"Global\\mag-stop-{process.pid}-{process.create_time():.6f}"

    def on_stop(act: Callable[[], None]) -> None:
        _on_signals(act, signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
        name = _event_name(psutil.Process())
        event = win32.CreateEvent(ctypes.byref(private.security()), True, False, name)

        def wait() -> None:
            win32.WaitForSingleObject(event, _FOR_EVER)
            signal.raise_signal(signal.SIGTERM)  # for the main thread

        threading.Thread(target=wait, name="mag-stop", daemon=True).start()

    def on_hangup(act: Callable[[], None]) -> None:
        """No process outlives its console."""

    def ignore_hangups() -> None:
        """Windows has no such signal."""

    def ask_to_stop(process: Process) -> None:
        """The python.exe of a virtual environment only waits for the real one, its child."""
        with contextlib.suppress(psutil.Error):
            first = psutil.Process(process.pid)
            for each in (first, *first.children()):
                with contextlib.suppress(FileNotFoundError):
                    event = win32.OpenEvent(_MODIFY_STATE, False, _event_name(each))
                    win32.SetEvent(event)
                    win32.CloseHandle(event)
                    return
        process.terminate()

else:
    TERMINATED = -signal.SIGTERM  # the status of a child that was asked before its `on_stop`
    KILL, FORCE_KILL = "kill", "kill -9"  # what a user types before an id

    def on_stop(act: Callable[[], None]) -> None:
        """At ^C, and at `ask_to_stop`. `act` runs as a signal handler."""
        _on_signals(act, signal.SIGINT, signal.SIGTERM)

    def on_hangup(act: Callable[[], None]) -> None:
        """When the terminal has gone."""
        _on_signals(act, signal.SIGHUP)

    def ignore_hangups() -> None:
        """Children inherit this, as under `nohup`. They do not inherit `on_hangup`."""
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def ask_to_stop(process: Process) -> None:
        process.terminate()
