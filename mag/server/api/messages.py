"""Anthropic's Messages."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from mag.chat import Message
from mag.server.api import content
from mag.server.api.dialect import Dialect, Fields, Objects, event
from mag.server.api.fields import Api
from mag.server.api.images import with_marks
from mag.server.api.messages_input import ends_in_reply, read_effort, read_messages, read_tools
from mag.server.api.tools import hosted_choice, written_arguments
from mag.server.errors import ApiError, Json
from mag.server.reply import Block, Step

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


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Fields(Fields):
    messages: Annotated[list[Any], Field(min_length=1)]
    system: Any = None
    tools: Objects = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    parallel_tool_calls: bool = True
    output_config: Json = Field(default_factory=dict)
    metadata: Json = Field(default_factory=dict)


class Messages(Dialect):
    """One request to `/v1/messages`."""

    def __init__(self, body: Json) -> None:
        fields = _Fields.read(body, Api.MESSAGES)
        items = content.items(fields.messages)
        items, images = with_marks(items, "messages", continued=ends_in_reply(items))
        history = [Message("system", content.system_text(fields.system)), *read_messages(items)]
        begun = history[-1].role == "assistant" and not history[-1].calls
        reply_start = history.pop().text if begun else ""

        tools, choice = read_tools(fields.tools, items), fields.tool_choice
        if choice.type == "tool" and all(tool.name != choice.name for tool in tools):
            raise hosted_choice(choice.name)
        several = fields.parallel_tool_calls and not choice.disable_parallel_tool_use
        conversation = fields.conversation(
            history,
            tools=tools,
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            allowed_tools=(choice.name,) if choice.type == "tool" else None,
            parallel_calls=several and choice.type != "tool",
            reply_start=reply_start,
            images=images,
            thinking=False,
            effort=read_effort(fields.output_config, items),
        )
        session = _session(fields.metadata)
        self.ask = fields.ask(conversation, session=session, may_only_prefill=True)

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
    arguments = written_arguments(block) if text else {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _session(metadata: Json) -> str:
    """Claude Code puts JSON in `user_id`."""
    with suppress(ValueError, RecursionError):
        user = content.mapping(json.loads(content.string(metadata.get("user_id"))))
        return content.string(user.get("session_id"))
    return ""
