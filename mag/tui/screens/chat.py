"""A conversation with one of the server's models."""

import asyncio
from collections.abc import Callable, Iterable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widget import Widget
from textual.worker import Worker

from mag.errors import MagError
from mag.tui import wording
from mag.tui.chat.conversation import COMMANDS, Chat, ChatTurn, command_in, unknown_command
from mag.tui.chat.remote import RemoteModel
from mag.tui.frame import Frame
from mag.tui.screens.view import View
from mag.tui.widgets.chat import NEW_LINE, Composer, Transcript

_FRAME_SECONDS = 0.1


class ChatScreen(View):
    """The screen on which to chat. The conversation lasts until the workbench ends."""

    NAME = "chat"
    LEGEND = tuple(COMMANDS.items())
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "send", "send", key_display="enter", tooltip="Send it"),
        Binding(
            ",".join(NEW_LINE), "newline", "new line", key_display="^j", tooltip="Break the line"
        ),
        Binding("enter,i", "write", "write", key_display="enter", tooltip="Write a message"),
        Binding("ctrl+c", "stop", show=False, tooltip="Stop the reply, or drop what is typed"),
        Binding("ctrl+t", "unfold", "reasoning", tooltip="Unfold reasoning, or fold it"),
        Binding("ctrl+o", "model", "model", tooltip="Go on with the next model"),
        Binding("ctrl+n", "clear", "new", tooltip="Start a new conversation"),
        Binding("escape", "leave", "other keys", tooltip="Stop writing, so that digits work"),
        Binding("pageup", "page(-1)", show=False, priority=True, tooltip="Scroll back"),
        Binding("pagedown", "page(1)", show=False, priority=True),
    ]

    def panes(self) -> Iterable[Widget]:
        self._chat, self._named = Chat(), ""  # the model that the user chose, if any
        self._transcript = Transcript(self.frame, self._chat)
        self._composer = Composer()
        self._remote: RemoteModel | None = None
        self._replying: Worker[None] | None = None
        self._covered = False
        yield from (self._transcript, self._composer)

    def on_mount(self) -> None:
        self._redraws = self.set_interval(_FRAME_SECONDS, self._transcript.redraw, pause=True)

    def on_screen_suspend(self) -> None:
        """Under a dialog it stays on the stack, but not when another screen is chosen."""
        self._covered = self in self.app.screen_stack

    def on_screen_resume(self) -> None:
        """Writing begins on arrival. After a dialog, keys do what they did before it."""
        if not self._covered:
            self.action_write()

    def on_descendant_focus(self) -> None:
        self.show(self.frame)

    on_descendant_blur = on_descendant_focus

    def _models(self) -> list[str]:
        """The default comes first."""
        served = sorted(self.frame.snapshot.models, key=lambda model: not model.default)
        able = (m for m in served if m.task == "generate" and m.state != "downloading")
        return list(dict.fromkeys(name for model in able for name in (model.id, *model.adapters)))

    def update(self, frame: Frame) -> None:
        names = self._models()
        if not self._replying:
            self._chat.model = self._named if self._named in names else next(iter(names), "")
        busy = wording.busy_model(frame.snapshot)
        self._transcript.waiting = f"{busy.state} {wording.progress(busy)}" if busy else ""
        super().update(frame)

    def actions(self) -> set[str]:
        writing, turns = self.focused is self._composer, self._chat.turns
        offers = {
            "send": writing,
            "newline": writing,
            "leave": writing,
            "write": not writing,
            "stop": self._replying,
            "unfold": any(turn.reasoning for turn in turns),
            "model": len(self._models()) > 1 and not self._replying,
            "clear": turns and not self._replying,
            "move": self._transcript.position,
            "page": True,
        }
        return {action for action, offered in offers.items() if offered}

    def interrupt(self) -> bool:
        """^C stops a reply, or else drops what is typed."""
        if self._replying:
            self.action_stop()
        elif self._composer.text:
            self._composer.clear()
        else:
            return False
        return True

    def action_send(self) -> None:
        self._composer.send()

    def on_composer_sent(self, message: Composer.Sent) -> None:
        if refusal := self._take(message.text):
            self._composer.insert(message.text, (0, 0))
            self.notify(refusal, markup=False)
        self.show(self.frame)

    def _take(self, message: str) -> str | None:
        """Act on what was typed, or say why not."""
        if self._replying:
            return "Wait for the reply, or stop it with ^c."
        if command := command_in(message):
            return self._obey(command)
        if not self._chat.model:
            return "There is no chat model yet."
        self._named = self._chat.model  # so that a new default does not take over
        self._chat.turns.append(turn := ChatTurn(message))
        self._transcript.growing = turn
        self._transcript.follow()
        self._replying = self.run_worker(self._answer(turn), group="chat")
        return None

    def _obey(self, command: str) -> str | None:
        acts: dict[str, Callable[[], object]] = {
            "/clear": self._chat.turns.clear,
            "/undo": self._chat.undo,
            "/reasoning": self.action_unfold,
            "/help": lambda: self.app.call_later(self.app.run_action, "help"),
            "/bye": lambda: self.app.call_later(self.app.run_action, "view('sessions')"),
        }
        if command not in acts:
            return unknown_command(command)
        acts[command]()
        return None

    async def _answer(self, turn: ChatTurn) -> None:
        self._redraws.resume()
        try:
            self._remote = self._remote or RemoteModel(self.frame.endpoint, self.frame.api_key)
            _, self._chat.context = await self._remote.find(self._chat.model)
            await self._remote.answer(self._chat, turn)
        except MagError as error:
            turn.fail(str(error))
        except asyncio.CancelledError:
            turn.ending = turn.ending or "stopped"
            raise
        finally:
            self._redraws.pause()
            self._replying = self._transcript.growing = None
            if self.app.is_running:
                self.show(self.frame)

    def action_stop(self) -> None:
        if self._replying:
            self._replying.cancel()

    def action_newline(self) -> None:
        self._composer.insert("\n")

    def action_write(self) -> None:
        self.set_focus(self._composer)
        self.show(self.frame)

    def action_leave(self) -> None:
        self.set_focus(None)
        self.show(self.frame)

    def action_unfold(self) -> None:
        self._chat.unfolded = not self._chat.unfolded
        self.show(self.frame)

    def action_model(self) -> None:
        names = self._models()
        self._named = names[(names.index(self._chat.model) + 1) % len(names)]
        self.show(self.frame)

    def action_clear(self) -> None:
        self._chat.turns.clear()
        self.show(self.frame)

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self._transcript.size.height - 3))
