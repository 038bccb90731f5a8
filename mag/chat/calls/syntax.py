"""What all call syntaxes have in common."""

import ast
import json
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from mag.chat.calls.reader import MismatchError, Reader, Waiting
from mag.chat.conversation import Tool
from mag.chat.events import Delta
from mag.chat.grammar.lark import Lark
from mag.chat.grammar.values import JsonValues

Emit = Callable[[Delta], object]
Calls = Sequence[tuple[str, Mapping[str, Any]]]  # names and arguments

STEPS = 50_000  # to read a tool's schema while its call is parsed, which is on the event loop
_NAME = re.compile(r"[\w.:/@$-]*")
_PLAIN = re.compile(r"[^\s\"'\[\]{}(),]*")
_IN_STRING = {quote: (quote, "\\", *map(chr, range(32))) for quote in "\"'"}

# `literal_eval` warns of escapes such as '\d', and a model's text must not reach the terminal.
warnings.filterwarnings("ignore", module="<unknown>")


class CallSyntax(ABC):
    """One way of writing tool calls: its parser and its grammar."""

    opener: str
    other_openers: tuple[str, ...] = ()  # that models write in its place
    closer: str = ""
    markers: tuple[str, ...] = ()  # inside a call, which a model may have special tokens for
    listed = False  # one opener is followed by a list of calls
    gap = ""  # between one block and the next
    instruction = ""  # teaches the syntax, for templates that do not
    values = JsonValues  # writes the grammar of its arguments

    @property
    def openers(self) -> tuple[str, ...]:
        return self.opener, *self.other_openers

    @abstractmethod
    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        """Read from after the opener to the end of the block, or raise `MismatchError`."""

    @abstractmethod
    def call_rule(self, values: JsonValues, tool: Tool) -> str | None:
        """The grammar of one call to `tool`. `None` if no arguments fit its schema."""

    @abstractmethod
    def block_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        """The grammar from after the opener to the end of the block."""

    def write(self, text: str, calls: Calls, own: Callable[[str], str]) -> str:
        """A past reply as content, for a template that drops calls. `own` marks markup."""
        lines = [own("<tool_call>\n") + as_json(*call) + own("\n</tool_call>") for call in calls]
        return "\n".join([text, *lines] if text else lines)

    def close(self, reader: Reader) -> Waiting[None]:
        """Consume the closer, which a model may leave out."""
        yield from reader.space()
        if not (yield from reader.accept(self.closer)):
            rest = reader.text[reader.at : reader.at + len(self.closer)]
            if reader.ended and self.closer.startswith(rest):
                reader.at += len(rest)


def as_json(name: str, arguments: Mapping[str, Any]) -> str:
    return dumps({"name": name, "arguments": arguments})


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return dumps(text)[1:-1]


def from_json(text: str) -> tuple[Any, str] | None:
    """What `text` means if it is JSON, and the text itself, so that no digit of it changes."""

    def refuse(word: str) -> NoReturn:
        raise ValueError(word)

    try:
        return json.loads(text, parse_constant=refuse), text.strip()
    except (ValueError, RecursionError):
        return None


def from_python(text: str) -> tuple[Any, str] | None:
    """What `text` means as Python, if that is something which JSON can hold; and that JSON."""
    try:
        written = dumps(ast.literal_eval(text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
        return None
    return from_json(written)


def read_json(reader: Reader) -> Waiting[Any]:
    parts: list[str] = []
    yield from read_value(reader, parts.append)
    try:
        return json.loads("".join(parts), strict=False)
    except (ValueError, RecursionError):
        raise MismatchError from None


def read_name(reader: Reader) -> Waiting[str]:
    yield from reader.space()
    if not (name := (yield from reader.run(_NAME))):
        raise MismatchError
    return name


def read_value(reader: Reader, take: Callable[[str], object], quotes: str = '"') -> Waiting[None]:
    """Pass on one value of JSON or Python as it is written, up to where its brackets balance."""
    yield from reader.space()
    depth = 0
    while True:
        if plain := (yield from reader.run(_PLAIN)):
            take(plain)
            if not depth:
                return
        character = yield from reader.next()
        if not depth and character not in "[{(" + quotes:
            raise MismatchError
        take(character)
        depth += (character in "[{(") - (character in "]})")
        if character in quotes:
            yield from _read_string(reader, take, character, python="'" in quotes)
        if not depth:
            return


def _read_string(
    reader: Reader, take: Callable[[str], object], quote: str, *, python: bool
) -> Waiting[None]:
    """Control characters are escaped, and so is a backslash that escapes nothing in JSON."""
    while True:
        marker = yield from reader.until(_IN_STRING[quote], take)
        if not marker:
            raise MismatchError
        take(escaped(marker) if marker < " " else marker)
        if marker == quote:
            return
        if marker == "\\":
            escapes = python or (yield from reader.peek()) in '"\\/bfnrtu'
            take((yield from reader.next()) if escapes else "\\")
