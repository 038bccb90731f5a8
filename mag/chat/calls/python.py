"""LFM's calls: `<|tool_call_start|>[f(k='v', b=True), g()]<|tool_call_end|>`.

The template escapes nothing between single quotes, so such a string is taken as it stands, and
ends only at a quote that the rest of a call follows. Double quotes have JSON's escapes.
"""

from collections.abc import Callable, Mapping

from mag.chat.calls.reader import MismatchError, Reader, Waiting
from mag.chat.calls.syntax import (
    STEPS,
    Calls,
    CallSyntax,
    Emit,
    dumps,
    escaped,
    from_json,
    from_python,
    read_json,
    read_name,
    read_value,
)
from mag.chat.conversation import Tool
from mag.chat.events import Arguments, CallEnd, CallStart
from mag.chat.grammar.lark import Lark
from mag.chat.grammar.schemas import SchemaReader
from mag.chat.grammar.values import JsonValues, MemberStyle
from mag.chat.grammar.variants import Schemas, SchemaVariant

_STYLE = MemberStyle("", '"="', '", "', bare=r"[A-Za-z0-9_.:/@$-]+")


class PythonCalls(CallSyntax):
    """Calls as a Python list of function calls."""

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

    def call_rule(self, values: JsonValues, tool: Tool) -> str | None:
        """Strings take double quotes here, since nothing tells where the other kind ends."""

        def argument(schemas: Schemas) -> str | None:
            words = (_words(values, one) for one in values.reader.variants(schemas))
            return values.either([values.value(schemas), *words])

        members = values.arguments(tool, _STYLE, argument, values.custom_input(tool))
        return members and f'{values.lark.text(f"{tool.name}(")} {members} ")"'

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
        schema = SchemaReader(tools[name].parameters if name in tools else {}, STEPS)
        keys = {key for variant in schema.arguments() for key in variant.keys}
        take("{")
        separator = ""
        yield from reader.space()
        while not (yield from reader.accept(")")):
            quoted = yield from reader.sees('"')
            key = yield from (read_json if quoted else read_name)(reader)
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
                take((from_json(text) or from_python(text) or (text, dumps(text)))[1])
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


def _words(values: JsonValues, variant: SchemaVariant) -> str | None:
    """`True`, `False` or `None`, as the template prints an argument."""
    choices = values.choices(variant) if variant.kind in ("boolean", "null") else None
    return values.lark.one_of([*map(repr, choices)]) if choices else None


def _literal(value: object) -> str:
    return repr(value) if value is None or isinstance(value, bool) else dumps(value)
