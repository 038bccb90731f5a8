"""What the numbered screens share: the banner, the footer, and the flow of frames."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Footer, Static

from mag.tui.frame import Action, Frame, Topic
from mag.tui.scopes import Scope
from mag.tui.widgets.banner import Banner
from mag.tui.widgets.empty import Closed
from mag.tui.widgets.pane import Drawing, ScrollPane

TABS = ("sessions", "hardware", "tuning", "bench", "models", "agents", "log", "usage", "chat")
WIDE = 140  # columns from which panes sit side by side

_SMALLEST = (60, 20)  # columns and rows
_PAGE, _ALL = 10, 1 << 20  # lines


@dataclass
class Send(Message):
    """A screen's request that the app carry out an action."""

    action: Action
    then: Callable[[], None] | None = None  # once a frame shows the outcome


@dataclass
class Prompt(Message):
    """A screen's request that the app send a prompt to the model."""

    text: str


class View(Screen[None]):
    """The base of the numbered screens."""

    NAME: ClassVar[str]
    TOPIC: ClassVar[Topic | None] = None
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (WIDE, "wide")]  # noqa: RUF012
    LEGEND: ClassVar[Sequence[tuple[str, str]]] = ()  # terms that the help explains
    FOR_OWNER: ClassVar[bool] = False  # one who holds a person's key sees nothing of it
    OWNERS_ACTIONS: ClassVar[frozenset[str]] = frozenset()  # which are not offered to them
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "move(1)", "move", key_display="↑↓"),
        Binding("up,k", "move(-1)", "up", show=False),
        Binding("pagedown", f"move({_PAGE})", "page down", show=False),
        Binding("pageup", f"move({-_PAGE})", "page up", show=False),
        Binding("end", f"move({_ALL})", "to the end", show=False),
        Binding("home", f"move({-_ALL})", "to the start", show=False),
    ]

    def __init__(self, frame: Frame) -> None:
        super().__init__()
        self.frame = frame
        self._offered: frozenset[str] = frozenset()

    @property
    def scope(self) -> Scope:
        """The box or device whose limits it shows."""
        return Scope()

    def panes(self) -> Iterable[Widget]:
        raise NotImplementedError

    def actions(self) -> set[str]:
        """Which of this screen's actions would do something now."""
        return {"move"} if self.query_one(ScrollPane).position else set()

    def compose(self) -> ComposeResult:
        yield Banner(self.frame, TABS, self.NAME)
        yield from self.panes()
        if self.FOR_OWNER:
            yield Closed(self.frame, self.NAME)
        message = "This terminal is too small.\nmag needs {} x {}.".format(*_SMALLEST)
        yield Static(message, id="too-small")
        yield Footer(compact=True, show_command_palette=False)

    def on_resize(self) -> None:
        width, height = self.app.size
        self.set_class(width < _SMALLEST[0] or height < _SMALLEST[1], "too-small")
        self.show(self.frame)

    def interrupt(self) -> bool:
        """Act on ^C, if this screen has something to break off. Otherwise it quits."""
        return False

    def show(self, frame: Frame) -> None:
        self.frame = frame
        if not self.is_mounted:
            return
        self.set_class(closed := self.FOR_OWNER and bool(frame.person), "closed")
        self.update(frame)
        withheld = self.OWNERS_ACTIONS if frame.person else frozenset()
        if (offered := frozenset(() if closed else self.actions()) - withheld) != self._offered:
            self._offered = offered
            self.refresh_bindings()  # rebuilds the footer, so not on every frame

    def update(self, frame: Frame) -> None:
        for drawing in self.query(Drawing):
            drawing.show(frame)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action in self._offered

    def action_move(self, lines: int) -> None:
        self.query_one(ScrollPane).move(lines)
        self.show(self.frame)

    def on_mouse_scroll_down(self) -> None:
        self._roll(1)

    def on_mouse_scroll_up(self) -> None:
        self._roll(-1)

    def _roll(self, lines: int) -> None:
        if "move" in self._offered:
            self.action_move(lines)

    def send(self, action: Action, then: Callable[[], None] | None = None) -> None:
        self.post_message(Send(action, then))
