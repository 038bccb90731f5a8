"""Progress on stderr: one bar that goes away on a terminal, and a few lines elsewhere."""

import contextlib
import sys
import time
from typing import TYPE_CHECKING, Self

from mag.cli.console import note
from mag.tui import text

if TYPE_CHECKING:
    from rich.progress import Progress

    from mag.engine.status.snapshot import Snapshot

_QUIET_SECONDS = 5.0  # between lines of progress that go to a file or a pipe
_STALLED_SECONDS = 10.0


class Meter:
    """A progress display on stderr."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._stage, self._printed = "", 0.0
        self._starts: dict[str, tuple[int, float]] = {}  # of downloads: the bytes and the time
        self._moved = (-1, 0.0)  # a download's bytes, and when they last changed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None

    def show(self, stage: str, share: float | None = None, detail: str = "") -> None:
        now, changed = time.monotonic(), stage != self._stage
        self._stage = stage
        if sys.stderr.isatty():
            self._draw(text.one_line(stage), share, detail)
        elif changed or now - self._printed >= _QUIET_SECONDS:
            self._printed = now
            note(f"{stage}: {detail}" if detail else stage)

    def downloading(self, name: str, done: int, total: int) -> None:
        """The rate counts only this attempt's bytes."""
        from mag.library.names import shortened

        name, now, pace = shortened(name), time.monotonic(), ""
        before, began = self._starts.setdefault(name, (done, now))
        if done != self._moved[0]:
            self._moved = done, now
        if (stalled := now - self._moved[1]) > _STALLED_SECONDS:
            pace = f"waiting for {text.duration(stalled)}"
        elif done > before and now - began > 1:
            rate = (done - before) / (now - began)
            pace = text.joined(text.bandwidth(rate), f"{text.duration((total - done) / rate)} left")
        detail = text.joined(text.size_of(done, total), pace)
        self.show(f"downloading {name}", done / max(total, 1), detail)

    def loading(self, snapshot: "Snapshot") -> None:
        from mag.tui import wording

        if model := wording.busy_model(snapshot):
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
