"""Harmony, the format of gpt-oss. A reply is a run of messages, and a call is one with a recipient.

    <|channel|>analysis<|message|>reasoning<|end|><|start|>assistant
    <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"k": "value"}

The recipient may also come before the channel.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from mag.chat.calls.reader import MismatchError, Reader, Waiting
from mag.chat.calls.syntax import CallSyntax, Emit, read_value
from mag.chat.conversation import Tool
from mag.chat.events import Arguments, CallEnd, CallStart
from mag.chat.grammar.lark import Lark
from mag.chat.grammar.values import JsonValues

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END, CALL = "<|message|>", "<|end|>", "<|call|>"
NEXT = f"{START}assistant"
_TO = " to=functions."
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(\w*)")
_FUNCTION = re.compile(r"\bto=functions\.([^\s<]+)")


class MessageHeader(NamedTuple):
    """What comes before a message's text."""

    channel: str  # analysis, commentary or final
    function: str = ""

    @classmethod
    def of(cls, text: str) -> "MessageHeader":
        """Models sometimes name a stray channel before the one that they mean."""
        channels, function = _CHANNEL.findall(text), _FUNCTION.search(text)
        return cls(channels[-1] if channels else "final", function[1] if function else "")


def opening(channel: str) -> str:
    return CHANNEL + channel + MESSAGE


def opening_rule(lark: Lark, channel: str) -> str:
    return f"{lark.literal(CHANNEL)} {lark.text(channel)} {lark.literal(MESSAGE)}"


class HarmonyCalls(CallSyntax):
    """A call is a whole message, from the start of its header."""

    opener, markers = "", (CHANNEL, CONSTRAIN, MESSAGE)

    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        parts: list[str] = []
        yield from reader.until((MESSAGE,), parts.append)
        yield from reader.space()
        if not (yield from reader.sees("{")):
            raise MismatchError
        emit(CallStart(MessageHeader.of("".join(parts)).function))
        yield from read_value(reader, lambda text: emit(Arguments(text)))
        emit(CallEnd())

    def call_rule(self, values: JsonValues, tool: Tool) -> str | None:
        lark, to = values.lark, _TO + tool.name
        members = values.arguments(tool, values.style, values.value, values.custom_input(tool))
        channel, names = lark.literal(CHANNEL), ("commentary", "analysis")
        before = f"{lark.text(to)} {channel} {lark.one_of(names)}"
        after = f"{channel} {lark.one_of([name + to for name in names])}"
        kind = lark.rule(f'" json" | " "? {lark.literal(CONSTRAIN)} "json"')
        head = f"({before} | {after}) {kind}? {lark.literal(MESSAGE)}"
        return members and f"{head} {values.enclosed('{}', members)}"

    def block_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        return call
