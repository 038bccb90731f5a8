"""One incremental parser from a reply's text to reasoning, text and tool calls."""

import contextlib
import json
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NoReturn

from mag.chat.calls import CallSyntax
from mag.chat.calls.reader import MismatchError, Reader, Waiting
from mag.chat.calls.syntax import Emit
from mag.chat.conversation import Tool
from mag.chat.events import Arguments, CallEnd, CallStart, Delta, Reasoning, Text
from mag.chat.templates.traits import Thinking
from mag.engine.detokenizer import StopStrings

_REREADS = 8  # of the whole reply, at most


class _StoppedError(Exception):
    """The answer has reached a stop string."""


class Prose:
    """Holds back white space, which is dropped if markup follows."""

    def __init__(self, emit: Callable[[str], None], *, trim_start: bool) -> None:
        self._emit, self._trim_start = emit, trim_start
        self._space: list[str] = []
        self._written = False

    def write(self, text: str) -> None:
        if self._trim_start:
            text = text.lstrip()
        if body := text.rstrip():
            self._emit("".join(self._space) + body)
            self._trim_start, self._space, self._written = False, [], True
        self._space.append(text[len(body) :])

    def drop_space(self) -> None:
        self._space = []

    def end_paragraph(self) -> None:
        """A blank line stands between what has been written and whatever follows."""
        self._trim_start, self._space = True, ["\n\n"] * self._written

    def flush(self) -> None:
        if space := "".join(self._space):
            self._emit(space)


class ReplyParser:
    """Splits a reply into reasoning, text and calls, and ends it at a stop string in its text.

    With no `tools`, the markup of a call is only text.
    """

    def __init__(
        self,
        syntax: CallSyntax,
        tools: Sequence[Tool],
        thinking: Thinking | None,
        *,
        opened: bool,
        stops: Sequence[str] = (),
        verbatim: bool = False,
        several: bool = True,
    ) -> None:
        """`opened`: the prompt ends inside the thinking block.

        `verbatim`: a grammar governs the answer, so white space after the thinking belongs to it.
        `several`: the reply may have more than one call.
        """
        self._stops, self._verbatim, self._several = StopStrings(stops), verbatim, several
        self._syntax, self._thinking, self._opened = syntax, thinking, opened
        self._tools = {tool.name: tool for tool in tools}
        self._openers = syntax.openers if tools else ()
        self._reader = Reader()
        self._out: list[Delta] = []
        self._reasoning = Prose(lambda text: self._emit(Reasoning(text)), trim_start=True)
        # Calls made while thinking count only if the turn ends with no other answer.
        self._thought_calls: list[Delta] = []
        self._thought_markup: list[str] = []  # their text, withheld while nothing else has followed
        self._reread = 0  # characters
        self._answered = self._whole = False
        self.thought_characters = 0  # of the reply's text, markup included
        self._steps = self._reply()

    @property
    def stopped_by(self) -> str | None:
        return self._stops.found

    def find_stop(self, text: str) -> str | None:
        """Read on, for a caller that only asks whether a stop string has ended the answer."""
        self.feed(text)
        return self.stopped_by

    def feed(self, text: str) -> list[Delta]:
        self._reader.extend(text)
        with contextlib.suppress(_StoppedError):
            next(self._steps, None)
        out, self._out = self._out, []
        return _joined(out)

    def finish(self, text: str = "", *, whole: bool) -> list[Delta]:
        """`whole`: the model ended its turn, and no limit did."""
        self._reader.ended, self._whole = True, whole
        self._out = self.feed(text)
        if whole and not self._answered and self.stopped_by is None:
            calls = self._thought_calls  # no grammar has limited their number
            self._out += (
                calls if self._several or not calls else calls[: calls.index(CallEnd()) + 1]
            )
        else:
            self._release_thought()
        out, self._out = self._out, []
        return _joined(out)

    def _emit(self, delta: Delta) -> None:
        if not isinstance(delta, Reasoning) and not self._answered:
            self._answered = True
            self._release_thought()
        self._out.append(delta)

    def _say(self, prose: Prose, text: str) -> None:
        prose.write(self._stops.push(text))
        if self.stopped_by is not None:
            prose.flush()
            raise _StoppedError

    def _release_thought(self) -> None:
        markup, self._thought_markup = self._thought_markup, []
        self._reasoning.write("".join(markup))

    def _calls(self, emit: Emit) -> Waiting[None]:
        """One block. No grammar holds in thinking, so a call ends only if it has a JSON object."""
        parts: list[str] = []

        def checked(delta: Delta) -> None:
            if isinstance(delta, Arguments):
                parts.append(delta.text)
            elif isinstance(delta, CallEnd):
                _check_object("".join(parts))
                parts.clear()
            emit(delta)

        return self._syntax.parse(self._reader, self._tools, checked)

    def _mentioned(self, marker: str, start: int) -> str:
        """Go back to after an opener that began no call, and return what is then mere text.

        A model in a loop may open calls without end, each of which reads all that follows.
        """
        reader = self._reader
        self._reread += reader.at - start
        if self._reread <= _REREADS * reader.at:
            reader.at = start
        return marker + reader.text[start : reader.at]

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
        yield from self._answer(trim_start=thought and not self._verbatim)

    def _think(self, closer: str) -> Waiting[None]:
        def write(text: str) -> None:
            if self._thought_markup and text.isspace():
                self._thought_markup.append(text)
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
                yield from self._calls(deltas.append)
                names = [delta.name for delta in deltas if isinstance(delta, CallStart)]
                declared = bool(names) and all(name in self._tools for name in names)
            except MismatchError:
                declared = False
            if not declared:
                write(self._mentioned(marker, start))
                continue
            if not self._thought_markup:
                self._thought_calls = []
            self._thought_calls += deltas
            self._thought_markup.append(marker + reader.text[start : reader.at])

    def _answer(self, *, trim_start: bool) -> Waiting[None]:
        reader = self._reader
        prose = Prose(lambda text: self._emit(Text(text)), trim_start=False)
        last: list[Delta] = []  # the latest delta of the calls being read

        def write(text: str) -> None:
            nonlocal trim_start
            text = text.lstrip() if trim_start else text
            trim_start = trim_start and not text
            self._say(prose, text)

        def emit(delta: Delta) -> None:
            prose.write(self._stops.flush())
            prose.drop_space()
            last[:] = [delta]
            self._emit(delta)

        while marker := (yield from reader.until(self._openers, write)):
            start, reader.starved = reader.at, False
            last.clear()
            try:
                yield from self._calls(emit)
            except MismatchError:
                if reader.starved and not self._whole:
                    break  # a limit fell inside the markup
                if not last:
                    write(self._mentioned(marker, start))
                    continue
                if last != [CallEnd()]:  # pass over what is left of the broken call
                    closers = (self._syntax.closer,) if self._syntax.closer else ()
                    yield from reader.until(closers, lambda _: None)
            yield from reader.space()
        prose.write(self._stops.flush())
        prose.flush()


def _joined(deltas: list[Delta]) -> list[Delta]:
    """Neighbouring texts of one kind become one."""
    if len(deltas) < 2:
        return deltas
    joined: list[Delta] = []
    for kind, run in groupby(deltas, type):
        if kind in (CallStart, CallEnd):
            joined += run
        else:
            joined.append(kind("".join(getattr(delta, "text", "") for delta in run)))
    return joined


def _check_object(text: str) -> None:
    def refuse(_: str) -> NoReturn:
        raise MismatchError

    try:
        value = json.loads(text, parse_int=str, parse_constant=refuse)
    except (ValueError, RecursionError):
        raise MismatchError from None
    if not isinstance(value, dict):
        raise MismatchError
