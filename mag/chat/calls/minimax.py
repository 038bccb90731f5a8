"""MiniMax's calls. One block holds all of a reply's.

<minimax:tool_call>\\n<invoke name="f">\\n<parameter name="k">value</parameter>\\n</invoke>
"""

from collections.abc import Mapping

from mag.chat.calls.reader import MismatchError, Reader, Waiting
from mag.chat.calls.syntax import CallSyntax, Emit
from mag.chat.calls.tag_rules import TagRules
from mag.chat.calls.tagged import Tags
from mag.chat.conversation import Tool
from mag.chat.events import CallEnd, CallStart
from mag.chat.grammar.lark import Lark
from mag.chat.grammar.values import JsonValues

_INVOKE = '<invoke name="'
_TAGS = Tags('<parameter name="', ('">',), "</parameter>", "", "\n", ("</invoke>",), barred='"')


class MinimaxCalls(CallSyntax):
    """Calls as elements with the name in an attribute, and tagged arguments inside."""

    opener, closer, listed = "<minimax:tool_call>", "</minimax:tool_call>", True

    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        yield from reader.expect(_INVOKE)
        while True:
            emit(CallStart(name := (yield from _TAGS.read_name(reader))))
            yield from _TAGS.read(reader, tools.get(name), emit)
            emit(CallEnd())
            yield from reader.space()
            if not (yield from reader.accept(_INVOKE)):
                break
        rest = reader.text[reader.at : reader.at + len(_INVOKE)]
        if reader.ended and len(rest) > 1 and _INVOKE.startswith(rest):
            raise MismatchError  # the next call was cut off
        yield from self.close(reader)

    def call_rule(self, values: JsonValues, tool: Tool) -> str | None:
        return TagRules(_TAGS, values).call(tool, f'{_INVOKE}{tool.name}">')

    def block_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        return f'"\\n" ({call} "\\n"){"+" * several} {lark.literal(self.closer)}'
