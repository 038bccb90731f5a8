"""LFM's calls: `<|tool_call_start|>[f(k='v', b=True), g()]<|tool_call_end|>`.

The template escapes nothing between single quotes, so such a string is taken as it stands, and
ends only at a quote that the rest of a call follows. Double quotes have JSON's escapes.
"""

from collections.abc import Callable, Mapping

from mag.chat import schemas
from mag.chat.calls.syntax import (
    Calls,
    CallSyntax,
    Emit,
    dumps,
    escaped,
    read_name,
    read_value,
    readings,
)
from mag.chat.conversation import Tool
from mag.chat.events import Arguments, CallEnd, CallStart
from mag.chat.lark import Lark
from mag.chat.reader import MismatchError, Reader, Waiting


class PythonCalls(CallSyntax):
    opener, closer, listed = "<|tool_call_start|>", "<|tool_call_end|>", True

    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        yield from reader.expect("[")
        while True:
            name = yield from read_name(reader)
            yield from reader.expect("(")
            emit(CallStart(name))
            yield from self._read_arguments(reader, name, tools, lambda t: emit(Arguments(t)))
            emit(CallEnd())
            yield from reader.space()
            if not (yield from reader.accept(",")):
                break
        yield from reader.expect("]")
        yield from self.close(reader)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        """Strings take double quotes here, since nothing tells where the other kind ends."""
        root = tool.parameters

        def member(key: str | None, schema: object) -> str:
            name = lark.key(key, str, "/[A-Za-z_][A-Za-z0-9_]*/")
            return f'{name} "=" {lark.python_or_json(schema, root)}'

        members = lark.members(root, member, '", "')
        return f'{lark.text(f"{tool.name}(")} {members} ")"'

    def block_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        more = f'(", " {call})*' if several else ""
        return f'"[" {call} {more} "]" {lark.literal(self.closer)}'

    def write(self, text: str, calls: Calls, own: Callable[[str], str]) -> str:
        written = (
            f"{name}({', '.join(f'{key}={_literal(value)}' for key, value in arguments.items())})"
            for name, arguments in calls
        )
        return f"{text}{own(self.opener)}[{', '.join(written)}]{own(self.closer)}"

    def _read_arguments(
        self, reader: Reader, name: str, tools: Mapping[str, Tool], take: Callable[[str], object]
    ) -> Waiting[None]:
        keys = set(schemas.properties(tools[name].parameters)) if name in tools else set()
        take("{")
        separator = ""
        yield from reader.space()
        while not (yield from reader.accept(")")):
            key = yield from read_name(reader)
            yield from reader.expect("=")
            take(f"{separator}{dumps(key)}: ")
            separator = ", "
            yield from reader.space()
            if (yield from reader.accept("'")):
                take('"')
                while (yield from reader.until(("'",), lambda text: take(escaped(text)))):
                    if (yield from self._string_ends(reader, keys, key, tools)):
                        break
                    take("'")
                else:
                    raise MismatchError
                take('"')
            elif (yield from reader.sees('"')):
                yield from read_value(reader, take)
            else:
                parts: list[str] = []
                yield from read_value(reader, parts.append, quotes="\"'")
                text = "".join(parts)
                take(next(readings(text), (text, dumps(text)))[1])
            yield from reader.space()
            yield from reader.accept(",")
            yield from reader.space()
        take("}")

    def _string_ends(
        self, reader: Reader, keys: set[str], key: str, tools: Mapping[str, Tool]
    ) -> Waiting[bool]:
        """Whether another parameter, another call or the end of the list comes next."""
        start = reader.at
        try:
            if (yield from reader.accept(",")):
                following = yield from read_name(reader)
                known = not keys or following in keys - {key}
                return known and (yield from reader.sees("="))
            if (yield from reader.accept("),")):
                return (yield from read_name(reader)) in tools and (yield from reader.sees("("))
            if not (yield from reader.accept(")]")):
                return False
            return (yield from reader.sees(self.closer)) or not (yield from reader.peek())
        except MismatchError:
            return False
        finally:
            reader.at = start


def _literal(value: object) -> str:
    return repr(value) if value is None or isinstance(value, bool) else dumps(value)
