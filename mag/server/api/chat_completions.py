"""OpenAI's Chat Completions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from mag.chat import Message, Tool, ToolCall
from mag.server.api import content
from mag.server.api.dialect import Dialect, Fields, Objects, data
from mag.server.api.fields import Api
from mag.server.api.images import with_marks
from mag.server.api.logprobs import token_logprobs
from mag.server.api.tools import (
    custom_arguments,
    custom_input,
    custom_tool,
    function_tool,
    openai_tool_choice,
    skip_tool,
)
from mag.server.errors import ApiError, Json
from mag.server.reply import Block, Finish, Reply, Step

DONE = "data: [DONE]\n\n"
FINISH_REASONS: dict[Finish, Literal["stop", "length", "tool_calls"]] = {
    "stop": "stop",
    "stop_string": "stop",
    "calls": "tool_calls",
    "length": "length",
}


class _Fields(Fields):
    messages: Annotated[list[Any], Field(min_length=1)]
    tools: Objects = Field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    functions: Objects = Field(default_factory=list)
    function_call: str | Json = "auto"
    continue_final_message: bool = False
    logprobs: bool = False
    stream_options: Json = Field(default_factory=dict)


class ChatCompletions(Dialect):
    """One request to `/v1/chat/completions`."""

    def __init__(self, body: Json) -> None:
        fields = _Fields.read(body, Api.CHAT)
        items, images = with_marks(
            content.items(fields.messages), "messages", continued=fields.continue_final_message
        )
        history = list(map(_message, items))
        reply_start = ""
        if fields.continue_final_message:
            if not history or history[-1].role != "assistant" or history[-1].calls:
                problem = "the last message must be the assistant's, with no calls"
                raise ApiError(400, f"continue_final_message: {problem}", "continue_final_message")
            reply_start = history.pop().text

        self._custom: set[str] = set()
        tools = [tool for entry in fields.tools if (tool := self._tool(entry))]
        tools += [function_tool(entry, "parameters") for entry in fields.functions]
        # The older form of tools is answered in kind, and that has room for one call.
        self._as_function = bool(fields.functions) and not fields.tools
        choice = openai_tool_choice(
            fields.function_call if fields.tool_choice is None else fields.tool_choice,
            [tool.name for tool in tools],
            parallel=fields.parallel_tool_calls and not self._as_function,
        )
        conversation = fields.conversation(
            history, tools=tuple(tools), reply_start=reply_start, images=images, **choice
        )
        self._with_usage = bool(fields.stream_options.get("include_usage"))
        self.ask = fields.ask(conversation, logprobs=fields.logprobs)

    def opening(self) -> str:
        return "".join(
            self._chunk(one, {"role": "assistant", "content": ""}) for one in self.replies
        )

    def keep_alive(self) -> str:
        return self._chunk(self.unfinished(), {})

    def step(self, step: Step) -> str:
        reply, block = self.replies[step.choice], step.block
        if block.kind == "call":
            delta = self._call_delta(step)
            return self._chunk(reply, delta) if delta else ""
        if step.action != "grow":
            return ""
        key = "content" if block.kind == "text" else "reasoning_content"
        return self._chunk(reply, {key: step.text})

    def ended(self, reply: Reply) -> str:
        return self._chunk(reply, {}, self._finish_reason(reply))

    def closing(self) -> str:
        counts = self._envelope("chat.completion.chunk", []) | {"usage": usage(self)}
        return (data(counts) if self._with_usage else "") + DONE

    def failure(self, error: ApiError) -> str:
        return data(error.for_openai()) + DONE

    def whole(self) -> Json:
        choices = list(map(self._whole_choice, self.replies))
        return self._envelope("chat.completion", choices) | {"usage": usage(self)}

    def _whole_choice(self, reply: Reply) -> Json:
        text = reply.text("text") or (None if reply.calls else "")
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning := reply.text("reasoning"):
            message["reasoning_content"] = reasoning
        if reply.calls and self._as_function:
            message["function_call"] = self._call(reply.calls[0])["function"]
        elif reply.calls:
            message["tool_calls"] = list(map(self._call, reply.calls))
        return self._choice(reply, self._finish_reason(reply)) | {"message": message}

    def _tool(self, entry: Json) -> Tool | None:
        kind = entry.get("type") or "function"
        if kind == "function":
            return function_tool(content.mapping(entry.get(kind)) or entry, "parameters")
        if kind != "custom":
            skip_tool(entry)
            return None
        tool = custom_tool(content.mapping(entry.get(kind)) or entry)
        self._custom.add(tool.name)
        return tool

    def _finish_reason(self, reply: Reply) -> str:
        finish = reply.finish or "stop"
        as_function = finish == "calls" and self._as_function
        return "function_call" if as_function else FINISH_REASONS[finish]

    def _call(self, block: Block) -> Json:
        if block.name in self._custom:
            custom = {"name": block.name, "input": custom_input(block)}
            return {"id": f"call_{block.id}", "type": "custom", "custom": custom}
        function = {"name": block.name, "arguments": block.text}
        return {"id": f"call_{block.id}", "type": "function", "function": function}

    def _call_delta(self, step: Step) -> Json | None:
        block = step.block
        call: Json = {"index": block.call_index}
        if block.name in self._custom:
            if step.action != "close":
                return None
            # Whole, and with no `type`: the official client's chunks allow only "function".
            call |= {"id": f"call_{block.id}", "custom": self._call(block)["custom"]}
        elif step.action == "open":
            function = {"name": block.name, "arguments": ""}
            call |= {"id": f"call_{block.id}", "type": "function", "function": function}
        elif step.action == "grow":
            call["function"] = {"arguments": step.text}
        else:
            return None
        if self._as_function:
            return None if block.call_index else {"function_call": call["function"]}
        return {"tool_calls": [call]}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"chatcmpl-{self.id}",
            "object": kind,
            "created": self.created,
            "model": self.model.id,
            "choices": choices,
        }

    def _choice(self, reply: Reply, finish: str | None) -> Json:
        tokens = self.take_scored(reply.choice)
        scored = [token_logprobs(token, self.model.tokenizer) for token in tokens]
        asked = scored or (self.ask.logprobs is not None and not self.ask.stream)
        logprobs = {"content": scored, "refusal": None} if asked else None
        return {"index": reply.choice, "logprobs": logprobs, "finish_reason": finish}

    def _chunk(self, reply: Reply, delta: Json, finish: str | None = None) -> str:
        choice = self._choice(reply, finish) | {"delta": delta}
        return data(self._envelope("chat.completion.chunk", [choice]))


def usage(dialect: Dialect) -> Json:
    """Over all replies. A prompt counts once, however many it has."""
    replies = dialect.replies
    prompts = [reply.usage for reply in replies[:: dialect.ask.n]]
    read = sum(counts.prompt_tokens for counts in prompts)
    cached = sum(counts.cached_tokens for counts in prompts)
    written = sum(reply.usage.output_tokens for reply in replies)
    thought = sum(reply.reasoning_tokens for reply in replies)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": thought},
    }


def _message(item: Json) -> Message:
    role, string = content.role_of(item), content.string
    if role == "system":
        return Message(role, content.system_text(item.get("content")))
    text, name = content.text_of(item.get("content")), string(item.get("name"))
    if role == "tool":
        return Message(role, text, call_id=string(item.get("tool_call_id")) or name)
    if role == "user":  # templates have no place for the name that tells speakers apart
        return Message(role, f"{name}: {text}" if name else text)
    listed = content.objects(item.get("tool_calls")) or content.objects([item.get("function_call")])
    reasoning = content.text_of(item.get("reasoning_content") or item.get("reasoning"))
    return Message(role, text or string(item.get("refusal")), reasoning, tuple(map(_past, listed)))


def _past(call: Json) -> ToolCall:
    string = content.string
    if custom := content.mapping(call.get("custom")):
        name, arguments = custom.get("name"), custom_arguments(custom.get("input"))
    else:
        function = content.mapping(call.get("function")) or call
        name, arguments = function.get("name"), string(function.get("arguments"))
    return ToolCall(string(call.get("id")), string(name), arguments)
