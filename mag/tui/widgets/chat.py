"""The panes of the Chat screen."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.text import Text
from textual.content import Content
from textual.events import Key, Paste
from textual.message import Message
from textual.widgets import TextArea

from mag.tui import text
from mag.tui.chat.conversation import Chat, ChatTurn
from mag.tui.chat.layout import ReplyLayout
from mag.tui.chat.markdown import wrapped
from mag.tui.frame import Frame
from mag.tui.widgets.pane import ACCENT, MUTED, Line, ScrollPane

NEW_LINE = ("ctrl+j", "shift+enter", "alt+enter")  # most terminals can send only the first

_MOST_PROMPT_LINES = 12


class Transcript(ScrollPane):
    """The pane of the conversation. It follows the end until it is scrolled back."""

    def __init__(self, frame: Frame, chat: Chat) -> None:
        super().__init__(frame, "first last")
        self._chat, self._following = chat, True
        self.growing: ChatTurn | None = None  # the turn whose reply has not ended
        self.waiting = ""  # what the server is busy with
        self._layouts: dict[ChatTurn, tuple[ReplyLayout, list[Content]]] = {}
        self._laid_out_for: object = None

    def follow(self) -> None:
        self._following = True

    def move(self, lines: int) -> None:
        self._following = False
        super().move(lines)

    def caption(self) -> tuple[str, str]:
        title = text.joined("Chat", text.one_line(self._chat.model))
        return title, text.joined(self.waiting, "^c stops" if self.growing else None, self.position)

    def lines(self, width: int, height: int) -> Sequence[Line]:
        if not self._chat.turns:
            self.position, self._following = "", True
            self._layouts.clear()
            return ["", Content.styled(self._welcome(), MUTED)]
        if self._laid_out_for != (valid := (width, self._chat.unfolded)):
            self._laid_out_for = valid
            self._layouts.clear()
        gap = Content()
        lines = [line for turn in self._chat.turns for line in (*self._turn(turn, width), gap)][:-1]
        self._following |= self.top + height >= len(lines)
        self.top = len(lines) if self._following else self.top
        return lines[self.window(len(lines), height)]

    def _welcome(self) -> str:
        if self._chat.model:
            return "Type a message below, and press enter. /help lists the commands."
        way = "Its owner can load one." if self.frame.person else "Press esc, then 5 to get one."
        return f"This server has no chat model yet. {way}"

    def _turn(self, turn: ChatTurn, width: int) -> list[Content]:
        if turn not in self._layouts:
            self._layouts[turn] = ReplyLayout(self._chat, turn, width, "^t"), _prompt(turn, width)
        layout, lines = self._layouts[turn]
        settled, unsettled = layout.advance(ended=turn is not self.growing)
        lines += map(self._content, settled)
        return [*lines, *map(self._content, unsettled)]

    def _content(self, line: Text) -> Content:
        return Content.from_rich_text(line, self.app.console)


def _prompt(turn: ChatTurn, width: int) -> list[Content]:
    """Of a long paste, only the start."""
    lines = [
        Content.styled(line.plain.rstrip(), "bold") for line in wrapped(turn.prompt, width - 2)
    ]
    if (more := len(lines) - _MOST_PROMPT_LINES) > 1:
        lines[_MOST_PROMPT_LINES:] = [Content.styled(f"… {more:,} more lines", MUTED)]
    marks = ["\u203a ", *["  "] * (len(lines) - 1)]
    return [Content.assemble((mark, ACCENT), line) for mark, line in zip(marks, lines, strict=True)]


class Composer(TextArea):
    """The box in which a message is written. It grows with its lines."""

    @dataclass
    class Sent(Message):
        """Enter was pressed."""

        text: str

    def __init__(self) -> None:
        super().__init__(placeholder="Message", highlight_cursor_line=False)
        self.cursor_blink = False

    def on_key(self, event: Key) -> None:
        """Here and not in bindings, which would overtake the letters that were typed before."""
        if event.key == "enter":
            self.send()
        elif event.key in NEW_LINE:
            self.insert("\n")
        else:
            return
        event.stop()
        event.prevent_default()

    def send(self) -> None:
        if self.text.strip():
            self.post_message(self.Sent(self.text))
            self.clear()

    def on_paste(self, event: Paste) -> None:
        """Pasted control codes would reach the terminal as the box is drawn."""
        event.text = text.plain(event.text.replace("\r\n", "\n").replace("\r", "\n"))
