"""Results go to stdout, progress and failures to stderr, and the rest to a log file."""

import contextlib
import io
import json
import logging
import os
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TextIO

from mag import paths
from mag.tui import text

if TYPE_CHECKING:
    from rich.progress import Progress

    from mag.engine.snapshot import ModelStatus, Snapshot

_LOG_BYTES = 4 << 20  # from which a start sets the old log aside
_QUIET_SECONDS = 5.0  # between lines of progress that go to a file or a pipe
# These warn of a file that is damaged or cannot be saved, and go on without it.
_KEEPERS = (
    "mag.agents",
    "mag.bench.results",
    "mag.cli.running",
    "mag.engine.governor",
    "mag.kernels.tuner",
)


def note(message: str) -> None:
    with contextlib.suppress(OSError):  # a server outlives its terminal
        print(text.one_line(message), file=sys.stderr, flush=True)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns are words, and the others figures."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(titles):
        table.add_column(title, justify="left" if index < left else "right", no_wrap=index > 0)
    for row in rows:
        table.add_row(*(Text(text.one_line(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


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
        path.touch(mode=0o600)
        file = _Lossy(path, "a")
    except OSError:
        file = _Lossy(os.devnull, "a")
    return io.TextIOWrapper(io.BufferedWriter(file), "utf-8", "replace", line_buffering=True)


def last_failure() -> str:
    """The line with which a `mag` ended whose stderr was the log."""
    with contextlib.suppress(OSError):
        last = log_file().read_text(errors="replace").strip().rpartition("\n")[2]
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
        fault = record.exc_info[1] if record.exc_info else None
        line = f"{record.getMessage()}: {fault}" if fault else record.getMessage()
        if self.everything:
            note(line)
        elif record.name.startswith(_KEEPERS) and line not in self._said:
            self._said.add(line)
            note(line)


_ECHO = _Echo()


def start_log() -> None:
    handlers = [_Log(logging.WARNING), _ECHO]
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s %(message)s", handlers=handlers)
    logging.captureWarnings(True)


def echo_log() -> None:
    """From now on, every warning gets a line on stderr."""
    _ECHO.everything = True


class Meter:
    """Progress on stderr: one bar that goes away on a terminal, and a few lines elsewhere."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._stage, self._began, self._printed = "", 0.0, 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None

    def show(self, stage: str, share: float | None = None, detail: str = "") -> None:
        now, changed = time.monotonic(), stage != self._stage
        if changed:
            self._stage, self._began = stage, now
        if sys.stderr.isatty():
            self._draw(text.one_line(stage), share, detail)
        elif changed or now - self._printed >= _QUIET_SECONDS:
            self._printed = now
            note(f"{stage}: {detail}" if detail else stage)

    def downloading(self, name: str, done: int, total: int) -> None:
        from mag.engine.snapshot import ModelStatus, Progress

        seconds = time.monotonic() - self._began if self._stage else 0.0
        self._model(ModelStatus(name, "downloading", progress=Progress(done, total, seconds)))

    def loading(self, snapshot: "Snapshot") -> None:
        from mag.tui import wording

        if model := wording.busy_model(snapshot):
            self._model(model)

    def _model(self, model: "ModelStatus") -> None:
        from mag.tui import wording

        stage = f"{model.state} {model.id}"
        self.show(stage, wording.fraction(model.progress), wording.progress(model))

    def _draw(self, stage: str, share: float | None, detail: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        if self._bar is None:
            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(20, complete_style="cyan", pulse_style="cyan"),
                TextColumn("{task.fields[detail]}", markup=False),
                console=Console(stderr=True),
                transient=True,
                refresh_per_second=4,
                redirect_stdout=False,
            )
            self._bar.add_task(stage, total=1.0, detail=detail)
            self._bar.start()
        task = self._bar.task_ids[0]
        self._bar.update(task, description=stage, completed=share or 0.0, detail=detail)
