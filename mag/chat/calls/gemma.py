"""Gemma 4's calls: `<|tool_call>call:f{k:<|"|>text<|"|>,n:1}<tool_call|>`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from mag.chat.bounds import MAX_DEPTH
from mag.chat.calls.reader import MismatchError, Reader, Waiting
from mag.chat.calls.syntax import CallSyntax, Emit, dumps, escaped, from_json, read_json, read_name
from mag.chat.conversation import Tool
from mag.chat.events import Arguments, CallEnd, CallStart
from mag.chat.grammar import scalars, text_grammars
from mag.chat.grammar.lark import Lark
from mag.chat.grammar.values import JsonValues, MemberStyle
from mag.chat.grammar.variants import SchemaVariant

_QUOTE = '<|"|>'
_KEY = re.compile(r"[^:,{}\[\]<]*")
_SCALAR = re.compile(r"[^,{}\[\]<]*")
_Take = Callable[[str], object]


class _GemmaValues(JsonValues):
    """Like JSON, but with bare keys, raw strings between markers, and no white space."""

    space = ""
    style = MemberStyle("", '":"', '","', bare=r'[^:,{}\[\]<\s"]([^:,{}\[\]<]*[^:,{}\[\]<\s])?')

    def string(self, variant: SchemaVariant) -> str | None:
        if (limits := scalars.raw_limits(variant, self.reader.given_up)) is None:
            return None
        return f"{self.lark.literal(_QUOTE)} {self.lark.text_until(limits, _QUOTE)}"

    def scalars(self, values: list[Any]) -> str | None:
        lark, quote = self.lark, self.lark.literal(_QUOTE)
        texts = [value for value in values if isinstance(value, str)]
        others = [value for value in values if not isinstance(value, str)]
        quoted = f"{quote} {lark.one_of(texts)} {quote}" if texts else None
        return self.either([quoted, super().scalars(others) if others else None])

    def custom_input(self, tool: Tool) -> str | None:
        if tool.grammar is None:
            return None
        lark, quote = self.lark, self.lark.literal(_QUOTE)
        if lark.is_token(_QUOTE):
            whole = lark.embedded(text_grammars.source(tool.grammar))
            return f"{quote} {whole} {lark.closing(_QUOTE)}"
        inner = text_grammars.before(tool.grammar, _QUOTE)
        return inner and f"{quote} {lark.embedded(inner)} {quote}"


class GemmaCalls(CallSyntax):
    """Calls in Gemma's own notation."""

    values = _GemmaValues
    opener, closer = "<|tool_call>", "<tool_call|>"
    markers = (_QUOTE,)

    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        yield from reader.expect("call:")
        name = yield from read_name(reader)
        if not (yield from reader.sees("{")):
            raise MismatchError
        emit(CallStart(name))
        yield from _read_value(reader, lambda text: emit(Arguments(text)), depth=0)
        emit(CallEnd())
        yield from self.close(reader)

    def call_rule(self, values: JsonValues, tool: Tool) -> str | None:
        members = values.arguments(tool, values.style, values.value, values.custom_input(tool))
        head = values.lark.literal(f"call:{tool.name}")
        return members and f"{head} {values.enclosed('{}', members)}"

    def block_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        return f"{call} {lark.literal(self.closer)}"


def _read_value(reader: Reader, take: _Take, depth: int) -> Waiting[None]:
    yield from reader.space()
    opener = yield from reader.peek()
    if (yield from reader.sees(_QUOTE)):
        yield from _read_string(reader, take)
    elif opener in ("{", "[") and depth < MAX_DEPTH:
        closer = "}" if opener == "{" else "]"
        take((yield from reader.next()))
        yield from reader.space()
        separator = ""
        while not (yield from reader.accept(closer)):
            take(separator)
            separator = ", "
            if opener == "{":
                yield from _read_key(reader, take)
            yield from _read_value(reader, take, depth + 1)
            yield from reader.space()
            yield from reader.accept(",")
            yield from reader.space()
        take(closer)
    elif text := (yield from reader.run(_SCALAR)).strip():
        take((from_json(text) or (text, dumps(text)))[1])
    else:
        raise MismatchError


def _read_key(reader: Reader, take: _Take) -> Waiting[None]:
    if (yield from reader.sees(_QUOTE)):
        yield from _read_string(reader, take)
    elif (yield from reader.sees('"')):
        take(dumps((yield from read_json(reader))))
    else:
        take(dumps((yield from reader.run(_KEY)).strip()))
    yield from reader.expect(":")
    take(": ")


def _read_string(reader: Reader, take: _Take) -> Waiting[None]:
    yield from reader.expect(_QUOTE)
    take('"')
    if not (yield from reader.until((_QUOTE,), lambda text: take(escaped(text)))):
        raise MismatchError
    take('"')
