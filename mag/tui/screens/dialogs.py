"""A yes-or-no question, the choice at quitting, the help, and a form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.events import DescendantFocus
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from mag.errors import MagError, cause_of
from mag.tui import text
from mag.tui.widgets.pane import ACCENT, ERROR, MUTED

_KEY = f"bold {ACCENT}"


class Confirm(ModalScreen[bool]):
    """A dialog that asks a yes-or-no question."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)", "yes"),
        Binding("n,escape", "dismiss(False)", "no"),
    ]

    def __init__(self, question: str, consequence: str, verb: str) -> None:
        super().__init__()
        self._content = Content.assemble(
            (question, "bold"),
            f"\n{consequence}\n\n",
            ("y", _KEY),
            f" {verb}    ",
            ("n", _KEY),
            " go back",
        )

    def compose(self) -> ComposeResult:
        yield Static(self._content, classes="dialog")


class Leave(ModalScreen[bool]):
    """The dialog at quitting. It answers whether to stop the server too, or `None` to go back."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,q,y", "dismiss(False)", "leave it running"),
        Binding("s", "dismiss(True)", "stop it"),
        Binding("escape", "dismiss", "go back"),
    ]

    def __init__(self, running: str) -> None:
        """`running` is what a stop would cut off, if anything."""
        super().__init__()
        self._content = Content.assemble(
            ("Quit, and leave the server running?\n", "bold"),
            ("`mag` shows it again, and `mag stop` ends it.\n\n", MUTED),
            ("enter  ", _KEY),
            "Leave it running\n",
            ("s      ", _KEY),
            f"Stop it{running and f', which cuts off {running}'}\n",
            ("esc    ", _KEY),
            "Go back",
        )

    def compose(self) -> ComposeResult:
        yield Static(self._content, classes="dialog")


class Help(ModalScreen[None]):
    """A dialog that lists a screen's keys and explains its words."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss", "close")]

    def __init__(self, keys: Sequence[tuple[str, str]], legend: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self._rows = [
            *((Content.styled(key, _KEY), meaning) for key, meaning in keys),
            (Content(" "), ""),
            *((Content.styled(term, MUTED), meaning) for term, meaning in legend),
        ]

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog") as box:
            box.border_title, box.border_subtitle = "Help", "↑↓ scroll · esc closes"
            for term, meaning in self._rows:
                yield Horizontal(Static(term, classes="term"), Static(Content(meaning)))


@dataclass(frozen=True)
class Field:
    """One input of a form."""

    name: str
    value: str
    hint: str


class Form(ModalScreen[None]):
    """A dialog of text inputs."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "close"),
        Binding("down", "app.focus_next"),
        Binding("up", "app.focus_previous"),
    ]

    def __init__(
        self,
        title: str,
        fields: Sequence[Field],
        verb: str,
        accept: Callable[[dict[str, str]], None],
    ) -> None:
        """`accept` gets the values by name. If it raises a `MagError`, the form stays open."""
        super().__init__()
        self._title, self._fields, self._verb, self._accept = title, fields, verb, accept
        self._hint = Static(classes="hint")

    def compose(self) -> ComposeResult:
        width = max(len(field.name) for field in self._fields) + 2
        moving = "tab moves" if len(self._fields) > 1 else None
        with Vertical(classes="dialog") as box:
            box.border_title = Content(self._title)
            box.border_subtitle = text.joined(f"enter {self._verb}", moving, "esc closes")
            for field in self._fields:
                label = Static(Content.styled(field.name.ljust(width), MUTED))
                yield Horizontal(label, Input(field.value, name=field.name, compact=True))
            yield self._hint

    def on_descendant_focus(self, event: DescendantFocus) -> None:
        hints = {field.name: field.hint for field in self._fields}
        self._hint.update(Content.styled(hints.get(event.widget.name or "", ""), MUTED))

    def on_input_submitted(self) -> None:
        try:
            self._accept({box.name or "": box.value.strip() for box in self.query(Input)})
        except (MagError, OSError, RuntimeError, ValueError) as error:  # a path raises any of them
            self._hint.update(Content.styled(f"✗ {text.one_line(cause_of(error))}", ERROR))
        else:
            self.dismiss()
