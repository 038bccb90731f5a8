"""Mistral's calls: `[TOOL_CALLS]f[ARGS]{"k": "value"}`."""

from collections.abc import Mapping

from mag.chat.calls.reader import MismatchError, Reader, Waiting
from mag.chat.calls.syntax import CallSyntax, Emit, read_name, read_value
from mag.chat.conversation import Tool
from mag.chat.events import Arguments, CallEnd, CallStart
from mag.chat.grammar.lark import Lark
from mag.chat.grammar.values import JsonValues

_ARGS = "[ARGS]"


class MistralCalls(CallSyntax):
    """Calls as a bare name and a JSON object, each after a marker."""

    opener, markers = "[TOOL_CALLS]", (_ARGS,)

    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        name = yield from read_name(reader)
        yield from reader.expect(_ARGS)
        yield from reader.space()
        if not (yield from reader.sees("{")):
            raise MismatchError
        emit(CallStart(name))
        yield from read_value(reader, lambda text: emit(Arguments(text)))
        emit(CallEnd())

    def call_rule(self, values: JsonValues, tool: Tool) -> str | None:
        lark = values.lark
        members = values.arguments(tool, values.style, values.value, values.custom_input(tool))
        head = f"{lark.text(tool.name)} {lark.literal(_ARGS)}"
        return members and f"{head} {values.enclosed('{}', members)}"

    def block_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        return call
