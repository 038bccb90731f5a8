"""OpenAI's Responses, without stored state: each request brings its whole history."""

from itertools import count
from typing import Any

from pydantic import Field

from mag.chat import Conversation, Message, ToolCall
from mag.chat.history import arguments_of
from mag.server import content
from mag.server.body import validate
from mag.server.dialect import Count, Dialect, Fields, Objects, event
from mag.server.errors import ApiError, Json
from mag.server.reply import Block, Step
from mag.server.responses_input import read_items, read_tools
from mag.server.tools import openai_tool_choice, output_schema

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXTS = {"reasoning": "reasoning_text", "text": "output_text"}


class _Fields(Fields):
    input: str | list[Any]
    instructions: Any = None
    max_output_tokens: Count | None = None
    tools: Objects = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = Field(default_factory=dict)
    reasoning: Json = Field(default_factory=dict)
    metadata: Json = Field(default_factory=dict)


class Responses(Dialect):
    def __init__(self, body: Json) -> None:
        self._fields = fields = validate(_Fields, body)
        for stored in ("previous_response_id", "conversation", "background"):
            if body.get(stored):
                mend = "mag stores no responses, so send the whole history in input"
                raise ApiError(400, f"{stored}: {mend}", stored)
        self._tools = {declared.tool.name: declared for declared in read_tools(fields.tools)}
        history = read_items([fields.input] if isinstance(fields.input, str) else fields.input)
        conversation = Conversation(
            messages=(Message("system", content.system_text(fields.instructions)), *history),
            tools=tuple(declared.tool for declared in self._tools.values()),
            schema=output_schema(content.mapping(fields.text.get("format")), "text.format"),
            **openai_tool_choice(fields.tool_choice, parallel=fields.parallel_tool_calls),
            **fields.thinking_options(fields.reasoning.get("effort")),
        )
        self.ask = fields.ask(conversation, fields.max_output_tokens)
        self._numbers = count()

    def opening(self) -> str:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> str:
        return self._event("in_progress", response=self._response("in_progress"))

    def step(self, step: Step) -> str:
        block = step.block
        place: Json = {"item_id": _item_id(block), "output_index": block.index}
        text = ""
        if step.action == "open":
            item = self._item(block, begun=True)
            text = self._event("output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            text += self._call_step(step, place)
        else:
            text += self._text_step(step, place | {"content_index": 0})
        if step.action == "close" and not block.cut_off:  # Codex runs a call once it is "done"
            item = self._item(block)
            text += self._event("output_item.done", output_index=block.index, item=item)
        return text

    def closing(self) -> str:
        response = self.whole()
        return self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> str:
        cause = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": cause})

    def whole(self) -> Json:
        counts, cut = self.reply.usage, self.reply.finish == "length"
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.reply.blocks],
            "tools": self._fields.tools,
            "instructions": self._fields.instructions,
            "usage": {
                "input_tokens": counts.prompt_tokens,
                "input_tokens_details": {"cached_tokens": counts.cached_tokens},
                "output_tokens": counts.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reply.reasoning_tokens},
                "total_tokens": counts.prompt_tokens + counts.output_tokens,
            },
        }

    def _event(self, kind: str, **fields: object) -> str:
        return event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _response(self, status: str) -> Json:
        """Without the tools and instructions, which would make each keep-alive tens of KB."""
        fields = self._fields
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.model.id,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "tools": [],
            "tool_choice": fields.tool_choice,
            "parallel_tool_calls": fields.parallel_tool_calls,
            "temperature": fields.temperature,
            "top_p": fields.top_p,
            "max_output_tokens": fields.max_output_tokens,
            "metadata": fields.metadata,
            "store": False,
        }

    def _text_step(self, step: Step, place: Json) -> str:
        block, kind = step.block, _TEXTS[step.block.kind]
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        if step.action == "open":
            return self._event("content_part.added", **place, part=_part(block, ""))
        if step.action == "grow":
            return self._event(f"{kind}.delta", **place, delta=step.text, **scores)
        done = self._event(f"{kind}.done", **place, text=block.text, **scores)
        return done + self._event("content_part.done", **place, part=_part(block, block.text))

    def _call_step(self, step: Step, place: Json) -> str:
        block = step.block
        custom = block.name in self._tools and self._tools[block.name].custom
        if step.action == "grow" and not custom:
            return self._event("function_call_arguments.delta", **place, delta=step.text)
        if step.action != "close" or block.cut_off:
            return ""
        item = self._item(block)
        if custom:
            grown = self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            return grown + self._event("custom_tool_call_input.done", **place, input=item["input"])
        return self._event(
            "function_call_arguments.done", **place, name=item["name"], arguments=block.text
        )

    def _item(self, block: Block, *, begun: bool = False) -> Json:
        cut = block.cut_off or (
            block.kind != "call"
            and self.reply.finish == "length"
            and block is self.reply.blocks[-1]
        )
        status = "in_progress" if begun else "incomplete" if cut else "completed"
        item: Json = {"id": _item_id(block), "status": status}
        if block.kind != "call":
            item["content"] = [] if begun else [_part(block, block.text)]
            if block.kind == "reasoning":
                return item | {"type": "reasoning", "summary": []}
            return item | {"type": "message", "role": "assistant"}
        declared = self._tools.get(block.name)
        text = "" if begun else block.text
        item |= {"call_id": f"call_{block.id}", "name": declared.name if declared else block.name}
        if declared and declared.namespace:
            item["namespace"] = declared.namespace
        if declared and declared.custom:
            raw = arguments_of(ToolCall(block.id, block.name, text)).get("input")
            return item | {"type": "custom_tool_call", "input": content.string(raw)}
        return item | {"type": "function_call", "arguments": text}


def _item_id(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block, text: str) -> Json:
    part = {"type": _TEXTS[block.kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
