"""Calls as tags around untyped text: Qwen3.5 and later, and Nemotron.

<tool_call>\\n<function=f>\\n<parameter=k>\\nvalue\\n</parameter>\\n</function>\\n</tool_call>
"""

from collections.abc import Mapping

from mag.chat.calls.reader import Reader, Waiting
from mag.chat.calls.syntax import CallSyntax, Emit
from mag.chat.calls.tag_rules import TagRules
from mag.chat.calls.tagged import Tags
from mag.chat.conversation import Tool
from mag.chat.events import CallEnd, CallStart
from mag.chat.grammar.lark import Lark
from mag.chat.grammar.values import JsonValues

_ENDERS = "</function>", "</tool_call>"
_TAGS = Tags("<parameter=", (">",), "</parameter>", "\n", "\n", _ENDERS, barred="<>")


class XmlCalls(CallSyntax):
    """Calls in the tagged format, where only the schema tells the type of a value."""

    opener, closer, gap = "<tool_call>", "</tool_call>", "\n"

    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        yield from reader.expect("<function=")
        emit(CallStart(name := (yield from _TAGS.read_name(reader))))
        yield from _TAGS.read(reader, tools.get(name), emit)
        emit(CallEnd())
        yield from self.close(reader)

    def call_rule(self, values: JsonValues, tool: Tool) -> str | None:
        return TagRules(_TAGS, values).call(tool, f"<function={tool.name}>")

    def block_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        return f'"\\n" {call} "\\n" {lark.literal(self.closer)}'
