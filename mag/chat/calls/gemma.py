"""Gemma 4's calls: `<|tool_call>call:f{k:<|"|>text<|"|>,n:1}<tool_call|>`."""

import json
import re
from collections.abc import Callable, Mapping

from mag.chat import schemas
from mag.chat.bounds import MAX_DEPTH
from mag.chat.calls.syntax import CallSyntax, Emit, dumps, escaped, read_name
from mag.chat.conversation import Schema, Tool
from mag.chat.events import Arguments, CallEnd, CallStart
from mag.chat.lark import Lark
from mag.chat.reader import MismatchError, Reader, Waiting

_QUOTE = '<|"|>'
_KEY = re.compile(r"[^:,{}\[\]<]*")
_SCALAR = re.compile(r"[^,{}\[\]<]*")
_Take = Callable[[str], object]


class GemmaCalls(CallSyntax):
    opener, closer = "<|tool_call>", "<tool_call|>"

    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        yield from reader.expect("call:")
        name = yield from read_name(reader)
        if not (yield from reader.sees("{")):
            raise MismatchError
        emit(CallStart(name))
        yield from _read_value(reader, lambda text: emit(Arguments(text)), depth=0)
        emit(CallEnd())
        yield from self.close(reader)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        root = tool.parameters
        arguments = _option_rule(lark, {**root, "type": "object"}, root)
        return f"{lark.literal(f'call:{tool.name}')} {arguments}"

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
        try:
            take(dumps(json.loads(text)))
        except ValueError:
            take(dumps(text))
    else:
        raise MismatchError


def _read_key(reader: Reader, take: _Take) -> Waiting[None]:
    if (yield from reader.sees(_QUOTE)):
        yield from _read_string(reader, take)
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


def _value_rule(lark: Lark, schema: object, root: Schema) -> str:
    def alternatives() -> str:
        options = schemas.options(schema, root)
        return " | ".join(_option_rule(lark, option, root) for option in options)

    return lark.shared(json.dumps(schema) + str(id(root)), alternatives)  # schemas may recurse


def _option_rule(lark: Lark, schema: Schema, root: Schema) -> str:
    quote = lark.literal(_QUOTE)
    listed = schemas.choices(schema)
    if listed and not any(isinstance(value, dict | list) for value in listed):
        return " | ".join(
            f"{quote} {lark.text(value)} {quote}" if isinstance(value, str) else lark.text(text)
            for value, text in zip(listed, map(dumps, listed), strict=True)
        )
    kind = min(schemas.kinds(schema, root))
    if kind == "string":
        return f"{quote} {lark.text_until(schema, _QUOTE)}"
    if kind == "array":
        item = _value_rule(lark, schema.get("items"), root)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        more = f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {more if most != 1 else ""}){"" if least else "?"} "]"'
    if kind == "object":

        def member(key: str | None, value: object) -> str:
            name = lark.key(key, str, "/[^:,{}\\[\\]<]+/")
            return f'{name} ":" {_value_rule(lark, value, root)}'

        members = lark.members(schema, member, '","')
        return f'"{{" {members} "}}"'
    if kind == "any":
        every = ["string", "number", "boolean", "null", "array", "object"]
        return _value_rule(lark, {"type": every}, root)
    return lark.json(schema, root)
