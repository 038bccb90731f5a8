"""Anthropic's Messages."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from mag.chat import Conversation, Message, ToolCall
from mag.chat.history import arguments_of
from mag.server import content
from mag.server.body import validate
from mag.server.dialect import Budget, Count, Dialect, Fields, Objects, Strings, event
from mag.server.errors import ApiError, Json
from mag.server.reply import Block, Step
from mag.server.tools import output_schema, skip_tool, tool_of

_STOP_REASONS = {
    "stop": "end_turn",
    "stop_string": "stop_sequence",
    "calls": "tool_use",
    "length": "max_tokens",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Thinking(BaseModel):
    type: str = "disabled"
    budget_tokens: Budget | None = None


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Fields(Fields):
    messages: Annotated[list[Any], Field(min_length=1)]
    system: Any = None
    max_tokens: Count | None = None
    stop_sequences: Strings = Field(default_factory=list)
    tools: Objects = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: Json = Field(default_factory=dict)
    output_format: Json = Field(default_factory=dict)
    metadata: Json = Field(default_factory=dict)


class Messages(Dialect):
    def __init__(self, body: Json) -> None:
        fields = validate(_Fields, body)
        history = [Message("system", content.system_text(fields.system))]
        history += [m for item in content.items(fields.messages) for m in _messages(item)]
        # In this API, the reply goes on from a last message that is the assistant's.
        begun = history[-1].role == "assistant" and not history[-1].calls
        reply_start = history.pop().text if begun else ""
        choice, config = fields.tool_choice, fields.output_config
        thinking = fields.thinking_options(config.get("effort"), fields.thinking.type != "disabled")
        if fields.thinking.budget_tokens is not None:
            thinking["thinking_budget"] = fields.thinking.budget_tokens
        form = content.mapping(config.get("format")) or fields.output_format
        conversation = Conversation(
            messages=tuple(history),
            tools=tuple(tool_of(t, "input_schema") for t in fields.tools if _is_shown(t)),
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            allowed_tools=(choice.name,) if choice.type == "tool" else None,
            parallel_calls=choice.type != "tool" and not choice.disable_parallel_tool_use,
            schema=output_schema(form, "output_config.format"),
            reply_start=reply_start,
            **thinking,
        )
        self.ask = fields.ask(
            conversation,
            fields.max_tokens,
            stop=fields.stop_sequences,
            session=_session(fields.metadata),
        )

    def opening(self) -> str:
        return event("message_start", message=self._message([]))

    def keep_alive(self) -> str:
        return event("ping")

    def step(self, step: Step) -> str:
        block = step.block
        if step.action == "open":
            return event("content_block_start", index=block.index, content_block=_block(block, ""))
        if step.action == "close":
            return event("content_block_stop", index=block.index)
        kind, key = _DELTAS[block.kind]
        return event("content_block_delta", index=block.index, delta={"type": kind, key: step.text})

    def closing(self) -> str:
        return event("message_delta", delta=self._stop(), usage=self._usage()) + event(
            "message_stop"
        )

    def failure(self, error: ApiError) -> str:
        return event("error", error=error.for_anthropic()["error"])

    def whole(self) -> Json:
        return self._message([_block(block, block.text) for block in self.reply.blocks])

    def _message(self, blocks: list[Json]) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model.id,
            "content": blocks,
            **self._stop(),
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        finish = self.reply.finish
        sequence = self.reply.stop_string if finish == "stop_string" else None
        return {"stop_reason": finish and _STOP_REASONS[finish], "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Here the kinds of input add up to the prompt."""
        counts = self.reply.usage
        return {
            "input_tokens": counts.prompt_tokens - counts.cached_tokens,
            "cache_read_input_tokens": counts.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.output_tokens,
        }


def _block(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": text}
    arguments = arguments_of(ToolCall(block.id, block.name, text))
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _is_shown(tool: Json) -> bool:
    """Tools that Anthropic defines have a type and no schema."""
    if tool.get("defer_loading") and tool.get("name") == "DeferredToolPlaceholder":
        return False  # Claude Code's stand-in for tools that it has not loaded
    if "input_schema" in tool or tool.get("type") in (None, "custom"):
        return True
    skip_tool(tool)
    return False


def _messages(item: Json) -> Iterator[Message]:
    role, parts, string = content.role_of(item), item.get("content"), content.string
    if role == "system":
        yield Message(role, content.system_text(parts))
        return
    plain: list[object] = []
    reasoning, calls, results = [], [], 0
    for given in parts if isinstance(parts, list) else [parts]:
        part = content.mapping(given)
        kind = part.get("type")
        if kind == "tool_result":
            results += 1
            text = content.text_of(part.get("content"))
            text = f"Error: {text}" if part.get("is_error") and "rror" not in text[:40] else text
            yield Message("tool", text, call_id=string(part.get("tool_use_id")))
        elif kind in ("thinking", "redacted_thinking"):
            reasoning.append(part.get("thinking"))
        elif kind == "tool_use" and role == "assistant":
            name, arguments = string(part.get("name")), string(part.get("input"))
            calls.append(ToolCall(string(part.get("id")), name, arguments))
        else:
            plain.append(given)
    text = content.text_of(plain)
    if role == "assistant":
        yield Message(role, text, content.text_of(reasoning), tuple(calls))
    elif text or not results:
        yield Message(role, text)


def _session(metadata: Json) -> str:
    """Claude Code puts JSON in `user_id`."""
    with suppress(ValueError, RecursionError):
        user = content.mapping(json.loads(content.string(metadata.get("user_id"))))
        return content.string(user.get("session_id"))
    return ""
