"""Calls as tags around untyped text: Qwen3.5 and later, and Nemotron.

<tool_call>\\n<function=f>\\n<parameter=k>\\nvalue\\n</parameter>\\n</function>\\n</tool_call>
"""

import re
from collections.abc import Callable, Mapping

from mag.chat import schemas
from mag.chat.calls.syntax import CallSyntax, Emit, dumps, escaped, readings
from mag.chat.conversation import Schema, Tool
from mag.chat.events import Arguments, CallEnd, CallStart
from mag.chat.lark import Lark
from mag.chat.reader import MismatchError, Reader, Waiting

_NAME = re.compile(r"[^<>\n]*")
_END = "</parameter>"


class XmlCalls(CallSyntax):
    opener, closer, gap = "<tool_call>", "</tool_call>", "\n"

    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        yield from reader.expect("<function=")
        name = yield from _read_name(reader)
        root = tools[name].parameters if name in tools else {}
        emit(CallStart(name))
        emit(Arguments("{"))
        separator = ""
        while True:
            yield from reader.space()
            if not (yield from reader.accept("<parameter=")):
                break
            key = yield from _read_name(reader)
            emit(Arguments(f"{separator}{dumps(key)}: "))
            separator = ", "
            kinds = schemas.kinds(schemas.properties(root).get(key), root)
            if kinds == {"string"}:
                emit(Arguments('"'))
                yield from _read_text(reader, lambda text: emit(Arguments(escaped(text))))
                emit(Arguments('"'))
            else:
                parts: list[str] = []
                yield from _read_text(reader, parts.append)
                emit(Arguments(_typed("".join(parts), kinds)))
        if not (yield from reader.sees(self.closer)):
            yield from reader.expect("</function>")
        emit(Arguments("}"))
        emit(CallEnd())
        yield from self.close(reader)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        root = tool.parameters

        def member(key: str | None, schema: object) -> str:
            name = lark.key(key, str, "/[^<>\\n]+/")
            values = " | ".join(_value_rule(lark, o, root) for o in schemas.options(schema, root))
            return f'"<parameter=" {name} ">\\n" ({values})'

        head = lark.literal(f"<function={tool.name}>\n")
        return f'{head} {lark.members(root, member, "")} "</function>"'

    def block_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        return f'"\\n" {call} "\\n" {lark.literal(self.closer)}'


def _value_rule(lark: Lark, schema: Schema, root: Schema) -> str:
    end = lark.literal(f"\n{_END}\n")
    if listed := schemas.choices(schema):
        texts = [value if isinstance(value, str) else dumps(value) for value in listed]
        return f"({' | '.join(lark.text(text) for text in texts)}) {end}"
    if schemas.kinds(schema, root) & {"string", "any"}:
        return lark.text_until(schema, f"{_END}\n", frame="\n")
    return f"{lark.python_or_json(schema, root)} {end}"


def _read_name(reader: Reader) -> Waiting[str]:
    name = yield from reader.run(_NAME)
    if not name or not (yield from reader.accept(">")):
        raise MismatchError
    return name.strip()


def _read_text(reader: Reader, take: Callable[[str], object]) -> Waiting[None]:
    """A value without its one framing newline at each end. It may mention the closing tag."""
    yield from reader.accept("\n")
    while marker := (yield from reader.until((f"\n{_END}", _END), take)):
        after = reader.at
        yield from reader.space()
        for follower in ("<parameter=", "</function>", "</tool_call>"):
            if (yield from reader.sees(follower)):
                return
        if reader.ended and len(reader.text) - reader.at < len("</function>"):
            return
        take(marker)
        reader.at = after
    raise MismatchError


def _typed(text: str, kinds: set[str]) -> str:
    """JSON for a value: of a type that the schema allows if it reads as one, or else the text."""
    for value, written in readings(text):
        kind = schemas.kind_of(value)
        if kind == "number" and "number" not in kinds and value.is_integer():
            written, kind = dumps(int(value)), "integer"
        fits = kind in kinds or "any" in kinds or (kind == "integer" and "number" in kinds)
        if fits and kind != "string":
            return written
    return dumps(text)
