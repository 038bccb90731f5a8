"""GLM's calls. Up to 4.6, a line break follows the name, each key and each value.

<tool_call>f<arg_key>k</arg_key><arg_value>value</arg_value></tool_call>
"""

from collections.abc import Mapping

from mag.chat.calls.reader import MismatchError, Reader, Waiting
from mag.chat.calls.syntax import CallSyntax, Emit, read_name
from mag.chat.calls.tag_rules import TagRules
from mag.chat.calls.tagged import Tags
from mag.chat.conversation import Tool
from mag.chat.events import CallEnd, CallStart
from mag.chat.grammar.lark import Lark
from mag.chat.grammar.values import JsonValues


class GlmCalls(CallSyntax):
    """Calls as a bare name, and then tagged keys and values."""

    opener, closer = "<tool_call>", "</tool_call>"
    markers = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"

    def __init__(self, spacing: str) -> None:
        middle, self.gap = ("</arg_key>", "<arg_value>"), spacing
        self._tags = Tags("<arg_key>", middle, "</arg_value>", "", spacing, (self.closer,))

    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        name = yield from read_name(reader)
        yield from reader.space()
        if not ((yield from reader.sees("<arg_key>")) or (yield from reader.sees(self.closer))):
            raise MismatchError  # the opener was only mentioned
        emit(CallStart(name))
        yield from self._tags.read(reader, tools.get(name), emit)
        emit(CallEnd())

    def call_rule(self, values: JsonValues, tool: Tool) -> str | None:
        return TagRules(self._tags, values).call(tool, tool.name)

    def block_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        return call
