"""Runs the workbench on a terminal that may vanish, and keeps stray output off the screen."""

import asyncio
import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from mag.tui.app import Outcome, Workbench
from mag.tui.source import HttpSource


class _Terminal(io.FileIO):
    """Reports a failed write and drops it. Textual would wait for ever on its dead writer."""

    def __init__(self, descriptor: int, lost: Callable[[], None]) -> None:
        super().__init__(descriptor, "w")
        self._lost = lost

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            self._lost()
            return len(data)


@contextlib.contextmanager
def _screen_to_itself(log: TextIO, lost: Callable[[], None]) -> Iterator[None]:
    """Textual draws on `sys.__stderr__`. Whatever else writes to stderr goes to `log`."""
    original, kept = sys.__stderr__, os.dup(2)
    raw = _Terminal(os.dup(1), lost)
    with io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", "replace") as terminal:
        setattr(sys, "__stderr__", terminal)  # noqa: B010
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            setattr(sys, "__stderr__", original)  # noqa: B010
            os.dup2(kept, 2)
            os.close(kept)


class TerminalSession:
    """One showing of the workbench, on the main thread."""

    def __init__(
        self, source: HttpSource, log: TextIO, first: Callable[[], None] | None = None
    ) -> None:
        """`first` is called once the first frame shows."""
        self._log, self._first = log, first
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing = False
        unicode = (sys.stdout.encoding or "").lower().startswith("utf")
        self._app = Workbench(source, ascii_only=not unicode, shown=self._on_shown)

    def run(self) -> Outcome | None:
        """What the user chose, or `None` if the screen closed in any other way."""
        with _screen_to_itself(self._log, self.close):
            return self._app.run()

    @property
    def crashed(self) -> bool:
        return bool(self._app.return_code)

    def close(self) -> None:
        """Safe from any thread, and from a signal handler."""
        self._closing = True
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has ended already
                self._loop.call_soon_threadsafe(self._app.exit)

    def _on_shown(self) -> None:
        self._loop = asyncio.get_running_loop()
        if self._closing:
            self.close()
        elif self._first is not None:
            self._first()
