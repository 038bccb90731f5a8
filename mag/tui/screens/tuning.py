"""The tuner's progress, kernel by kernel."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widget import Widget

from mag.engine.commands import Tune
from mag.tui import wording
from mag.tui.screens.view import View
from mag.tui.widgets.pane import MUTED, Column, Line, Pane, ScrollPane, bar, heading, row, spare


class Summary(Pane):
    """The pane of the tuner's overall progress."""

    def caption(self) -> tuple[str, str]:
        model = wording.chat_model(self.frame.snapshot)
        if model is None or (tuning := model.tuning) is None:
            return "Tuning", ""
        return "Tuning", f"{tuning.seconds_used:.0f} of {tuning.seconds_budget:.0f} s used"

    def lines(self, width: int, height: int) -> Sequence[Line]:
        model = wording.chat_model(self.frame.snapshot)
        if model is None:
            return ["There is no model to tune. Press 5 to get one."]
        if (tuning := model.tuning) is None:
            if model.state in wording.BUSY_STATES:
                return [f"The model is {model.state}."]
            if model.state == "ready" and model.tuning_enabled:
                return ["Tuning begins once no request is running."]
            return ["Nothing is being tuned. Press s to start."]
        share = 1.0 if tuning.state == "done" else tuning.done / max(1, tuning.total)
        words = wording.tuning(model, self.frame.snapshot)
        return [Content.assemble(bar(share, width // 3), "  ", words)]


class Kernels(ScrollPane):
    """The table of kernels and their tuning."""

    def caption(self) -> tuple[str, str]:
        return "Kernels", self.position

    def lines(self, width: int, height: int) -> Sequence[Line]:
        model = wording.chat_model(self.frame.snapshot)
        tasks = model.tuning.tasks if model and model.tuning else ()
        window = self.window(len(tasks), height - 1)
        if not tasks:
            return [Content.styled("Each kernel's default and best times show here.", MUTED)]
        figures = [
            Column("STEP", 6),
            Column("SHARE", 5 if width >= 90 else 0),
            Column("TRIED", 5),
            Column("DEFAULT", 8),
            Column("BEST", 8),
            Column("GAIN", 5),
            Column("LIMIT", 5 if width >= 72 else 0),
        ]
        name_width = min(36, spare(width, *(column.width for column in figures)))
        gauge = min(40, spare(width, name_width, *(column.width for column in figures)))
        columns = [Column("KERNEL", name_width, "left"), *figures, Column("", gauge * (gauge >= 8))]
        lines = [heading(columns)]
        for task in tasks[window]:
            line = row(columns, [*wording.task_cells(task), bar(task.limit_share, max(0, gauge))])
            lines.append(line if task.tried else line.stylize(MUTED))
        return lines


class TuningScreen(View):
    """The screen of the tuner's progress."""

    NAME = "tuning"
    OWNERS_ACTIONS = frozenset({"start", "stop", "redo"})
    LEGEND = (
        ("STEP", "Sessions x tokens of the step that the kernel is tuned for"),
        ("SHARE", "The kernel's part of that step's time"),
        ("TRIED", "Candidates checked against the reference and timed"),
        ("LIMIT", "The best one's speed, of the measured memory bandwidth"),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "start", "start", tooltip="Start tuning"),
        Binding("s", "stop", "stop", tooltip="Stop tuning"),
        Binding("r", "redo", "redo", tooltip="Tune again, with a fresh budget"),
    ]

    def panes(self) -> Iterable[Widget]:
        yield Summary(self.frame, "first")
        yield Kernels(self.frame, "last")

    def actions(self) -> set[str]:
        actions = super().actions()
        model = wording.chat_model(self.frame.snapshot)
        if model is None or model.state in wording.BUSY_STATES:
            return actions
        if model.tuning is None:
            return actions | {
                "stop" if model.state == "ready" and model.tuning_enabled else "start"
            }
        if model.tuning.state == "done":
            return actions | {"redo"}
        return actions | {"redo", "stop" if model.tuning_enabled else "start"}

    def action_start(self) -> None:
        self.send(Tune("start"))

    def action_stop(self) -> None:
        self.send(Tune("stop"))

    def action_redo(self) -> None:
        self.send(Tune("redo"))
