"""What a client asks for, in no API's terms."""

import hashlib
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]
Schema = Mapping[str, Any]

# An image stands in a message's text as a mark. It holds a secret, so no text can pose as one.
_MARK_OPENING = f"\ufffc{secrets.token_hex(16)}"
IMAGE_MARK = re.compile(_MARK_OPENING + "[0-9a-f]{32}")


def image_mark(source: str) -> str:
    digest = hashlib.blake2b(source.encode(errors="replace"), digest_size=16)
    return _MARK_OPENING + digest.hexdigest()


@dataclass(frozen=True)
class Attachment:
    """An image as the client sent it."""

    source: str = field(repr=False)  # a data URL or base64, if the client has kept to the rules
    param: str  # the request's field that holds it
    asked: bool  # it is in the user's question, and not in the history or from a tool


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
    images: Mapping[str, Attachment] = field(default_factory=dict)  # by their marks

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
