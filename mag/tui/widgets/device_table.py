"""A row for each box and device, in the place of the sensors where a server has several."""

from collections.abc import Sequence

from textual.content import Content

from mag.engine.status.snapshot import Snapshot
from mag.tui import text, wording
from mag.tui.frame import Frame
from mag.tui.scopes import Scope, scopes_of
from mag.tui.widgets import banner
from mag.tui.widgets.pane import (
    ACCENT,
    SELECTED,
    WARNING,
    Column,
    Line,
    ScrollPane,
    bar,
    heading,
    row,
    spare,
)

_LEAST_BAR, _MOST_BAR = 8, 40
_HINT = "[ ] choose · v lists"


class DeviceTable(ScrollPane):
    """The table of boxes and devices. Its cursor is the scope of the memory bar and the sliders."""

    def __init__(self, frame: Frame, classes: str = "") -> None:
        super().__init__(frame, classes)
        self.unfolded = False  # every box, even where the rows do not fit
        self._chosen = Scope()

    @property
    def scope(self) -> Scope:
        """All, until a row is chosen and after that row has gone."""
        snapshot = self.frame.snapshot
        there = wording.several(snapshot) and self._chosen in scopes_of(snapshot)
        return self._chosen if there else Scope()

    def move(self, lines: int) -> None:
        """Above the first row, it is on all."""
        scopes = [Scope(), *scopes_of(self.frame.snapshot)]
        self._chosen = scopes[max(0, min(scopes.index(self.scope) + lines, len(scopes) - 1))]

    def listed(self, rows: int) -> list[Scope]:
        """Where so many rows are too few, only the chosen box shows its devices."""
        scopes, chosen = scopes_of(self.frame.snapshot), self.scope
        if len(scopes) <= rows or self.unfolded:
            return scopes
        return [scope for scope in scopes if not scope.device or scope.box == chosen.box]

    def caption(self) -> tuple[str, str]:
        snapshot, cramped = self.frame.snapshot, self.app.size.width - 2 < banner.ROOMY
        title, hint = wording.device_counts(snapshot), "" if self.unfolded else _HINT
        activity = wording.activity(snapshot) if cramped else ""
        for parts in ((activity, hint), (activity,) if wording.busy_model(snapshot) else (hint,)):
            if len(title + (totals := text.joined(*parts, self.position))) + 8 <= self.size.width:
                return title, totals
        return title, self.position

    def lines(self, width: int, height: int) -> Sequence[Line]:
        snapshot, chosen, rows = self.frame.snapshot, self.scope, max(1, height - 1)
        scopes = self.listed(rows)
        index = scopes.index(chosen) if chosen in scopes else 0
        self.top = min(max(self.top, index - rows + 1), index)
        parts = {scope: scope.of(snapshot) for scope in scopes[self.window(len(scopes), rows)]}
        names = {scope: _name(scope, part) for scope, part in parts.items()}
        name = min(24, 2 + max([8, *map(len, names.values())]))
        power = Column("POWER", 7 * (width >= 72))
        figures = [Column("HOLDS", 11), Column("TEMP", 5), power, Column("RUN", 3)]
        room = spare(width, name, *(column.width for column in figures))
        limits = min(27, room - _LEAST_BAR - 2) * (room >= 2 * _LEAST_BAR)
        gauge = min(_MOST_BAR, room - limits - 2 * bool(limits))
        columns = [
            Column("  DEVICE", name, "left"),
            Column("MEMORY", gauge, "left"),
            *figures,
            Column("LIMITS", limits, "left"),
        ]
        lines = [heading(columns)]
        for scope, part in parts.items():
            cursor = "\u203a " if scope == chosen else "  "
            line = row(
                columns,
                [
                    Content.assemble(
                        (cursor, ACCENT), (names[scope], "" if scope.device else "bold")
                    ),
                    bar(part.memory.held / max(1, part.memory.limit), gauge),
                    *wording.device_cells(part),
                    _limits(part),
                ],
            )
            lines.append(line.stylize(SELECTED) if scope == chosen else line)
        return lines


def _name(scope: Scope, part: Snapshot) -> str:
    if scope.device:
        return " " * bool(scope.box) + text.one_line(scope.device)
    return wording.place(scope.box, part.device if len(part.devices) == 1 else "")


def _limits(part: Snapshot) -> Content:
    """The one that holds the engine back comes first, and is marked."""
    limits = part.devices[0].limits if len(part.devices) == 1 else part.limits
    values = wording.limits_set(limits)
    if not (name := part.governor.holding):
        return Content(" ".join(values.values()) or "-")
    return Content.assemble((f"▲ {values.pop(name, name)} ", WARNING), " ".join(values.values()))
