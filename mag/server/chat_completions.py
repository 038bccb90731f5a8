"""OpenAI's Chat Completions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from mag.chat import Conversation, Message, ToolCall
from mag.engine import Token
from mag.engine.intake import MAX_LOGPROBS
from mag.server import content
from mag.server.body import validate
from mag.server.dialect import Count, Dialect, Fields, Objects, Strings, data
from mag.server.errors import ApiError, Json
from mag.server.reply import Block, Reply, Step
from mag.server.tools import openai_tool_choice, output_schema, skip_tool, tool_of

DONE = "data: [DONE]\n\n"
FINISH_REASONS = {"stop": "stop", "stop_string": "stop", "calls": "tool_calls", "length": "length"}
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class OpenAiFields(Fields):
    max_tokens: Count | None = None
    stop: str | Strings = ""
    n: Literal[1] = 1
    stream_options: Json = Field(default_factory=dict)


class _Fields(OpenAiFields):
    messages: Annotated[list[Any], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    tools: Objects = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json = Field(default_factory=dict)
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class ChatCompletions(Dialect):
    def __init__(self, body: Json) -> None:
        fields = validate(_Fields, body)
        functions = [tool for tool in fields.tools if _is_shown(tool)]
        conversation = Conversation(
            messages=tuple(map(_message, content.items(fields.messages))),
            tools=tuple(
                tool_of(content.mapping(tool.get("function")) or tool, "parameters")
                for tool in functions
            ),
            schema=output_schema(fields.response_format, "response_format"),
            **openai_tool_choice(fields.tool_choice, parallel=fields.parallel_tool_calls),
            **fields.thinking_options(fields.reasoning_effort, fields.enable_thinking),
        )
        self._with_usage = bool(fields.stream_options.get("include_usage"))
        self.ask = fields.ask(
            conversation,
            fields.max_completion_tokens or fields.max_tokens,
            stop=fields.stop,
            logprobs=fields.top_logprobs if fields.logprobs else None,
        )

    def opening(self) -> str:
        return self._chunk({"role": "assistant", "content": ""})

    def keep_alive(self) -> str:
        return self._chunk({})

    def step(self, step: Step) -> str:
        block = step.block
        if block.kind == "call" and step.action == "open":
            return self._chunk({"tool_calls": [{"index": block.call_index, **_call(block, "")}]})
        if step.action != "grow":
            return ""
        if block.kind == "call":
            call = {"index": block.call_index, "function": {"arguments": step.text}}
            return self._chunk({"tool_calls": [call]})
        return self._chunk({"content" if block.kind == "text" else "reasoning_content": step.text})

    def closing(self) -> str:
        text = self._chunk({}, FINISH_REASONS[self.reply.finish or "stop"])
        if self._with_usage:
            text += data(self._envelope("chat.completion.chunk", []) | {"usage": usage(self.reply)})
        return text + DONE

    def failure(self, error: ApiError) -> str:
        return data(error.for_openai()) + DONE

    def whole(self) -> Json:
        reply = self.reply
        text = reply.text("text") or (None if reply.calls else "")
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning := reply.text("reasoning"):
            message["reasoning_content"] = reasoning
        if reply.calls:
            message["tool_calls"] = [_call(block, block.text) for block in reply.calls]
        choice = self._choice(FINISH_REASONS[reply.finish or "stop"]) | {"message": message}
        return self._envelope("chat.completion", [choice]) | {"usage": usage(reply)}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"chatcmpl-{self.id}",
            "object": kind,
            "created": self.created,
            "model": self.model.id,
            "choices": choices,
        }

    def _choice(self, finish: str | None) -> Json:
        scored = [self._logprobs(token) for token in self.take_scored()]
        asked = scored or (self.ask.logprobs is not None and not self.ask.stream)
        logprobs = {"content": scored, "refusal": None} if asked else None
        return {"index": 0, "logprobs": logprobs, "finish_reason": finish}

    def _chunk(self, delta: Json, finish: str | None = None) -> str:
        choice = self._choice(finish) | {"delta": delta}
        return data(self._envelope("chat.completion.chunk", [choice]))

    def _logprobs(self, token: Token) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            spelt = self.model.tokenizer.token_bytes(token)
            text = spelt.decode(errors="replace")
            return {"token": text, "logprob": finite(logprob), "bytes": list(spelt)}

        top = [entry(*alternative) for alternative in token.alternatives]
        return entry(token.id, token.logprob) | {"top_logprobs": top}


def usage(reply: Reply) -> Json:
    counts = reply.usage
    return {
        "prompt_tokens": counts.prompt_tokens,
        "completion_tokens": counts.output_tokens,
        "total_tokens": counts.prompt_tokens + counts.output_tokens,
        "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }


def finite(logprob: float | None) -> float:
    """JSON has no infinity, and the API writes this figure in its place."""
    return logprob if logprob is not None and logprob > -9999.0 else -9999.0


def _call(block: Block, arguments: str) -> Json:
    function = {"name": block.name, "arguments": arguments}
    return {"id": f"call_{block.id}", "type": "function", "function": function}


def _is_shown(tool: Json) -> bool:
    if tool.get("type") in (None, "function"):
        return True
    skip_tool(tool)
    return False


def _message(item: Json) -> Message:
    role, string = content.role_of(item), content.string
    if role == "system":
        return Message(role, content.system_text(item.get("content")))
    text = content.text_of(item.get("content"))
    if role != "assistant":
        return Message(role, text, call_id=string(item.get("tool_call_id")))
    listed = content.objects(item.get("tool_calls")) or content.objects([item.get("function_call")])
    calls = tuple(
        ToolCall(string(call.get("id")), string(body.get("name")), string(body.get("arguments")))
        for call in listed
        for body in [content.mapping(call.get("function")) or call]
    )
    reasoning = content.text_of(item.get("reasoning_content") or item.get("reasoning"))
    return Message(role, text or string(item.get("refusal")), reasoning, calls)
