"""What a client asks for, in no API's terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]
Schema = Mapping[str, Any]


@dataclass(frozen=True)
class TextGrammar:
    """What a text that is not JSON must match."""

    syntax: Literal["lark", "regex", "gbnf"]
    definition: str


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict)
    strict: bool = False  # the client was promised arguments that fit `parameters`
    grammar: TextGrammar | None = None  # of a custom tool's one argument, a string


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool by the model."""

    id: str
    name: str
    arguments: str  # JSON text, which may be cut off or no object at all


@dataclass(frozen=True)
class Message:
    """One message of a conversation."""

    role: Role
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of a tool's result: the call that it answers


@dataclass(frozen=True)
class Conversation:
    """The messages so far, the tools, and what the reply must be like."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: tuple[str, ...] | None = None  # the prompt still shows all, to keep its prefix
    parallel_calls: bool = True
    schema: Schema | None = None  # the answer is JSON that fits this
    grammar: TextGrammar | None = None  # the answer matches this; never beside `schema`
    thinking: bool | None = None  # None: as the template has it
    thinking_budget: int | None = None  # tokens
    effort: str | None = None
    reply_start: str = ""  # text that the reply goes on from
    variables: Mapping[str, Any] = field(default_factory=dict)  # further ones for the template

    @property
    def answer_format(self) -> Schema | TextGrammar | None:
        return self.grammar or self.schema

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        if self.tool_choice == "none":
            return ()
        if self.allowed_tools is None:
            return self.tools
        allowed = set(self.allowed_tools)
        return tuple(tool for tool in self.tools if tool.name in allowed)
