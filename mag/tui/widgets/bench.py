"""The panes of the Bench screen."""

import string
import time
from collections.abc import Sequence

from textual.content import Content

from mag import bench
from mag.tui import text, wording
from mag.tui.frame import Benches, Frame
from mag.tui.widgets.pane import (
    ACCENT,
    ERROR,
    MUTED,
    WARNING,
    Column,
    Line,
    Pane,
    ScrollPane,
    bar,
    spare,
    tabs,
    wrap,
)
from mag.tui.widgets.plot import Series, plot, table
from mag.tui.widgets.rows import Rows

_LIVE = "running"  # the key of the row of a benchmark that has not ended
_FIRST = next(iter(bench.WORKLOADS.values()))


def _listed(parameters: dict[str, object]) -> str:
    values = {n: ",".join(map(str, v)) if isinstance(v, list) else v for n, v in parameters.items()}
    return text.one_line(text.joined(*(f"{n} {value}" for n, value in values.items() if value)))


class Setup(Pane):
    """The pane of the chosen workload and its parameters."""

    def __init__(self, frame: Frame, classes: str) -> None:
        super().__init__(frame, classes)
        self.workload = _FIRST
        self._typed = {
            name: {parameter.name: parameter.default for parameter in workload.parameters}
            for name, workload in bench.WORKLOADS.items()
        }

    @property
    def typed(self) -> dict[str, str]:
        return self._typed[self.workload.name]

    def caption(self) -> tuple[str, str]:
        return "Workload", _listed(dict(self.typed))

    def lines(self, width: int, height: int) -> Sequence[Line]:
        benches = self.frame.page.bench or Benches()
        if benches.running and (progress := benches.progress):
            stage = f"  {benches.running} {progress.done}/{progress.total} · {progress.stage}"
            state = [bar(progress.share, width // 5) + text.plain(stage)]
        elif benches.error:
            state = wrap(f"✗ {text.one_line(benches.error)}", width, ERROR)
        elif not self.frame.snapshot.models:
            state = [Content("There is no model to measure. Press 5 to get one.")]
        elif paced := wording.pacing(self.frame.snapshot):
            state = [Content.styled(f"▲ Limits apply to benchmarks too: {paced}.", WARNING)]
        else:
            state = []
        summary = [] if len(state) > 1 else [Content.styled(self.workload.summary, MUTED)]
        return [tabs(list(bench.WORKLOADS), self.workload.name), *summary, *state]


class Runs(Rows):
    """The table of a workload's runs."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.workload = _FIRST
        self.marked: set[str] = set()

    @property
    def _benches(self) -> Benches:
        return self.frame.page.bench or Benches()

    @property
    def stored(self) -> list[bench.Run]:
        return [run for run in self._benches.runs if run.workload == self.workload.name]

    def keys(self) -> list[str]:
        live = [_LIVE] if self._benches.running == self.workload.name else []
        return [*live, *(run.id for run in self.stored)]

    def find(self, key: str | None) -> bench.Run | None:
        return next((run for run in self.stored if run.id == key), None)

    def letters(self) -> dict[str, str]:
        """For the run under the cursor, and then the marked ones or else the one before it."""
        keys, chosen = self.keys(), self.chosen
        if chosen is None:
            return {}
        others = [key for key in keys if key in self.marked and key != chosen]
        shown = [chosen, *(others or keys[keys.index(chosen) + 1 :][:1])]
        return dict(zip(shown, string.ascii_uppercase, strict=False))

    def disturbed(self) -> str:
        """Which of the compared runs are not to be trusted."""
        runs = {letter: self.find(key) for key, letter in self.letters().items()}
        letters = ", ".join(letter for letter, run in runs.items() if run and run.other_requests)
        return letters and f"▲ other requests disturbed {letters}"

    def series(self) -> list[Series]:
        return [
            (letter, run.rows if (run := self.find(key)) else self._benches.rows)
            for key, letter in self.letters().items()
        ]

    def caption(self) -> tuple[str, str]:
        return "Runs", self.position

    def lines(self, width: int, height: int) -> Sequence[Line]:
        if not self.keys():
            self.position = ""
            return [Content.assemble("No runs yet. Press ", ("r", f"bold {ACCENT}"), " for one.")]
        letters = self.letters()
        model, device = min(32, width // 4), 40 if width >= 140 else 0
        columns = [
            Column("", 5, "left"),
            Column("WHEN", 12, "left"),
            Column("MODEL", model, "left"),
            Column("DEVICE", device, "left"),
            Column("SETTINGS", spare(width, 5, 12, model, device), "left"),
        ]
        cells: dict[str, Sequence[Line]] = {
            _LIVE: [letters.get(_LIVE, ""), Content.styled("◐ running", ACCENT), "", "", ""]
        }
        for run in self.stored:
            settings = {n: v for n, v in run.setup.settings.items() if n.endswith("_limit")}
            settings |= {name: run.setup.settings.get(name) for name in ("weights", "kv")}
            parameters = {n: value for n, value in run.parameters.items() if n != "depth"}
            caveat = (f"▲ {run.caveat} " if run.caveat else "", WARNING)
            cells[run.id] = [
                f"{letters.get(run.id, ' ')} {'*' if run.id in self.marked else ''}",
                time.strftime("%b %d %H:%M", time.localtime(run.started)),
                text.one_line(run.setup.model.rpartition("/")[2]),
                text.one_line(run.setup.url or run.setup.device),
                Content.assemble(caveat, (_listed(parameters | settings), MUTED)),
            ]
        return self.table(columns, cells, height)


class _Results(ScrollPane):
    def __init__(self, frame: Frame, runs: Runs) -> None:
        super().__init__(frame)
        self._runs = runs

    def everything(self, width: int) -> list[Line]:
        raise NotImplementedError

    def lines(self, width: int, height: int) -> Sequence[Line]:
        if not (lines := self.everything(width)):
            self.position = ""
            return [Content.styled("Figures show here as they are measured.", MUTED)]
        return [lines[0], *lines[1:][self.window(len(lines) - 1, height - 1)]]


class Plot(_Results):
    """The pane that plots runs against depth."""

    def caption(self) -> tuple[str, str]:
        return "Plot", text.joined(self._runs.disturbed(), self.position)

    def everything(self, width: int) -> list[Line]:
        return plot(self._runs.workload.columns, self._runs.series(), width)


class Figures(_Results):
    """The pane of one run's figures."""

    def caption(self) -> tuple[str, str]:
        return "Figures of A", text.joined(self._runs.disturbed(), self.position)

    def everything(self, width: int) -> list[Line]:
        runs = self._runs
        if not ((series := runs.series()) and series[0][1]):
            return []
        if (run := runs.find(runs.chosen)) is None:
            return table(runs.workload.columns, series[0][1])
        facts = (run.setup.device, _listed(run.setup.settings), *run.notes)
        notes = [line for fact in facts if fact for line in wrap(text.one_line(fact), width, MUTED)]
        return [*table(run.columns, run.rows), "", *notes]
