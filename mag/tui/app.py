"""The workbench: it polls a source, hands frames to the screen on top, and forwards actions."""

import asyncio
import contextlib
import importlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.filter import LineFilter
from textual.screen import Screen

from mag.engine.governor.limits import RANGES
from mag.errors import MagError, cause_of
from mag.tui import text, wording
from mag.tui.looks import THEME, AsciiFilter
from mag.tui.scopes import Scope
from mag.tui.screens.dialogs import Field, Form, Help, Leave
from mag.tui.screens.view import TABS, Prompt, Send, View
from mag.tui.source import HttpSource

Outcome = Literal["leave", "stop"]  # what is to become of the server

_FRAME_SECONDS, _STARTING_SECONDS = 0.5, 0.1
_ECHO_SECONDS = 0.05  # for the engine to act on a command, before the frame that shows it


class Workbench(App[Outcome]):
    """The terminal app."""

    TITLE = "mag"
    CSS_PATH = "workbench.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(str(n), f"view('{name}')", show=False, tooltip=f"Show {name}")
            for n, name in enumerate(TABS, 1)
        ),
        Binding("escape", f"view('{TABS[0]}')", show=False),
        Binding("L", "limits", show=False, tooltip="Set limits: compute, heat, power, memory"),
        Binding("ctrl+p", "command_palette", "commands", show=False),
        Binding("question_mark", "help", "help", tooltip="Explain this screen"),
        Binding("q", "quit", "quit", tooltip="Quit"),
        Binding("ctrl+q", "quit", show=False, priority=True),
        Binding("ctrl+c", "interrupt", show=False, priority=True),
    ]

    def __init__(
        self,
        source: HttpSource,
        *,
        ascii_only: bool = False,
        shown: Callable[[], None] | None = None,
    ) -> None:
        """`shown` is called once the first frame is on the screen."""
        self._glyph_filters = [AsciiFilter()] if ascii_only else []
        super().__init__()
        self.source, self.frame, self._shown = source, source.read(), shown
        self._sending, self._reading = asyncio.Lock(), asyncio.Lock()  # both keep their order
        self.animation_level = "none"
        self.register_theme(THEME)
        self.theme = THEME.name

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._glyph_filters]

    async def on_mount(self) -> None:
        for name in TABS:
            self.add_mode(name, partial(self._make_view, name))
        await self.switch_mode(TABS[0])
        self.run_worker(self._poll())
        if self._shown:
            self.call_after_refresh(self._shown)

    def _make_view(self, name: str) -> View:
        """A screen's module is imported when it is first shown."""
        module = importlib.import_module(f"mag.tui.screens.{name}")
        view: View = getattr(module, f"{name.title()}Screen")(self.frame)
        return view

    @property
    def view(self) -> View:
        """The numbered screen, whatever dialog covers it."""
        return next(screen for screen in self.screen_stack if isinstance(screen, View))

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_FRAME_SECONDS if self.frame.endpoint else _STARTING_SECONDS)
            await self.poll_once()

    async def poll_once(self) -> None:
        async with self._reading:
            if not (self.is_running and self.screen_stack):
                return
            known, view = wording.faults(self.frame.snapshot), self.view
            try:
                self.frame = await asyncio.to_thread(self.source.read, view.TOPIC)
            except (MagError, OSError) as error:
                self.frame = replace(self.frame, problem=cause_of(error))
            for fault in sorted(wording.faults(self.frame.snapshot) - known):
                self._complain(fault)
            if self.is_running and self.screen_stack and view is self.view:
                view.show(self.frame)

    def on_send(self, message: Send) -> None:
        async def send() -> None:
            async with self._sending:
                await self._attempt(asyncio.to_thread(self.source.send, message.action))
            await asyncio.sleep(_ECHO_SECONDS)
            await self.poll_once()
            if message.then:
                message.then()

        self.run_worker(send(), group="send")

    def on_prompt(self, message: Prompt) -> None:
        self.run_worker(self._attempt(self.source.prompt(message.text)), group="prompt")

    async def _attempt(self, work: Awaitable[None]) -> None:
        try:
            await work
        except (MagError, OSError) as error:
            self._complain(cause_of(error))

    def _complain(self, message: str) -> None:
        self.notify(text.one_line(message), severity="error", timeout=10, markup=False)

    async def action_view(self, name: str) -> None:
        await self.switch_mode(name)
        view = self.view
        view.show(replace(self.frame, page=view.frame.page))
        self.run_worker(self.poll_once(), group="send")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not (action == "limits" and self.frame.person)

    def action_limits(self) -> None:
        scope = self.view.scope
        limits = scope.of(self.frame.snapshot).limits
        shown = {name: wording.limit(name, getattr(limits, name)) for name in RANGES}

        def accept(typed: dict[str, str]) -> None:
            changes = {name: value or None for name, value in typed.items() if value != shown[name]}
            if changes:
                self.post_message(Send(scope.limit(changes)))

        fields = [Field(name, shown[name], f"{RANGES[name][2]}, or off") for name in RANGES]
        title = "Limits" if scope == Scope() else f"Limits of {scope.name}"
        self.push_screen(Form(title, fields, "sets", accept))

    def action_help(self) -> None:
        own = [b for b in type(self.view).BINDINGS if isinstance(b, Binding) and b.tooltip]
        if self.frame.person:
            own = [b for b in own if b.action.partition("(")[0] not in self.view.OWNERS_ACTIONS]
        leaving = (
            "you choose if the server stays" if self.source.owns_server else "the server stays"
        )
        keys = [
            (f"1-{len(TABS)}  ↑↓ j k", "Choose a screen; move"),
            *((self.get_key_display(binding), binding.tooltip) for binding in own),
            ("^p", "Find any action by name")
            if self.frame.person
            else ("L  ^p", "Type exact limits; find any action by name"),
            ("q", f"Quit; {leaving}"),
        ]
        self.push_screen(Help(keys, self.view.LEGEND))

    async def action_interrupt(self) -> None:
        if not (isinstance(self.screen, View) and self.screen.interrupt()):
            await self.action_quit()

    async def action_quit(self) -> None:
        if not self.source.owns_server or isinstance(self.screen, Leave):
            self.exit("leave")
            return

        def answered(stop: bool | None) -> None:
            if stop is not None:
                self.exit("stop" if stop else "leave")

        self.push_screen(Leave(await self._work_in_progress()), answered)

    async def _work_in_progress(self) -> str:
        """What a stop would cut off."""
        frame = self.frame
        with contextlib.suppress(MagError, OSError):
            frame = await asyncio.to_thread(self.source.read, "bench")
        if frame.page.bench and frame.page.bench.running:
            return "a benchmark"
        count = len(wording.running(frame.snapshot))
        return text.counted(count, "running request") if count else ""

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        """The palette offers what the keys can do now."""
        for node, binding, _, tooltip in screen.active_bindings.values():
            if tooltip:
                run = partial(self.run_action, binding.action, node)
                yield SystemCommand(f"{tooltip}  ({self.get_key_display(binding)})", "", run)
