"""One incremental parser from a reply's text to reasoning, text and tool calls."""

from collections.abc import Callable, Sequence

from mag.chat.calls import CallSyntax
from mag.chat.conversation import Tool
from mag.chat.events import Arguments, CallEnd, CallStart, Delta, Reasoning, Text
from mag.chat.reader import MismatchError, Reader, Waiting
from mag.chat.traits import Thinking


class _Prose:
    """Holds back white space, which is dropped if markup follows."""

    def __init__(self, emit: Callable[[str], None], *, trim_start: bool) -> None:
        self._emit, self._trim_start = emit, trim_start
        self._space = ""

    def write(self, text: str) -> None:
        text = self._space + text
        if self._trim_start:
            text = text.lstrip()
        body = text.rstrip()
        self._space = text[len(body) :]
        if body:
            self._trim_start = False
            self._emit(body)

    def drop_space(self) -> None:
        self._space = ""

    def flush(self) -> None:
        if self._space:
            self._emit(self._space)


class ReplyParser:
    """With no `tools`, the markup of a call is only text."""

    def __init__(
        self, syntax: CallSyntax, tools: Sequence[Tool], thinking: Thinking | None, *, opened: bool
    ) -> None:
        """`opened`: the prompt ends inside the thinking block."""
        self._syntax, self._thinking, self._opened = syntax, thinking, opened
        self._tools = {tool.name: tool for tool in tools}
        self._openers = syntax.openers if tools else ()
        self._reader = Reader()
        self._out: list[Delta] = []
        self._reasoning = _Prose(lambda text: self._emit(Reasoning(text)), trim_start=True)
        # Calls made while thinking count only if the turn ends with no other answer.
        self._thought_calls: list[Delta] = []
        self._thought_markup = ""  # their text, withheld while nothing else has followed
        self._answered = self._whole = False
        self.thought_characters = 0  # of the reply's text, markup included
        self._steps = self._reply()

    def feed(self, text: str) -> list[Delta]:
        self._reader.text += text
        next(self._steps, None)
        out, self._out = self._out, []
        return out

    def finish(self, text: str = "", *, whole: bool) -> list[Delta]:
        """`whole`: the model ended its turn, and no limit did."""
        self._reader.ended, self._whole = True, whole
        self._out = self.feed(text)
        if whole and not self._answered:
            self._out += self._thought_calls
        else:
            self._release_thought()
        return self._out

    def _emit(self, delta: Delta) -> None:
        if not isinstance(delta, Reasoning) and not self._answered:
            self._answered = True
            self._release_thought()
        last = self._out[-1] if self._out else None
        if isinstance(delta, Reasoning | Text | Arguments) and type(last) is type(delta):
            self._out[-1] = type(delta)(last.text + delta.text)
        else:
            self._out.append(delta)

    def _release_thought(self) -> None:
        markup, self._thought_markup = self._thought_markup, ""
        self._reasoning.write(markup)

    def _reply(self) -> Waiting[None]:
        reader, thought = self._reader, False
        if self._thinking:
            if not self._opened:
                yield from reader.space()
            thought = self._opened or (yield from reader.accept(self._thinking.opener))
            if thought:
                yield from self._think(self._thinking.closer)
                self.thought_characters = reader.at
            else:
                reader.at = 0
        yield from self._answer(trim_start=thought)

    def _think(self, closer: str) -> Waiting[None]:
        def write(text: str) -> None:
            if self._thought_markup and text.isspace():
                self._thought_markup += text
            else:
                self._release_thought()
                self._reasoning.write(text)

        reader = self._reader
        while (marker := (yield from reader.until((closer, *self._openers), write))) != closer:
            if not marker:
                return
            start = reader.at
            deltas: list[Delta] = []
            try:
                yield from self._syntax.parse(reader, self._tools, deltas.append)
                names = [delta.name for delta in deltas if isinstance(delta, CallStart)]
                declared = bool(names) and all(name in self._tools for name in names)
            except MismatchError:
                declared = False
            if not declared:
                reader.at = start
                write(marker)
                continue
            self._thought_calls = (self._thought_calls if self._thought_markup else []) + deltas
            self._thought_markup += marker + reader.text[start : reader.at]

    def _answer(self, *, trim_start: bool) -> Waiting[None]:
        reader = self._reader
        prose = _Prose(lambda text: self._emit(Text(text)), trim_start=trim_start)
        last: list[Delta] = []  # the latest delta of the calls being read

        def emit(delta: Delta) -> None:
            prose.drop_space()
            last[:] = [delta]
            self._emit(delta)

        while marker := (yield from reader.until(self._openers, prose.write)):
            start, reader.starved = reader.at, False
            last.clear()
            try:
                yield from self._syntax.parse(reader, self._tools, emit)
            except MismatchError:
                if reader.starved and not self._whole:
                    break  # a limit fell inside the markup
                if not last:
                    reader.at = start  # the marker was only mentioned
                    prose.write(marker)
                    continue
                if last != [CallEnd()]:  # pass over what is left of the broken call
                    closers = (self._syntax.closer,) if self._syntax.closer else ()
                    yield from reader.until(closers, lambda _: None)
            yield from reader.space()
        prose.flush()
