"""A reply as lines: its reasoning, folded or not, its Markdown and its figures."""

import time

from rich.text import Text

from mag.tui import text
from mag.tui.chat.conversation import Chat, ChatTurn
from mag.tui.chat.markdown import MarkdownStream, wrapped

_QUIET, _THOUGHT, _WARNING = "dim", "dim italic", "yellow"
_PATIENCE_SECONDS = 1.0  # from which a wait is shown


class ReplyLayout:
    """Lays out one reply as it grows. Settled lines never change, so a terminal can print them."""

    def __init__(self, chat: Chat, turn: ChatTurn, width: int, unfold: str) -> None:
        """`unfold` is what the user types to see the reasoning."""
        self._chat, self._turn, self._width, self._unfold = chat, turn, width, unfold
        self._markdown = MarkdownStream(width)
        self._thought = 0  # characters of reasoning that are settled
        self._speaking = self._ended = False

    def advance(self, *, ended: bool) -> tuple[list[Text], list[Text]]:
        """The lines that have settled since the last call, and those that may still change."""
        turn, settled = self._turn, list[Text]()
        if self._ended:
            return [], []
        if not self._speaking:
            self._speaking = ended or bool(turn.text.strip())
            settled, unsettled = self._reasoning()
            if not self._speaking:
                return settled, unsettled
        said, unsettled = self._markdown.advance(turn.text, whole=ended)
        settled += said
        if ended:
            self._ended = True
            for words, style in (self._chat.figures(turn), _QUIET), (self._warning(), _WARNING):
                settled += wrapped(words, self._width, style) if words else []
        return settled, unsettled

    def _warning(self) -> str:
        words = self._chat.warning(self._turn)
        return words and f"▲ {words}"

    def _reasoning(self) -> tuple[list[Text], list[Text]]:
        turn = self._turn
        if not turn.reasoning.strip():
            waited = time.monotonic() - turn.sent
            shown = waited >= _PATIENCE_SECONDS and not self._speaking
            return [], [Text(f"… waiting {text.duration(waited)}", _QUIET)] * shown
        if not self._chat.unfolded:
            size = text.counted(len(turn.reasoning.split()), "word")
            if self._speaking:
                return [Text(f"▸ reasoned for {size} · {self._unfold} unfolds", _QUIET), Text()], []
            return [], [Text(f"▸ reasoning · {size}", _QUIET)]
        *paragraphs, rest = turn.reasoning.strip()[self._thought :].split("\n")
        self._thought += sum(len(paragraph) + 1 for paragraph in paragraphs)
        settled = [line for paragraph in paragraphs for line in self._thinking(paragraph)]
        if self._speaking:
            return [*settled, *self._thinking(rest), Text()], []
        return settled, self._thinking(rest)

    def _thinking(self, paragraph: str) -> list[Text]:
        return thought_lines(paragraph, self._width)


def thought_lines(reasoning: str, width: int) -> list[Text]:
    lines = wrapped(reasoning, width - 2)
    return [Text.assemble(("│ ", _QUIET), (line.plain.rstrip(), _THOUGHT)) for line in lines]
