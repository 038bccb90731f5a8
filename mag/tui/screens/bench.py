"""Run a workload, and compare it with earlier runs."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widget import Widget

from mag import bench
from mag.errors import MagError
from mag.tui import text, wording
from mag.tui.frame import CancelBench, Frame, RunBench
from mag.tui.screens.dialogs import Confirm, Field, Form
from mag.tui.screens.view import View
from mag.tui.widgets.bench import Figures, Plot, Runs, Setup

_TALL = 36  # rows from which the plot and the table show together


class BenchScreen(View):
    """The screen that runs and compares benchmarks."""

    NAME, TOPIC = "bench", "bench"
    FOR_OWNER = True
    LEGEND = (
        ("A, B, C", "The run under the cursor, then those marked or the one before"),
        ("+12%", "The change against the line of A"),
        ("disturbed", "Other requests ran beside it, so its figures are too poor"),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right,l", "workload(1)", "workload", key_display="←→", tooltip="Next workload"),
        Binding("left,h", "workload(-1)", show=False),
        Binding("r,enter", "run", "run", tooltip="Set depth and sessions, and run the workload"),
        Binding("x", "cancel", "cancel", tooltip="Cancel the benchmark"),
        Binding("space", "mark", "mark", tooltip="Mark or unmark the run, to compare or export"),
        Binding("v", "flip", "view", tooltip="Switch between the plot and the table"),
        Binding("e", "export", "export", tooltip="Export runs as JSON or Markdown"),
        Binding("pagedown", "turn(1)", show=False, tooltip="Scroll the results"),
        Binding("pageup", "turn(-1)", show=False),
    ]

    def panes(self) -> Iterable[Widget]:
        self._setup, self._runs = Setup(self.frame, "first"), Runs(self.frame)
        self._plot, self._figures = Plot(self.frame, self._runs), Figures(self.frame, self._runs)
        self._flipped = False
        yield from (self._setup, self._runs, self._plot, self._figures.add_class("last"))

    def update(self, frame: Frame) -> None:
        height, runs = self.app.size.height, self._runs
        runs.frame, runs.workload = frame, self._setup.workload
        runs.styles.height = 2 + max(1, min(len(runs.keys()), (height - 12) // 3))
        self._plot.display = height >= _TALL or not self._flipped
        self._figures.display = height >= _TALL or self._flipped
        drawn = len(self._plot.everything(self.app.size.width))
        self._plot.styles.height = max(4, min(drawn + 2, height // 2)) if height >= _TALL else "1fr"
        self._plot.set_class(not self._figures.display, "last")
        super().update(frame)

    def actions(self) -> set[str]:
        benches, stored = self.frame.page.bench, len(self._runs.stored)
        running = bool(benches and benches.running)
        offers = {
            "workload": True,
            "run": bool(benches) and not running and bool(self.frame.snapshot.models),
            "cancel": running,
            "move": len(self._runs.keys()) > 1,
            "mark": stored > 1,
            "flip": bool(self._runs.keys()) and self.app.size.height < _TALL,
            "export": stored > 0,
            "turn": True,
        }
        return {action for action, offered in offers.items() if offered}

    def action_workload(self, by: int) -> None:
        workloads = list(bench.WORKLOADS.values())
        index = workloads.index(self._setup.workload) + by
        self._setup.workload = workloads[index % len(workloads)]
        self.show(self.frame)

    def action_run(self) -> None:
        workload, typed = self._setup.workload, self._setup.typed

        def accept(values: dict[str, str]) -> None:
            workload.parse(values)
            typed.update(values)
            self._runs.choose(None)
            self.app.call_later(self._start, RunBench(workload.name, values), workload)

        fields = [Field(p.name, typed[p.name], p.help) for p in workload.parameters]
        self.app.push_screen(Form(f"Run {workload.name}", fields, "runs", accept))

    def _start(self, action: RunBench, workload: bench.Workload) -> None:
        if not (count := len(wording.running(self.frame.snapshot))):
            self.send(action)
            return
        effect = (
            "It unloads the model once they have ended, and new ones wait."
            if workload.reloads
            else "They will slow each other, and the run will be marked as disturbed."
        )
        self.app.push_screen(
            Confirm(f"Run it beside {text.counted(count, 'running request')}?", effect, "run it"),
            lambda agreed: self.send(action) if agreed else None,
        )

    def action_cancel(self) -> None:
        self.send(CancelBench())

    def action_mark(self) -> None:
        self._runs.marked ^= {self._runs.chosen or ""}
        self.show(self.frame)

    def action_flip(self) -> None:
        self._flipped = not self._flipped
        self.show(self.frame)

    def action_turn(self, pages: int) -> None:
        for pane in (self._plot, self._figures):
            pane.move(pages * max(1, pane.size.height - 3))

    def action_export(self) -> None:
        rows = self._runs
        wanted = rows.marked | {rows.chosen}
        runs: Sequence[bench.Run] = [r for r in rows.stored if r.id in wanted] or rows.stored[:1]

        def accept(values: dict[str, str]) -> None:
            path = Path(values["file"]).expanduser().absolute()
            if path.is_file():
                self.app.call_later(self._replace, runs, path)
            else:
                self._export(runs, path)

        name = f"mag-{rows.workload.name}-{time.strftime('%Y%m%d-%H%M%S')}.md"
        field = Field("file", name, "A name that ends in .md or .json, on this machine.")
        title = f"Export {text.counted(len(runs), 'run')}"
        self.app.push_screen(Form(title, [field], "saves", accept))

    def _replace(self, runs: Sequence[bench.Run], path: Path) -> None:
        def answered(agreed: bool | None) -> None:
            try:
                if agreed:
                    self._export(runs, path)
            except MagError as error:
                self.notify(text.one_line(str(error)), severity="error", markup=False)

        self.app.push_screen(
            Confirm("Replace the file?", text.one_line(str(path)), "replace"), answered
        )

    def _export(self, runs: Sequence[bench.Run], path: Path) -> None:
        bench.export(runs, path)
        self.notify(text.one_line(f"Saved {path}"), markup=False)
