"""A yes-or-no question, and the help."""

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from mag.tui.widgets.pane import ACCENT, MUTED

_KEY = f"bold {ACCENT}"


class Confirm(ModalScreen[bool]):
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


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss", "close")]

    def __init__(self, keys: Sequence[tuple[str, str]], legend: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self._lines = [
            *(Content.assemble((f"{key:<13}", _KEY), meaning) for key, meaning in keys),
            Content(),
            *(Content.assemble((f"{term:<13}", MUTED), meaning) for term, meaning in legend),
        ]

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog") as box:
            box.border_title, box.border_subtitle = "Help", "esc closes"
            yield Static(Content("\n").join(self._lines))
