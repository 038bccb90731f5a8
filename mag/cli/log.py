"""The log file, and which of its warnings get a line on stderr too."""

import contextlib
import io
import logging
import os
from pathlib import Path
from typing import Any, TextIO

from mag import paths
from mag.cli.console import note
from mag.system import private
from mag.tui import text

_LOG_BYTES = 4 << 20  # from which a start sets the old log aside
# These warn of a file that is damaged or cannot be saved, or of a setting that cannot be had.
_KEEPERS = (
    "mag.agents",
    "mag.bench.results",
    "mag.cli.running",
    "mag.database",
    "mag.engine.governor",
    "mag.engine.placement.placer",
    "mag.engine.lifecycle.context_length",
    "mag.engine.lifecycle.registry",
    "mag.kernels.tuner",
    "mag.replicas.engine",
    "mag.replicas.scaling",
)


def log_file() -> Path:
    return paths.state_dir() / "mag.log"


class _Lossy(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def open_log() -> TextIO:
    """It drops what it cannot store, so that a full or read-only disk stops nothing."""
    path = log_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() and path.stat().st_size > _LOG_BYTES:
            path.replace(path.with_suffix(".old.log"))
        file = _Lossy(private.open_to_append(path), "a")
    except OSError:
        file = _Lossy(os.devnull, "a")
    return io.TextIOWrapper(io.BufferedWriter(file), "utf-8", "replace", line_buffering=True)


def last_failure() -> str:
    """The line with which a `mag` ended whose stderr was the log."""
    with contextlib.suppress(OSError):
        last = log_file().read_text("utf-8", "replace").strip().rpartition("\n")[2]
        return last.removeprefix("mag: ")
    return ""


class _Log(logging.Handler):
    """Opens the file only when there is something to say."""

    def emit(self, record: logging.LogRecord) -> None:
        with open_log() as log:
            print(self.format(record), file=log)


class _Echo(logging.Handler):
    """Gives a warning about a stored file a line on stderr, once. Tracebacks stay in the log."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.everything = False
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        line = text.logged(record)
        if record.name.startswith(_KEEPERS):
            if line not in self._said:
                self._said.add(line)
                note(line)
        elif self.everything:
            note(line)


_ECHO = _Echo()


def start_log() -> None:
    handlers = [_Log(logging.WARNING), _ECHO]
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s %(message)s", handlers=handlers)
    logging.captureWarnings(True)


def echo_log() -> None:
    """From now on, every warning gets a line on stderr."""
    _ECHO.everything = True
