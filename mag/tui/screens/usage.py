"""Past requests by person, agent, model or day, with a plot over the days."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widget import Widget

from mag.history.report import GROUPINGS, By, Report, Sums
from mag.tui import text, usage
from mag.tui.frame import Frame
from mag.tui.screens.view import View
from mag.tui.usage_reader import PERIODS
from mag.tui.widgets.pane import (
    ACCENT,
    MUTED,
    Column,
    Line,
    Pane,
    ScrollPane,
    heading,
    labelled,
    row,
    spare,
    spread,
    tabs,
)

_LEAST_NAME, _LONGEST_NAME, _LEAST_BAR, _LONGEST_BAR = 14, 40, 6, 40
_LABEL, _AXIS = 8, 9  # columns


class UsageChoice:
    """What the keys have chosen to see."""

    period = len(PERIODS) - 1
    plotted = 0
    grouping: By | None = None

    def report(self, frame: Frame) -> Report | None:
        return frame.page.usage[self.period] if frame.page.usage else None

    def by(self, report: Report) -> By:
        return self.grouping or report.usual_grouping

    def measure(self, report: Report) -> usage.UsageMeasure:
        measures = usage.plotted(report.total)
        return measures[self.plotted % len(measures)]


class Table(ScrollPane):
    """The pane of sums, a row for each person, agent, model or day."""

    def __init__(self, frame: Frame, choice: UsageChoice) -> None:
        super().__init__(frame, "first")
        self._choice = choice

    def caption(self) -> tuple[str, str]:
        return "Usage", self.position

    def lines(self, width: int, height: int) -> Sequence[Line]:
        self.position, choice = "", self._choice
        if (report := choice.report(self.frame)) is None:
            return [Content.styled("Reading…", MUTED)]
        by, periods = choice.by(report), list(PERIODS)
        chosen = spread(tabs(GROUPINGS, by), tabs(periods, periods[choice.period]), width)
        rows = report.rows[by][:: -1 if by == "day" else 1]
        if not rows:
            words = "No requests in this time. They show here once they end, unless history is off."
            return [chosen, "", Content.styled(words, MUTED)]
        named = [*((usage.name(by, each), each) for each in rows), ("total", report.total)]
        measures, layout = _layout(by, named, width)
        plotted = choice.measure(report)
        room = min(_LONGEST_BAR, spare(width, *(column.width for column in layout)))
        title = plotted.noun.upper() if len(plotted.noun) <= room else plotted.title
        layout.append(Column(title, room if room >= _LEAST_BAR else 0, "left"))
        scale = usage.top(plotted, rows)

        def line(name: str, sums: Sums) -> Content:
            bar = "" if sums is report.total else usage.bar(plotted, sums, scale, room)
            cells = (measure.cell(sums) for measure in measures)
            return row(layout, [name, *cells, Content.styled(bar, ACCENT)])

        shown = named[:-1][self.window(len(rows), max(1, height - 3))]
        total = [line(*named[-1]).stylize("bold")] * (len(rows) > 1)
        return [chosen, heading(layout), *(line(*each) for each in shown), *total]


def _layout(
    by: By, named: Sequence[tuple[str, Sums]], width: int
) -> tuple[list[usage.UsageMeasure], list[Column]]:
    """The columns that fit beside the names. The last of `named` is the total."""
    widths = {
        measure: max(len(measure.title), *(len(measure.cell(sums)) for _, sums in named))
        for measure in usage.columns(named[-1][1])
    }
    wanted = min(_LONGEST_NAME, max(len(by), *(Content(name).cell_length for name, _ in named)))
    for measure in (usage.LONGEST, usage.REFUSED, usage.FAILED, usage.REQUESTS):
        needed = wanted if measure is usage.LONGEST else min(wanted, _LEAST_NAME)
        if spare(width, *widths.values()) < needed:
            widths.pop(measure, None)
    name = Column(by.upper(), max(len(by), min(wanted, spare(width, *widths.values()))), "left")
    return list(widths), [name, *(Column(each.title, room) for each, room in widths.items())]


class Causes(Pane):
    """The pane that says where the time went, and why the cache missed."""

    def __init__(self, frame: Frame, choice: UsageChoice) -> None:
        super().__init__(frame)
        self._choice, self.styles.height = choice, 3

    def caption(self) -> tuple[str, str]:
        return "Why", ""

    def lines(self, width: int, height: int) -> Sequence[Line]:
        total = (self._choice.report(self.frame) or Report()).total
        parts = {"time": usage.time_split(total), "misses": usage.misses(total)}
        return [labelled(name, [Content(words or "-")], _LABEL)[0] for name, words in parts.items()]


class Days(Pane):
    """The pane with one figure of each day, as columns from zero."""

    def __init__(self, frame: Frame, choice: UsageChoice) -> None:
        super().__init__(frame, "last")
        self._choice, self.styles.height = choice, "35%"

    def caption(self) -> tuple[str, str]:
        report = self._choice.report(self.frame) or Report()
        noun = self._choice.measure(report).noun
        unmetered = report.total.requests and report.total.joules is None
        return f"{noun.capitalize()} by day", f"energy {text.MISSING}" if unmetered else ""

    def lines(self, width: int, height: int) -> Sequence[Line]:
        report = self._choice.report(self.frame) or Report()
        if not (days := usage.every_day(report.rows["day"], width - _AXIS)) or height < 2:
            return []
        measure = self._choice.measure(report)
        plot = usage.chart(measure, days, width - _AXIS, height - 1)
        scale = {height - 2: "0", 0: measure.spell(usage.top(measure, days))}
        lines = [
            Content.assemble((f"{scale.get(n, '')} ".rjust(_AXIS), MUTED), (line, ACCENT))
            for n, line in enumerate(plot)
        ]
        first, last = days[0].name[5:], days[-1].name[5:] * (len(days) > 1)
        dates = f"{first} {last.rjust(len(plot[0]) - len(first) - 2)}"
        return [*lines, Content.styled(" " * _AXIS + dates, MUTED)]


class UsageScreen(View):
    """The screen of history."""

    NAME, TOPIC = "usage", "usage"
    LEGEND = (
        ("IN  OUT", "Tokens of prompts, the cached ones included, and of replies"),
        ("WAIT", "The mean time in the queue, and for a model to load"),
        ("REFUSED", "Turned away, as for a wrong key or a full queue. Not among REQS"),
        ("ENERGY", "A share of the device's measured draw. It needs a power sensor"),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("b", "group", "by", tooltip="Sum by person, agent, model or day"),
        Binding("t", "period", "time", tooltip="Choose today, 7 days or 30 days"),
        Binding("p", "plot", "plot", tooltip="Plot another figure"),
    ]

    def panes(self) -> Iterable[Widget]:
        self._choice = choice = UsageChoice()
        self._table = Table(self.frame, choice)
        return self._table, Causes(self.frame, choice), Days(self.frame, choice)

    def actions(self) -> set[str]:
        return super().actions() | ({"group", "period", "plot"} if self.frame.page.usage else set())

    def action_group(self) -> None:
        now = self._choice.by(self._choice.report(self.frame) or Report())
        self._choice.grouping = GROUPINGS[(GROUPINGS.index(now) + 1) % len(GROUPINGS)]
        self._table.top = 0
        self.show(self.frame)

    def action_period(self) -> None:
        self._choice.period = (self._choice.period + 1) % len(PERIODS)
        self.show(self.frame)

    def action_plot(self) -> None:
        self._choice.plotted += 1
        self.show(self.frame)
