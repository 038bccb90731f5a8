"""From Harmony's messages to reasoning, text and tool calls."""

import contextlib
from collections.abc import Callable, Sequence

from mag.chat.calls import HARMONY
from mag.chat.calls.harmony import CHANNEL, END, MESSAGE, NEXT, MessageHeader
from mag.chat.calls.reader import MismatchError, Waiting
from mag.chat.conversation import Tool
from mag.chat.events import Text
from mag.chat.parser import Prose, ReplyParser


class HarmonyParser(ReplyParser):
    """The analysis channel is reasoning, and the others are text. Messages part by a blank line."""

    def __init__(self, tools: Sequence[Tool], channel: str, stops: Sequence[str] = ()) -> None:
        """`channel` is that of the message in which the prompt ends, if it does."""
        super().__init__(HARMONY, tools, None, opened=False, stops=stops)
        self._channel = channel
        self._prose = Prose(lambda text: self._emit(Text(text)), trim_start=False)

    def _reply(self) -> Waiting[None]:
        reader, more = self._reader, True
        header = MessageHeader(self._channel) if self._channel else None
        while more and (header := header or (yield from self._header())):
            if header.function and self._tools:
                with contextlib.suppress(MismatchError):
                    yield from self._calls(self._emit)
                more = yield from self._body(lambda _: None)
            elif header.channel == "analysis":
                more = yield from self._body(self._reasoning.write)
                self._reasoning.end_paragraph()
                if not self._answered:
                    self.thought_characters = reader.at
            else:
                more = yield from self._body(lambda text: self._say(self._prose, text))
                self._prose.write(self._stops.flush())
                if more:
                    self._prose.end_paragraph()
                else:
                    self._prose.flush()
            header = None

    def _header(self) -> Waiting[MessageHeader | None]:
        """The reader is left at the start of a call, or of any other message's text."""
        reader, parts = self._reader, list[str]()
        yield from reader.accept(NEXT)
        start = reader.at
        if not ((yield from reader.sees(CHANNEL)) or (yield from reader.sees(" to="))):
            cut_off = reader.starved and not self._whole
            return None if cut_off or not (yield from reader.peek()) else MessageHeader("final")
        if not (yield from reader.until((MESSAGE,), parts.append)):
            return None
        header = MessageHeader.of("".join(parts))
        if header.function and self._tools:
            reader.at = start
        return header

    def _body(self, take: Callable[[str], object]) -> Waiting[bool]:
        """False at the end of the reply."""
        return bool((yield from self._reader.until((END,), take)))
