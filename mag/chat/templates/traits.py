"""What a template can render and how its model writes, found by rendering small conversations."""

import json
from dataclasses import dataclass
from typing import Any

from mag.chat.calls import (
    GEMMA,
    GLM,
    GLM_LINES,
    HARMONY,
    JSON,
    JSON_LIST,
    MINIMAX,
    MISTRAL,
    PYTHON,
    XML,
    CallSyntax,
    harmony,
)
from mag.chat.templates.sandbox import TemplateError, TemplateLimitError
from mag.chat.templates.template import Template
from mag.formats.tokenizer import Tokenizer


@dataclass(frozen=True)
class Thinking:
    """The markers around a model's reasoning."""

    opener: str
    closer: str


@dataclass(frozen=True)
class Traits:
    """What a chat template can render, and how its model writes calls and reasoning."""

    syntax: CallSyntax
    thinking: Thinking | None
    shows_tools: bool
    shows_calls: bool
    shows_results: bool
    teaches_calls: bool  # by showing past ones, or in words that a client's system text leaves
    arguments_as_text: bool
    first_system: bool
    late_system: bool
    repeated_roles: bool
    takes_turns: bool  # calls and results aside, the user and the assistant must alternate
    image_roles: tuple[str, ...]  # in whose messages it shows images
    efforts: tuple[str, ...]  # those that it accepts, if it reads `reasoning_effort`
    turn_token: int | None  # the special token that opens a message
    user_header: str  # the text after that token
    reply_header: str


EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_EFFORTS = ("low", "medium", "high")  # its template prints any word
_THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("<|channel>thought\n", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
)
_SIGNS = (  # how each syntax writes the probe's call, with its line breaks or without them
    (GLM_LINES, "<tool_call>probe_call\n<arg_key>"),
    (GLM, "<tool_call>probe_call<arg_key>"),
    (MINIMAX, '<minimax:tool_call><invoke name="probe_call">'),
    (MISTRAL, "[TOOL_CALLS]probe_call[ARGS]"),
    (HARMONY, "to=functions.probe_call<|channel|>"),
    (HARMONY, "<|channel|>commentary to=functions.probe_call"),
    (XML, "<function=probe_call>"),
    (GEMMA, "<|tool_call>call:probe_call{"),
    (PYTHON, "<|tool_call_start|>[probe_call("),
    (JSON_LIST, '<|tool_call|>[{"name": "probe_call"'),
    (JSON, '<tool_call>{"name": "probe_call"'),
)
_SYSTEM = {"role": "system", "content": "probe_system"}
_USER = {"role": "user", "content": "probe_user"}
_REPLY = {"role": "assistant", "content": "probe_reply"}
_RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": "probe1234"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"probe_key": {"type": "string"}}},
    },
}


def find_traits(template: Template, tokenizer: Tokenizer) -> Traits:
    def attempt(*messages: dict[str, Any], **variables: Any) -> str:
        try:
            return template.render(messages=list(messages), add_generation_prompt=True, **variables)
        except TemplateLimitError:
            raise
        except TemplateError:
            return ""

    def with_call(
        arguments: object, *later: dict[str, Any], result: dict[str, Any] = _RESULT
    ) -> str:
        function = {"name": "probe_call", "arguments": arguments}
        call = {"id": "probe1234", "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        return attempt(_USER, reply, result, *later, tools=[_TOOL])

    def shows_image(role: str) -> bool:
        def with_parts(*parts: dict[str, str]) -> str:
            content = {"content": [{"type": "text", "text": "probe_part"}, *parts]}
            if role == "user":
                return attempt(_USER | content)
            return with_call(accepted, result=_RESULT | content)

        without, shown = with_parts(), with_parts({"type": "image", "id": "probe_image"})
        more_tokens = len(template.segments(shown)) > len(template.segments(without))
        dumped = "probe_image" in shown  # as data, whose quotes may be tokens too
        return "probe_part" in shown and more_tokens and not dumped

    if "probe_user" not in attempt(_USER):
        template.takes_parts = True
        template.takes_parts = "probe_user" in attempt(_USER)
    arguments = {"probe_key": "probe_value"}
    called = with_call(arguments)
    as_text = "probe_value" not in called or repr(arguments) in called
    accepted = json.dumps(arguments) if as_text else arguments
    if as_text:
        called = with_call(accepted)
    greeting = template.render(messages=[_USER], add_generation_prompt=True)
    template.learn_assembled(greeting + attempt(_SYSTEM, _USER, _REPLY, _USER) + called)

    written = template.plain(called)
    written += written.replace("\n", "")
    syntax = next((syntax for syntax, sign in _SIGNS if sign in written), None)
    shows_calls = syntax is not None
    shows_tools = "probe_tool" in attempt(_USER, tools=[_TOOL])
    if syntax is None and shows_tools and "probe_call" not in called:
        # It drops past calls, so only its wording or its tokens tell what the model writes.
        if "<|tool_call|>" in template.source:
            syntax = JSON_LIST
        elif JSON.opener in template.source and '"arguments' in template.source.replace("\\", ""):
            syntax = JSON
        elif PYTHON.opener in tokenizer.special or "List of tools: [" in template.source:
            syntax = PYTHON

    explained = template.plain(attempt(_SYSTEM, _USER, tools=[_TOOL]))
    late = attempt(_USER, _REPLY, _SYSTEM, _USER)
    token, user_header, reply_header = _headers(template)
    efforts: tuple[str, ...] = EFFORTS if "reasoning_effort" in template.source else ()
    thinking = next((t for t in _THINKING if t.closer in template.source), None)
    if syntax is HARMONY:
        _check_harmony(tokenizer)
        thinking, efforts = Thinking(harmony.opening("analysis"), harmony.END), _HARMONY_EFFORTS
    return Traits(
        syntax=syntax or JSON,
        thinking=thinking,
        shows_tools=shows_tools and syntax is not None,
        shows_calls=shows_calls,
        shows_results="probe_result" in called and syntax is not None,
        teaches_calls=shows_calls or (syntax is not None and syntax.opener in explained),
        arguments_as_text=as_text,
        first_system="probe_system" in attempt(_SYSTEM, _USER),
        late_system=late.find("probe_system") > late.find("probe_reply") >= 0,
        repeated_roles=attempt(_USER, _USER).count("probe_user") == 2,
        takes_turns=bool(called) and not with_call(accepted, _USER),
        image_roles=tuple(filter(shows_image, ("user", "tool"))),
        efforts=tuple(effort for effort in efforts if attempt(_USER, reasoning_effort=effort)),
        turn_token=token,
        user_header=user_header,
        reply_header=reply_header,
    )


def _check_harmony(tokenizer: Tokenizer) -> None:
    for text in (harmony.START, harmony.CHANNEL, harmony.MESSAGE, harmony.END):
        if text not in tokenizer.special:
            raise TemplateError(f"it writes Harmony, but the tokenizer has no token {text}")


def _headers(template: Template) -> tuple[int | None, str, str]:
    """The token that opens the reply's header, and the role names that follow it."""
    before = template.render(messages=[_USER], add_generation_prompt=False)
    after = template.render(messages=[_USER], add_generation_prompt=True)
    header = template.segments(after.removeprefix(before)) if after.startswith(before) else []
    if not header or not isinstance(token := header[0], int):
        return None, "", ""
    opening = template.segments(before.partition("probe_user")[0])
    users = opening[len(opening) - opening[::-1].index(token) :] if token in opening else []
    user, reply = (next(iter(rest), "") for rest in (users, header[1:]))
    return token, user if isinstance(user, str) else "", reply if isinstance(reply, str) else ""
