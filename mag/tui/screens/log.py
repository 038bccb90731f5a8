"""What the server has done lately."""

import time
from collections.abc import Iterable, Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widget import Widget

from mag.tui import text
from mag.tui.frame import LogEntry
from mag.tui.screens.dialogs import Field, Form
from mag.tui.screens.view import View
from mag.tui.widgets.pane import ERROR, MUTED, WARNING, Line, ScrollPane, labelled, wrap

_MARKS = {"info": ("", ""), "warning": ("▲ ", WARNING), "error": ("✗ ", ERROR)}
_TIME = 10  # columns


class Entries(ScrollPane):
    """The pane of log records."""

    filter = ""
    trouble_only = False
    last: LogEntry | None = None  # at the bottom; None follows the newest

    @property
    def entries(self) -> list[LogEntry]:
        return [
            entry
            for entry in self.frame.page.log or ()
            if self.filter.casefold() in entry.message.casefold()
            and not (self.trouble_only and entry.level == "info")
        ]

    def _end(self, entries: list[LogEntry]) -> int:
        return entries.index(self.last) + 1 if self.last in entries else len(entries)

    def move(self, lines: int) -> None:
        entries = self.entries
        end = max(1, self._end(entries) + lines) if self.top or lines > 0 else self._end(entries)
        self.last = entries[end - 1] if end < len(entries) else None

    def caption(self) -> tuple[str, str]:
        title = f"Log /{text.one_line(self.filter)}" if self.filter else "Log"
        only = "warnings and errors" if self.trouble_only else None
        return title, text.joined(only, self.position, None if self.last else "following")

    def lines(self, width: int, height: int) -> Sequence[Line]:
        entries, lines = self.entries, list[Content]()
        end = self.top = self._end(entries)
        while self.top and len(lines) < height:  # wrap only what shows
            self.top -= 1
            entry = entries[self.top]
            mark, style = _MARKS[entry.level]
            when = time.strftime("%H:%M:%S", time.localtime(entry.time))
            message = wrap(mark + text.one_line(entry.message), width - _TIME, style)
            lines[:0] = labelled(when, message, _TIME)
        hidden = self.top or end < len(entries)
        self.position = f"{self.top + 1}-{end} of {len(entries)}" if hidden else ""
        if not entries:
            narrowed = self.filter or self.trouble_only
            words = "Nothing matches." if narrowed else "Requests, loads and faults show here."
            return [Content.styled(words, MUTED)]
        return lines[-height:]


class LogScreen(View):
    """The screen of the server's log."""

    NAME, TOPIC = "log", "log"
    FOR_OWNER = True
    LEGEND = (("▲  ✗", "A warning, an error. These also go to mag.log, with tracebacks"),)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "filter", "filter", tooltip="Filter the log"),
        Binding("w", "trouble", "warnings", tooltip="Show only warnings and errors, or all"),
        Binding("escape", "back", "back", tooltip="Clear the filters and follow the end"),
    ]

    def panes(self) -> Iterable[Widget]:
        self._entries = Entries(self.frame, "first last")
        yield self._entries

    def actions(self) -> set[str]:
        entries = self._entries
        narrowed = entries.filter or entries.trouble_only or entries.last
        return super().actions() | {"filter", "trouble"} | ({"back"} if narrowed else set())

    def action_filter(self) -> None:
        def accept(values: dict[str, str]) -> None:
            self._entries.filter = values["words"]
            self.show(self.frame)

        field = Field("words", self._entries.filter, "Show the entries that contain this.")
        self.app.push_screen(Form("Filter", [field], "filters", accept))

    def action_trouble(self) -> None:
        self._entries.trouble_only = not self._entries.trouble_only
        self.show(self.frame)

    def action_back(self) -> None:
        self._entries.filter, self._entries.trouble_only, self._entries.last = "", False, None
        self.show(self.frame)
