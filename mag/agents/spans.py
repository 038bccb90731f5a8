"""Where each value of a JSON or YAML file stands in its text, so that an edit touches only that."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events


@dataclass
class Span:
    """Where a value starts and ends in a file's text."""

    start: int
    end: int
    members: "dict[str, tuple[int, Span]] | None" = None  # of a mapping: where the key starts
    braced: bool = False


# JSON5, which covers JSON with comments as well.
_GAP = re.compile(r"(?:\s+|//[^\n]*|/\*.*?\*/)*", re.DOTALL)
_STRING = re.compile(r""""(?:[^"\\\n]|\\\r?.)*"|'(?:[^'\\\n]|\\\r?.)*'""", re.DOTALL)
_WORD = re.compile(r"[\w$.+-]+")
_ESCAPE = re.compile(r'\\(?:x[0-9a-fA-F]{2}|\r\n|.)|"', re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None, "NaN": math.nan}  # one NaN, to compare


class Json5Reader:
    """A parser of JSON5 that records each value's span."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def read(self) -> tuple[Any, Span | None]:
        """The data and its span, or `None` twice for a file with nothing but comments."""
        if not self._peek():
            return None, None
        result = self._value()
        if self._peek():
            raise self._error("more text follows the end")
        return result

    def _error(self, problem: str) -> ValueError:
        line = self._text.count("\n", 0, self._at) + 1
        found = self._text[self._at : self._at + 1]
        odd = found.strip() and not (found.isascii() and found.isprintable())  # a curly quote, say
        return ValueError(f"line {line}: {problem}" + (f", at {found!r}" if odd else ""))

    def _peek(self) -> str:
        self._match(_GAP)
        return self._text[self._at : self._at + 1]

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        self._at = match.end() if match else self._at
        return match[0] if match else ""

    def _accept(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _value(self) -> tuple[Any, Span]:
        self._peek()
        start = self._at
        if self._accept("["):
            items = [self._value()[0] for _ in self._items("]")]
            return items, Span(start, self._at)
        if not self._accept("{"):
            return self._scalar(), Span(start, self._at)
        data, members = {}, {}
        for _ in self._items("}"):
            key_start = self._at
            key = self._match(_WORD) or self._scalar()
            if not self._accept(":"):
                raise self._error("expected a colon")
            data[key], span = self._value()
            members[key] = key_start, span
        return data, Span(start, self._at, members, braced=True)

    def _items(self, closer: str) -> Iterator[None]:
        while not self._accept(closer):
            yield
            if not self._accept(",") and self._peek() != closer:
                raise self._error(f"expected a comma or {closer}")

    def _scalar(self) -> Any:
        if text := self._match(_STRING):
            return json.loads(f'"{_ESCAPE.sub(_json_escape, text[1:-1])}"', strict=False)
        if (word := self._match(_WORD)) in _CONSTANTS:
            return _CONSTANTS[word]
        try:
            return int(word, 0) if re.fullmatch(r"[+-]?(\d+|0[xX]\w+)", word) else float(word)
        except ValueError:
            raise self._error("expected a value") from None


def _json_escape(match: re.Match[str]) -> str:
    escaped = match[0][1:]
    if not escaped:
        return '\\"'
    if len(escaped) == 3:
        return f"\\u00{escaped[1:]}"
    if escaped in ("\n", "\r\n"):
        return ""
    return match[0] if escaped in '"\\/bfnrtu' else escaped


def read_yaml(text: str) -> tuple[Any, Span | None]:
    try:
        data = YAML(typ="safe", pure=True).load(text)
    except (LookupError, ArithmeticError, AssertionError):  # as ruamel meets `!!bool maybe`
        raise ValueError("it has a tag, an escape, a date or a version that is not valid") from None
    stream = iter(YAML(typ="safe", pure=True).parse(text))
    first = next((event for event in stream if isinstance(event, events.NodeEvent)), None)
    return data, None if first is None or data is None else _yaml_span(text, first, stream)


def _yaml_span(text: str, first: Any, stream: Iterator[Any]) -> Span:
    start, end = first.start_mark.index, first.end_mark.index
    if not isinstance(first, events.CollectionStartEvent):
        return Span(start, start + len(text[start:end].rstrip()))
    children = []
    while not isinstance(event := next(stream), events.CollectionEndEvent):
        children.append((getattr(event, "value", None), _yaml_span(text, event, stream)))
    members = None
    if isinstance(first, events.MappingStartEvent):
        members = {}
        for (key, key_span), (_, span) in zip(children[::2], children[1::2], strict=True):
            if span.start == span.end:  # an empty value is placed at whatever follows it
                colon = text.find(":", key_span.end, span.end)
                span.start = span.end = colon + 1 if colon >= 0 else key_span.end
            members[str(key)] = key_span.start, span
    # A block's end event comes only at the next key, past any comments that belong to that.
    end = event.end_mark.index if first.flow_style else children[-1][1].end
    return Span(start, end, members, braced=bool(first.flow_style))
