"""OpenAI's Responses."""

from itertools import count
from typing import Any

from pydantic import Field

from mag.chat import Message
from mag.engine import ModelSpec, Token
from mag.server.api import content
from mag.server.api.dialect import Dialect, Fields, Objects, Strings, event
from mag.server.api.fields import Api
from mag.server.api.images import with_marks
from mag.server.api.logprobs import TextLogprobs
from mag.server.api.responses_input import input_items, not_stored, read_items, with_updates
from mag.server.api.responses_tools import call_fields, echoed_choice, echoed_tools, read_tools
from mag.server.api.tools import openai_tool_choice
from mag.server.errors import ApiError, Json
from mag.server.reply import Block, Reply, Step

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXTS = {"reasoning": "reasoning_text", "text": "output_text"}


class _Fields(Fields):
    input: str | list[Any]
    instructions: Any = None
    tools: Objects = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    include: Strings = Field(default_factory=list)
    logprobs: bool = False
    metadata: Json = Field(default_factory=dict)
    store: bool | None = None
    previous_response_id: str = ""


class Responses(Dialect):
    """One request to `/v1/responses`."""

    def __init__(self, body: Json, previous: str | None = None) -> None:
        """`body` has the whole history. That begins with the response `previous`, if any."""
        self._fields = fields = _Fields.read(with_updates(body), Api.RESPONSES)
        if fields.previous_response_id:
            raise not_stored("previous_response_id", fields.previous_response_id)
        self.items = input_items(fields.input)  # as the client sent them: marks end with a process
        self.store, self.stored, self._previous = fields.store, False, previous
        items, images = with_marks(self.items, "input")
        history = [Message("system", content.system_text(fields.instructions)), *read_items(items)]
        self._tools = read_tools(fields.tools, items)
        conversation = fields.conversation(
            history,
            images=images,
            tools=tuple(declared.tool for declared in self._tools.values()),
            **openai_tool_choice(
                fields.tool_choice, self._tools, parallel=fields.parallel_tool_calls
            ),
        )
        scored = fields.logprobs or "message.output_text.logprobs" in fields.include
        self.ask = fields.ask(conversation, logprobs=scored)
        self._choice = echoed_choice(fields.tool_choice, conversation, self._tools)
        self._numbers = count()
        self._sent = 0  # characters of the open block

    def attach(self, model: ModelSpec, *replies: Reply) -> None:
        super().attach(model, *replies)
        self._scores = TextLogprobs(self.reply, model.tokenizer)

    def scored(self, tokens: list[Token], choice: int = 0) -> None:
        super().scored(tokens, choice)
        self._scores.add(self.take_scored())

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
            "tools": echoed_tools(self._tools),
            "instructions": content.text_of(self._fields.instructions) or None,
            "usage": {
                "input_tokens": counts.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": counts.cached_tokens,
                    "cache_write_tokens": 0,
                },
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
            "tool_choice": self._choice,
            "parallel_tool_calls": fields.parallel_tool_calls,
            "temperature": fields.temperature,
            "top_p": fields.top_p,
            "max_output_tokens": self.ask.max_tokens,
            "metadata": {key: content.string(value) for key, value in fields.metadata.items()},
            "previous_response_id": self._previous,
            "store": self.stored,
        }

    def _text_step(self, step: Step, place: Json) -> str:
        block, kind = step.block, _TEXTS[step.block.kind]
        if step.action == "open":
            self._sent = 0
            return self._event("content_part.added", **place, part=self._part(block, ""))
        if step.action == "grow":
            start, self._sent = self._sent, self._sent + len(step.text)
            scores = self._logprobs(block, start, self._sent)
            return self._event(f"{kind}.delta", **place, delta=step.text, **scores)
        scores = self._logprobs(block, 0, self._sent)
        done = self._event(f"{kind}.done", **place, text=block.text, **scores)
        return done + self._event("content_part.done", **place, part=self._part(block, block.text))

    def _part(self, block: Block, text: str) -> Json:
        part = {"type": _TEXTS[block.kind], "text": text} | self._logprobs(block, 0, len(text))
        return part | {"annotations": []} if block.kind == "text" else part

    def _logprobs(self, block: Block, start: int, end: int) -> Json:
        if block.kind != "text":
            return {}
        wanted = self.ask.logprobs is not None and end > start
        return {"logprobs": self._scores.within(block, start, end) if wanted else []}

    def _call_step(self, step: Step, place: Json) -> str:
        block = step.block
        kind = self._tools[block.name].kind if block.name in self._tools else "function"
        if kind not in ("function", "custom"):
            return ""  # its item carries all of it
        custom = kind == "custom"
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
            item["content"] = [] if begun else [self._part(block, block.text)]
            if block.kind == "reasoning":
                return item | {"type": "reasoning", "summary": []}
            return item | {"type": "message", "role": "assistant"}
        return item | call_fields(block, self._tools.get(block.name), begun=begun)


def _item_id(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"
