"""The main screen: devices, sessions, memory and the selected session's output."""

from collections.abc import Iterable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Container, Vertical
from textual.widget import Widget
from textual.widgets import Input

from mag.engine.commands import Cancel, Load, Pause, Resume
from mag.library import STARTER
from mag.tui import wording
from mag.tui.screens.dialogs import Confirm
from mag.tui.screens.view import View
from mag.tui.source import Frame
from mag.tui.widgets.devices import Devices
from mag.tui.widgets.memory import Memory
from mag.tui.widgets.output import Output
from mag.tui.widgets.sessions import SessionTable

_WIDE = 140  # columns from which the output sits beside the table
_FEWEST_ROWS, _EMPTY_ROWS = 7, 9  # of the table with its title, and of what stands in for it


class SessionsScreen(View):
    NAME = "sessions"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (_WIDE, "wide")]  # noqa: RUF012
    LEGEND = (
        ("CACHED", "The share of the prompt that was not computed again"),
        ("OWN, SHARED", "Device memory of this session alone, and with others"),
        ("TTFT", "Time from the request to its first token"),
        ("evictable", "Cached prefixes, given up when memory is wanted"),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("d", "starter", "download", tooltip="Download and serve the starter model"),
        Binding("l", "load", "load", tooltip="Load the model"),
        Binding("enter", "zoom", "zoom", key_display="enter", tooltip="Zoom the output"),
        Binding("slash", "filter", "filter", tooltip="Filter by agent or model"),
        Binding("p", "pause", "pause", tooltip="Pause the selected request"),
        Binding("p", "resume", "resume", tooltip="Resume the selected request"),
        Binding("x", "cancel", "cancel", tooltip="Cancel the selected request"),
        Binding("c", "copy_url", "copy URL", show=False, tooltip="Copy the endpoint's URL"),
        Binding("escape", "back", "back", tooltip="Leave the zoom or clear the filter"),
    ]

    def panes(self) -> Iterable[Widget]:
        self._table = SessionTable(self.frame, STARTER)
        self._memory = Memory(self.frame)
        self._output = Output(self.frame, "last")
        self._filter = Input(placeholder="filter by agent or model", compact=True)
        overview = Vertical(Devices(self.frame, "first"), self._table, self._memory, id="overview")
        yield Container(overview, self._output, id="body")
        yield self._filter

    def update(self, frame: Frame) -> None:
        wide, height = self.app.size.width >= _WIDE, self.app.size.height
        self._memory.set_class(wide, "last")
        self._output.set_class(wide or self.has_class("zoomed"), "first")
        self._table.select(frame)
        if wide:
            self._table.styles.height = "1fr"
        else:  # the output gets the rows that the table can spare
            needed = len(frame.snapshot.sessions) + 2 if frame.snapshot.sessions else _EMPTY_ROWS
            self._table.styles.height = min(max(needed, _FEWEST_ROWS), (height - 6) // 2)
        self._output.session = self._table.selected
        super().update(frame)

    def actions(self) -> set[str]:
        if self.has_class("filtering"):
            return {"back"}
        snapshot, session = self.frame.snapshot, self._table.selected
        model = wording.default_model(snapshot)
        zoomed, state = self.has_class("zoomed"), session.state if session else "resting"
        offers = {
            "starter": model is None,
            "load": model is not None and model.state in ("unloaded", "failed"),
            "move": len(self._table.sessions) > 1,
            "zoom": session is not None and not zoomed,
            "filter": bool(snapshot.sessions) and not zoomed,
            "pause": state not in ("paused", "resting"),
            "resume": state == "paused" and session is not None and not session.paused_for_memory,
            "cancel": state != "resting",
            "copy_url": True,
            "back": zoomed or bool(self._table.filter),
        }
        return {action for action, offered in offers.items() if offered}

    def action_starter(self) -> None:
        self.send(Load(STARTER))

    def action_load(self) -> None:
        if model := wording.default_model(self.frame.snapshot):
            self.send(Load(model.id))

    def action_pause(self) -> None:
        if session := self._table.selected:
            self.send(Pause(session.id))

    def action_resume(self) -> None:
        if session := self._table.selected:
            self.send(Resume(session.id))

    def action_cancel(self) -> None:
        if session := self._table.selected:
            question = f"Cancel the request of {wording.session_name(session)[:40]}?"
            self.app.push_screen(
                Confirm(question, "Its reply ends where it is.", "cancel it"),
                lambda agreed: self.send(Cancel(session.id)) if agreed else None,
            )

    def action_copy_url(self) -> None:
        self.app.copy_to_clipboard(self.frame.endpoint)
        self.notify(f"Copied {self.frame.endpoint}", markup=False)

    def action_zoom(self) -> None:
        self.add_class("zoomed")
        self.show(self.frame)

    def action_filter(self) -> None:
        self.add_class("filtering")
        self.set_focus(self._filter)
        self.show(self.frame)

    def action_back(self) -> None:
        if self.has_class("zoomed"):
            self.remove_class("zoomed")
        else:
            self._filter.value = self._table.filter = ""
        self.on_input_submitted()

    def on_input_changed(self, event: Input.Changed) -> None:
        self._table.filter = event.value
        self.show(self.frame)

    def on_input_submitted(self) -> None:
        self.remove_class("filtering")
        self.set_focus(None)
        self.show(self.frame)
