"""The workbench: it polls a source, hands frames to the screen on top, and forwards commands."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.filter import LineFilter
from textual.screen import Screen

from mag.errors import MagError
from mag.tui import text, wording
from mag.tui.looks import THEME, AsciiFilter
from mag.tui.screens.dialogs import Confirm, Help
from mag.tui.screens.hardware import HardwareScreen
from mag.tui.screens.sessions import SessionsScreen
from mag.tui.screens.tuning import TuningScreen
from mag.tui.screens.view import Send, View
from mag.tui.source import Source

VIEWS: tuple[type[View], ...] = (SessionsScreen, HardwareScreen, TuningScreen)

_FRAME_SECONDS = 0.5  # each frame takes the GIL from the engine's thread


class Workbench(App[bool]):
    """Ends with `True` if the user asked to quit."""

    TITLE = "mag"
    CSS_PATH = "workbench.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(str(n), f"view('{view.NAME}')", show=False, tooltip=f"Show {view.NAME}")
            for n, view in enumerate(VIEWS, 1)
        ),
        Binding("escape", f"view('{VIEWS[0].NAME}')", show=False),
        Binding("ctrl+p", "command_palette", "commands"),
        Binding("question_mark", "help", "help", tooltip="Explain this screen"),
        Binding("q", "quit", "quit", tooltip="Quit"),
        Binding("ctrl+c,ctrl+q", "quit", show=False, priority=True),
    ]

    def __init__(
        self, source: Source, *, ascii_only: bool = False, shown: Callable[[], None] | None = None
    ) -> None:
        """`shown` is called once the first frame is on the screen."""
        self._glyph_filters = [AsciiFilter()] if ascii_only else []
        super().__init__()
        self.source, self.frame, self._shown = source, source.read(), shown
        self.animation_level = "none"
        self.register_theme(THEME)
        self.theme = THEME.name

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._glyph_filters]

    async def on_mount(self) -> None:
        for view in VIEWS:
            self.add_mode(view.NAME, partial(self._make_view, view))
        await self.switch_mode(VIEWS[0].NAME)
        self.run_worker(self._poll())
        if self._shown:
            self.call_after_refresh(self._shown)

    def _make_view(self, view: type[View]) -> View:
        return view(self.frame, [each.NAME for each in VIEWS])

    @property
    def view(self) -> View:
        """The numbered screen, whatever dialog covers it."""
        return next(screen for screen in self.screen_stack if isinstance(screen, View))

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_FRAME_SECONDS)
            await self.poll_once()

    async def poll_once(self) -> None:
        known = wording.faults(self.frame.snapshot)
        try:
            self.frame = await asyncio.to_thread(self.source.read)
        except MagError as error:
            self.frame = replace(self.frame, problem=str(error))
        for fault in sorted(wording.faults(self.frame.snapshot) - known):
            self._complain(fault)
        if self.is_running and self.screen_stack:
            self.view.show(self.frame)

    def on_send(self, message: Send) -> None:
        async def send() -> None:
            try:
                await asyncio.to_thread(self.source.send, message.command)
            except MagError as error:
                self._complain(str(error))

        self.run_worker(send(), group="send")

    def _complain(self, message: str) -> None:
        self.notify(text.one_line(message), severity="error", timeout=10, markup=False)

    async def action_view(self, name: str) -> None:
        await self.switch_mode(name)
        self.view.show(self.frame)

    def action_help(self) -> None:
        own = [b for b in type(self.view).BINDINGS if isinstance(b, Binding) and b.tooltip]
        leaving = (
            "Quit and stop the server" if self.source.owns_server else "Quit; the server stays"
        )
        keys = [
            (f"1-{len(VIEWS)}", ", ".join(view.NAME.title() for view in VIEWS)),
            ("↑↓ j k", "Move"),
            *((self.get_key_display(binding), binding.tooltip) for binding in own),
            ("^p", "Find an action by name"),
            ("q", leaving),
        ]
        self.push_screen(Help(keys, self.view.LEGEND))

    async def action_quit(self) -> None:
        count = len(wording.running(self.source.read().snapshot)) if self.source.owns_server else 0
        if not count:
            self.exit(True)
        elif not isinstance(self.screen, Confirm):
            consequence = f"That cuts off {text.counted(count, 'running request')}."
            self.push_screen(
                Confirm("Quit and stop the server?", consequence, "quit"),
                lambda agreed: self.exit(True) if agreed else None,
            )

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        """The palette offers what the keys can do now."""
        for node, binding, _, tooltip in screen.active_bindings.values():
            if tooltip:
                run = partial(self.run_action, binding.action, node)
                yield SystemCommand(tooltip, f"key: {self.get_key_display(binding)}", run)
