"""Calls as JSON objects with a name and arguments: Qwen3, Granite, and mag's generic form."""

import json
from collections.abc import Callable, Mapping

from mag.chat.calls.reader import MismatchError, Reader, Waiting
from mag.chat.calls.syntax import Calls, CallSyntax, Emit, as_json, dumps, read_json, read_value
from mag.chat.conversation import Tool
from mag.chat.events import Arguments, CallEnd, CallStart
from mag.chat.grammar.lark import Lark
from mag.chat.grammar.values import JsonValues


class JsonCalls(CallSyntax):
    """Calls as JSON objects, each between tags."""

    opener, closer, gap = "<tool_call>", "</tool_call>", "\n"
    instruction = (
        "To call a function, write its name and arguments as JSON in this form, once for each "
        'call:\n<tool_call>\n{"name": "function_name", "arguments": {"key": "value"}}\n'
        "</tool_call>\nThe results come back in <tool_response> tags."
    )

    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        yield from _read_call(reader, emit)
        yield from self.close(reader)

    def call_rule(self, values: JsonValues, tool: Tool) -> str | None:
        members = values.arguments(tool, values.style, values.value, values.custom_input(tool))
        head = values.lark.literal(f'{{"name": {dumps(tool.name)}, "arguments": ')
        return members and f'{head} {values.enclosed("{}", members)} "}}"'

    def block_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        return f"{lark.SPACE} {call} {lark.SPACE} {lark.literal(self.closer)}"


class JsonListCalls(JsonCalls):
    """Calls as one JSON list.

    Granite's template asks for `<|tool_call|>`, and Granite 3.1 then writes `<tool_call>`.
    """

    opener, other_openers = "<tool_call>", ("<|tool_call|>",)
    closer, gap, listed = "", "", True
    instruction = (
        "When a tool is needed to answer, respond with <|tool_call|> followed by a JSON list of "
        "the tools used."
    )

    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        yield from reader.expect("[")
        while True:
            yield from _read_call(reader, emit)
            yield from reader.accept("}")  # it often closes one brace too many
            yield from reader.space()
            if not (yield from reader.accept(",")):
                break
        yield from reader.expect("]")

    def block_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        more = f'("," {lark.SPACE} {call})*' if several else ""
        return f'"[" {call} {more} "]"'

    def write(self, text: str, calls: Calls, own: Callable[[str], str]) -> str:
        return f"{text}{own(self.opener)}[{', '.join(as_json(*call) for call in calls)}]"


def _read_call(reader: Reader, emit: Emit) -> Waiting[None]:
    """Arguments are streamed if the name came first, which it nearly always does."""
    named = streamed = False
    held: object = {}
    yield from reader.expect("{")
    while True:
        yield from reader.space()
        if not (yield from reader.sees('"')):
            raise MismatchError
        key = yield from read_json(reader)
        yield from reader.expect(":")
        yield from reader.space()
        arguments = key in ("arguments", "parameters") and not streamed
        if arguments and named and (yield from reader.sees("{")):
            streamed = True
            yield from read_value(reader, lambda text: emit(Arguments(text)))
        else:
            value = yield from read_json(reader)
            if key == "name" and isinstance(value, str) and not named:
                named = True
                emit(CallStart(value))
            elif arguments:
                held = value or {}
        yield from reader.space()
        if not (yield from reader.accept(",")):
            break
    if not named:
        raise MismatchError
    if not streamed:
        yield from reader.expect("}")
        emit(Arguments(held if isinstance(held, str) else json.dumps(held, ensure_ascii=False)))
    else:
        yield from reader.accept("}")
    emit(CallEnd())
