"""The main screen: devices, sessions, memory, limits and the selected session's output."""

from collections.abc import Iterable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Container, Vertical
from textual.widget import Widget
from textual.widgets import Input

from mag.engine.commands import Cancel, Load, Pause, Resume
from mag.errors import MagError
from mag.tui import wording
from mag.tui.frame import Frame
from mag.tui.scopes import Scope
from mag.tui.screens.dialogs import Confirm, Field, Form
from mag.tui.screens.view import WIDE, Prompt, View
from mag.tui.widgets.device_table import DeviceTable
from mag.tui.widgets.devices import Devices
from mag.tui.widgets.history import LEAST_ROWS, History
from mag.tui.widgets.limits import Sliders
from mag.tui.widgets.memory import Memory
from mag.tui.widgets.output import Output
from mag.tui.widgets.sessions import SessionTable

_FEWEST_ROWS, _EMPTY_ROWS = 5, 11  # of the table with its title, and of what stands in for it
_MOST_HISTORY = 19  # rows
_OTHER_ROWS = 11  # banner, devices, memory, limits and footer
_LIMITS_ROWS, _SHORT = 3, 32  # of that pane, and of a terminal on which it may give way
_FEWEST_DEVICES = 3  # rows of their table that show even on a short terminal
_LEAP = 5  # stops of a slider


class SessionsScreen(View):
    """The main screen: devices, sessions, memory, limits and output."""

    NAME = "sessions"
    LEGEND = (
        ("CACHED", "The share of the prompt that was not computed again"),
        ("OWN, SHARED", "Device memory of this session alone, and with others"),
        ("TTFT", "Time from the request to its first token"),
        ("DRAFT", "Drafted tokens accepted, and the speed against none"),
        ("evictable", "Cached prefixes, given up when memory is wanted"),
    )
    OWNERS_ACTIONS = frozenset({"starter", "load", "slider", "slide", "lift"})
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "move(1)", show=False),  # the footer has no room for it
        Binding("d", "starter", "download", tooltip="Download and serve the starter model"),
        Binding("l", "load", "load", tooltip="Load the model"),
        Binding("enter", "zoom", "zoom", key_display="enter", tooltip="Zoom the output"),
        Binding("z", "list", "all", tooltip="Give the table the whole screen, or take it back"),
        Binding("v", "devices", show=False),  # the table of devices names these three
        Binding("right_square_bracket", "scope(1)", show=False),
        Binding("left_square_bracket", "scope(-1)", show=False),
        Binding("s", "sort", "sort", tooltip="Sort by the next column (or click a title)"),
        Binding("S", "reverse", show=False, tooltip="Turn the order round"),
        Binding("slash", "filter", show=False, tooltip="Filter by agent, person or model"),
        Binding("p", "pause", "pause", tooltip="Pause the selected request"),
        Binding("p", "resume", "resume", tooltip="Resume the selected request"),
        Binding("x", "cancel", "cancel", tooltip="Cancel the selected request"),
        Binding("t", "prompt", show=False, tooltip="Try a prompt"),
        Binding("tab", "slider(1)", "limits", tooltip="Choose a limit's slider"),
        Binding("shift+tab", "slider(-1)", show=False),
        Binding("left,h", "slide(-1)", "adjust", key_display="←→", tooltip="Lower it (→ raises)"),
        Binding("right,l", "slide(1)", show=False),
        Binding("shift+left", f"slide({-_LEAP})", show=False),
        Binding("shift+right", f"slide({_LEAP})", show=False),
        Binding("o", "lift", "off", tooltip="Turn that limit off"),
        Binding("c", "copy_url", "copy URL", show=False, tooltip="Copy the endpoint's URL"),
        Binding(
            "escape", "back", "back", tooltip="Leave the slider or the zoom, or clear the filter"
        ),
    ]

    def panes(self) -> Iterable[Widget]:
        self._table = SessionTable(self.frame)
        self._sliders = Sliders(self.frame)
        self._output = Output(self.frame, "last")
        self._filter = Input(placeholder="filter by agent, person or model", compact=True)
        self._history = History(self.frame, ("decode", "power", "temperature"))
        self._devices, self._memory = Devices(self.frame, "first"), Memory(self.frame)
        self._several = DeviceTable(self.frame, "first")
        panes: list[Widget] = [self._devices, self._several, self._table, self._history]
        panes += self._memory, self._sliders
        yield Container(Vertical(*panes, id="overview"), self._output, id="body")
        yield self._filter

    @property
    def scope(self) -> Scope:
        return self._several.scope

    def update(self, frame: Frame) -> None:
        several = wording.several(frame.snapshot)
        if not several:
            self.remove_class("devices")
        wide, count = self.app.size.width >= WIDE, len(frame.snapshot.sessions)
        height, zoomed, listing = self.app.size.height, *map(self.has_class, ("zoomed", "listing"))
        surveying = self.has_class("devices")
        stacked = bool(count) and not (wide or listing or surveying)
        self._several.frame, self._several.unfolded = frame, surveying
        rows = max(_FEWEST_DEVICES, (height - _OTHER_ROWS) // 4) * several
        rows = min(rows, len(self._several.listed(rows)))
        height -= rows  # with their titles, they are so many more than one line of sensors
        self._several.styles.height = "1fr" if surveying else rows + 2
        self._memory.scope = self.scope
        # Where they are stacked, the output gets the rows that the table can spare.
        most = (height - _OTHER_ROWS + 1) // 2
        self._sliders.take(frame, self.scope)
        crowded = stacked and count + 2 > most and height < _SHORT and not self._sliders.in_use
        crowded &= self.scope == Scope()
        most += _LIMITS_ROWS * crowded
        self._table.styles.height = min(max(count + 2, _FEWEST_ROWS), most) if stacked else "1fr"
        self._table.set_class(listing, "first", "last")
        self._table.select(frame)
        self._table.display, self._memory.display = not surveying, not listing
        self._devices.display = not (listing or several)
        self._several.display = several and not listing
        self._sliders.display = not (listing or crowded)
        self._sliders.set_class(not stacked, "last")
        self._output.display = wide or stacked or zoomed
        self._output.set_class(wide or zoomed, "first")
        self.set_class(surveying or not (count or wide), "empty")
        # Where they are not, the graphs do.
        spare = height - _OTHER_ROWS - 2 - max(count + 2, _EMPTY_ROWS)
        self._history.display = wide and not (listing or surveying) and spare >= LEAST_ROWS
        self._history.styles.height = max(0, min(spare, _MOST_HISTORY))
        self._output.session = self._table.selected
        super().update(frame)

    def actions(self) -> set[str]:
        if self.has_class("filtering"):
            return {"back"}
        several = wording.several(self.frame.snapshot)
        if self._sliders.chosen:
            return {"slider", "slide", "lift", "back", *["scope"] * several}
        if self.has_class("devices"):
            return {"move", "scope", "slider", "devices", "back"}
        snapshot, session = self.frame.snapshot, self._table.selected
        model, chat = wording.default_model(snapshot), wording.chat_model(snapshot)
        zoomed, state = self.has_class("zoomed"), session.state if session else "resting"
        listening, listing = bool(self.frame.endpoint), self.has_class("listing")
        offers = {
            "starter": listening and model is None,
            "prompt": listening and chat is not None and chat.state != "downloading",
            "slider": not (zoomed or listing),
            "devices": several and not (zoomed or listing),
            "scope": several and not (zoomed or listing),
            "list": not zoomed and (listing or bool(self._table.position)),
            "sort": len(self._table.sessions) > 1 and not zoomed,
            "reverse": len(self._table.sessions) > 1 and not zoomed,
            "load": listening and model is not None and model.state in ("unloaded", "failed"),
            "move": len(self._table.sessions) > 1,
            "zoom": session is not None and not zoomed,
            "filter": bool(snapshot.sessions) and not zoomed,
            "pause": state not in ("paused", "resting"),
            "resume": state == "paused" and session is not None and not session.paused_for_memory,
            "cancel": state != "resting",
            "copy_url": True,
            "back": zoomed or listing or bool(self._table.filter),
        }
        return {action for action, offered in offers.items() if offered}

    def action_starter(self) -> None:
        from mag.library import STARTER

        self.send(Load(STARTER))

    def action_prompt(self) -> None:
        from mag.tui.client import PROMPT_AGENT

        def accept(values: dict[str, str]) -> None:
            if not values["prompt"]:
                raise MagError("type something, or press esc")
            self._filter.value, self._table.filter, self._table.awaited = "", "", PROMPT_AGENT
            self.post_message(Prompt(values["prompt"]))

        field = Field("prompt", "", "It goes to the default model, as an agent's request would.")
        self.app.push_screen(Form("Try a prompt", [field], "sends", accept))

    def action_move(self, lines: int) -> None:
        (self._several if self.has_class("devices") else self._table).move(lines)
        self.show(self.frame)

    def action_scope(self, by: int) -> None:
        self._several.move(by)
        self.show(self.frame)

    def action_devices(self) -> None:
        self.toggle_class("devices")
        self.show(self.frame)

    def action_slider(self, by: int) -> None:
        self._sliders.choose(by)
        self.show(self.frame)

    def action_slide(self, by: int) -> None:
        if name := self._sliders.chosen:
            self._limit(name, self._sliders.moved(name, by))

    def action_lift(self) -> None:
        if name := self._sliders.chosen:
            self._limit(name, None)

    def _limit(self, name: str, value: float | None) -> None:
        """The knob moves at once, and goes back if the engine refuses."""
        pending, key = self._sliders.pending, (self.scope, name)

        def settled() -> None:
            if pending.get(key, 0) == value:
                del pending[key]
                self._sliders.redraw()

        pending[key] = value
        self._sliders.redraw()
        self.send(self.scope.limit({name: value}), settled)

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

    def action_list(self) -> None:
        self.toggle_class("listing")
        self.show(self.frame)

    def action_sort(self) -> None:
        self._table.sort_by_next()
        self.show(self.frame)

    def action_reverse(self) -> None:
        self._table.sort_by(self._table.order.title)
        self.show(self.frame)

    def on_session_table_clicked(self) -> None:
        self.show(self.frame)

    def action_filter(self) -> None:
        self.add_class("filtering")
        self.set_focus(self._filter)
        self.show(self.frame)

    def action_back(self) -> None:
        if self._sliders.chosen:
            self._sliders.chosen = None
        elif self.has_class("zoomed"):
            self.remove_class("zoomed")
        elif self.has_class("listing") or self.has_class("devices"):
            self.remove_class("listing", "devices")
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
