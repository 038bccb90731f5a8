"""Ollama's `/api/chat` and `/api/generate`."""

import math
import re
import time
from abc import abstractmethod
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, StrictInt

from mag.chat import Conversation, Message, ToolCall
from mag.chat.infill import Gap
from mag.chat.templates.traits import EFFORTS
from mag.server.api import content
from mag.server.api.content import mapping, string
from mag.server.api.dialect import Dialect, Fields, Objects, Source, Strings
from mag.server.api.fields import Api
from mag.server.api.images import with_marks
from mag.server.api.logprobs import token_logprobs
from mag.server.api.tools import function_tool, written_arguments
from mag.server.body import check_entries
from mag.server.errors import ApiError, Json, to_json
from mag.server.reply import Block, Step

_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = re.compile(rf"([0-9]+\.?[0-9]*|\.[0-9]+)({'|'.join(_UNITS)})")
_BARE_TEMPLATE = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")


def _seconds(value: object) -> float:
    """A number of seconds, or a duration as Go writes it. Below zero means for ever."""
    if isinstance(value, str) and len(value) <= 64:
        sign, spans = (value[0], value[1:]) if value.startswith(("+", "-")) else ("", value)
        if re.fullmatch("[0-9]+", spans):
            spans += "s"
        if spans and not _SPAN.sub("", spans):
            total = sum(float(number) * _UNITS[unit] for number, unit in _SPAN.findall(spans))
            value = -total if sign == "-" else total
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError('give seconds, or a duration such as "1h30m"')
    return float(value) if 0 <= value < 1e10 else math.inf


def _think(value: object) -> object:
    if not (isinstance(value, bool) or value in ("none", *EFFORTS)):
        raise ValueError(f"give true, false or one of {', '.join(EFFORTS)}")
    return value


class OllamaTarget(BaseModel):
    """A request's model, and how long that is to stay loaded after it."""

    model: str = ""
    keep_alive: Annotated[float, BeforeValidator(_seconds)] | None = None  # seconds


class _Fields(Fields):
    stream: bool = True
    system: str = ""
    think: Annotated[Any, BeforeValidator(_think)] = None
    logprobs: bool = False

    @classmethod
    def read(cls, body: Json, api: Api) -> Self:
        """`options` are fields like any other, so the one table says what each does."""
        if not isinstance(options := body.get("options") or {}, dict):
            raise ApiError(400, "options: give an object", "options")
        check_entries("options", options)
        given = {name: value for name, value in body.items() if value is not None}
        options = {name: value for name, value in options.items() if name != "model"}
        return super().read(options | given, api)

    def conversation(self, history: list[Message], **options: Any) -> Conversation:
        if self.system and not any(message.role == "system" for message in history[:1]):
            history = [Message("system", self.system), *history]
        effort = self.think if isinstance(self.think, str) else None
        thinking = effort not in ("none", "minimal") if effort else self.think
        return super().conversation(history, thinking=thinking, effort=effort, **options)


class _ChatFields(_Fields):
    messages: list[Any]
    tools: Objects = Field(default_factory=list)


class _GenerateFields(_Fields):
    prompt: str = ""
    suffix: str = ""
    images: Strings = Field(default_factory=list)
    raw: bool = False
    template: str = ""
    context: Annotated[list[StrictInt], Field(fail_fast=True)] = Field(default_factory=list)


class Ollama(Dialect):
    """What both routes share: a stream is lines of JSON, each shaped like the whole reply."""

    stream_type = "application/x-ndjson"
    inputs: tuple[str, ...]  # a request with none of these only loads or unloads its model

    def __init__(self) -> None:
        self._began = time.monotonic()

    @staticmethod
    @abstractmethod
    def said(text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        """The part of a line that holds the model's words."""

    @classmethod
    def notice(cls, model: str, reason: str) -> Json:
        """The answer to a request without input."""
        return _envelope(model) | cls.said() | {"done": True, "done_reason": reason}

    def opening(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return _line(self._part(self.said()))

    def step(self, step: Step) -> str:
        block = step.block
        if block.kind == "call":  # it goes whole, and one that is cut off would be run
            whole = step.action == "close" and not block.cut_off
            return _line(self._part(self.said(calls=[_call(block)]))) if whole else ""
        if not step.text:
            return ""
        said = self.said(step.text) if block.kind == "text" else self.said(thinking=step.text)
        return _line(self._part(said))

    def closing(self) -> str:
        return _line(self._part(self.said()) | self._end())

    def failure(self, error: ApiError) -> str:
        return _line(error.for_ollama())

    def whole(self) -> Json:
        reply = self.reply
        calls = [_call(block) for block in reply.calls if not block.cut_off]
        said = self.said(reply.text("text"), reply.text("reasoning"), calls)
        return self._part(said) | self._end()

    def _part(self, said: Json) -> Json:
        part = _envelope(self.model.id) | said | {"done": False}
        if tokens := self.take_scored():
            part["logprobs"] = [token_logprobs(token, self.model.tokenizer) for token in tokens]
        return part

    def _end(self) -> Json:
        reply, counts = self.reply, self.reply.usage
        prefill, decode = nanoseconds(reply.prefill_seconds), nanoseconds(reply.decode_seconds)
        total = nanoseconds(time.monotonic() - self._began)
        return {
            "done": True,
            "done_reason": "length" if reply.finish == "length" else "stop",
            "total_duration": total,
            "load_duration": nanoseconds(reply.load_seconds),
            "prompt_eval_count": counts.prompt_tokens,
            "prompt_eval_cached_count": counts.cached_tokens,
            "prompt_eval_duration": prefill,
            "eval_count": counts.output_tokens,
            "eval_duration": decode,
        }


class OllamaChat(Ollama):
    """One request to `/api/chat`."""

    inputs = ("messages",)

    def __init__(self, body: Json) -> None:
        super().__init__()
        fields = _ChatFields.read(body, Api.OLLAMA_CHAT)
        items = content.items(fields.messages)
        last = items[-1] if items else {}
        begun = content.role_of(last) == "assistant" and not last.get("tool_calls")
        items, images = with_marks(items, "messages", continued=begun)
        history = list(map(_message, items))
        reply_start = history.pop().text if begun else ""
        declared = (mapping(entry.get("function")) or entry for entry in fields.tools)
        tools = tuple(function_tool(entry, "parameters") for entry in declared)
        conversation = fields.conversation(
            history, tools=tools, reply_start=reply_start, images=images
        )
        self.ask = fields.ask(conversation, logprobs=fields.logprobs)

    @staticmethod
    def said(text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        message = {"role": "assistant", "content": text}
        return {"message": message | _present(thinking=thinking, tool_calls=calls)}


class OllamaGenerate(Ollama):
    """One request to `/api/generate`."""

    inputs = ("prompt", "suffix", "images")

    def __init__(self, body: Json, *, has_template: bool = True) -> None:
        """A model that has no chat template takes a plain prompt as it is."""
        super().__init__()
        fields = _GenerateFields.read(body, Api.OLLAMA_GENERATE)
        ask = fields.ask(_source(fields, has_template), logprobs=fields.logprobs)
        self.ask = replace(ask, context=tuple(fields.context))
        self.context: list[int] = []  # for the client's next request; set once the reply has ended

    @staticmethod
    def said(text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        return {"response": text} | _present(thinking=thinking)

    def _end(self) -> Json:
        return super()._end() | _present(context=self.context)


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _source(fields: _GenerateFields, has_template: bool) -> Source:
    if fields.template and not _BARE_TEMPLATE.fullmatch(fields.template):
        problem = "mag renders the model's own template: render yours, and send raw: true"
        raise ApiError(400, f"template: {problem}", "template")
    if fields.suffix or fields.raw or fields.template or not has_template:
        for name in ("system", "context", "images"):
            if getattr(fields, name):
                problem = "it needs the model's chat template, which a raw prompt or a suffix lacks"
                raise ApiError(400, f"{name}: {problem}", name)
        return Gap(fields.prompt, fields.suffix) if fields.suffix else fields.prompt
    if fields.context and fields.images:
        raise ApiError(400, "context: it cannot go with images: use /api/chat", "context")
    items, images = with_marks([{"content": fields.prompt, "images": fields.images}], "images")
    return fields.conversation([_message(items[0])], images=images)


def _message(item: Json) -> Message:
    role, text = content.role_of(item), content.text_of(item.get("content"))
    if role == "tool":
        return Message(
            role, text, call_id=string(item.get("tool_call_id") or item.get("tool_name"))
        )
    if role != "assistant":
        return Message(role, text)
    calls = tuple(map(_past, content.objects(item.get("tool_calls"))))
    return Message(role, text, content.text_of(item.get("thinking")), calls)


def _past(call: Json) -> ToolCall:
    function = mapping(call.get("function"))
    name, arguments = string(function.get("name")), string(function.get("arguments"))
    return ToolCall(string(call.get("id")), name, arguments)


def _call(block: Block) -> Json:
    function = {"index": block.call_index, "name": block.name}
    arguments = {"arguments": written_arguments(block)}
    return {"id": f"call_{block.id}", "function": function | arguments}


def _envelope(model: str) -> Json:
    return {"model": model, "created_at": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"}


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _line(value: Json) -> str:
    return to_json(value) + "\n"
