"""Turns any history into messages that a given template renders without loss.

An agent resends its history every turn, so nothing here refuses. No message moves past one of the
assistant's either, since that would void the cached prefix.
"""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

import pydantic_core

from mag.chat.bounds import too_deep
from mag.chat.calls import HARMONY, XML
from mag.chat.conversation import Conversation, Message, Tool, ToolCall
from mag.chat.templates.pairing import paired
from mag.chat.templates.template import Template
from mag.chat.templates.traits import Traits
from mag.formats.tokenizer import valid_unicode

_TOOLS_OPENING = "# Tools\n\nYou can call these functions, given as JSON schemas:\n<tools>\n"


def template_inputs(
    conversation: Conversation, template: Template, traits: Traits
) -> dict[str, Any]:
    """The template's `messages`, and its `tools` if it shows any."""
    tools = [template.foreign(_declaration(tool, traits)) for tool in conversation.tools]
    leading = list(takewhile(lambda message: message.role == "system", conversation.messages))
    system = [template.foreign(message.text) for message in leading if message.text]
    documents = conversation.variables.get("documents")
    if documents and "documents" not in template.source:
        listing = json.dumps(template.foreign(documents), ensure_ascii=False)
        system.append(f"# Documents\n\n{listing}")
    if tools and not traits.shows_tools:
        listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        system.append(f"{_TOOLS_OPENING}{listing}\n</tools>")
    if tools and system and not traits.teaches_calls and traits.syntax.instruction:
        system.append(template.own(traits.syntax.instruction))

    messages: list[dict[str, Any]] = []
    if system:
        role = "system" if traits.first_system else "user"
        messages.append({"role": role, "content": "\n\n".join(system)})
    names: dict[str, str] = {}
    merged: dict[int, list[str]] = {}  # further content, by the index of the entry that takes it
    history = paired(conversation.messages[len(leading) :])
    for message in _placed(_single_calls(history) if traits.syntax is HARMONY else history, traits):
        names.update((call.id, call.name) for call in message.calls)
        entry = _entry(message, names, template, traits)
        last = messages[-1] if messages else {}
        as_user = last.get("role") == entry["role"] == "user" and message.role == "tool"
        repeated = last.get("role") == entry["role"] != "tool" and "tool_calls" not in entry
        if as_user or (repeated and not traits.repeated_roles):
            merged.setdefault(len(messages) - 1, []).append(entry["content"])
        else:
            messages.append(entry)
    for index, more in merged.items():
        messages[index]["content"] = "\n\n".join([messages[index]["content"], *more])
    if not any(message["role"] == "user" for message in messages[:2]):
        first = 1 if messages and messages[0]["role"] == "system" else 0
        messages.insert(first, {"role": "user", "content": ""})
    if traits.takes_turns and traits.shows_calls:
        messages = list(_in_turns(messages))
    return {"messages": messages} | ({"tools": tools} if tools and traits.shows_tools else {})


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """As much of an object as the text holds."""
    text = valid_unicode(call.arguments)
    try:
        value = pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        try:
            value = json.loads(text, strict=False)  # raw line breaks, escaped lone surrogates
        except (ValueError, RecursionError):
            value = text.strip()
    if isinstance(value, dict) and not too_deep(value):
        return {key: _finite(item) for key, item in value.items()}
    return {"arguments": text} if value else {}


def _finite(value: Any) -> Any:
    """JSON cannot write NaN or an infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _declaration(tool: Tool, traits: Traits) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    if traits.syntax is HARMONY and isinstance(own := parameters.get("properties"), dict):
        parameters = {**parameters, "properties": {k: _joinable(v) for k, v in own.items()}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _joinable(schema: Any) -> Any:
    """Harmony's template joins the default of a choice to text, and fails on any other type."""
    choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


def _single_calls(messages: Iterable[Message]) -> Iterator[Message]:
    """Harmony's template shows a reply's first call alone, with either its reasoning or its text.

    So each further call becomes a reply of its own, before its result.
    """
    waiting: list[ToolCall] = []
    for message in messages:
        if message.role != "tool":
            yield from (Message("assistant", calls=(call,)) for call in waiting)
            waiting = list(message.calls[1:])
        elif waiting and waiting[0].id == message.call_id:
            yield Message("assistant", calls=(waiting.pop(0),))
        if message.calls:
            thought = "\n\n".join(filter(None, (message.reasoning, message.text)))
            message = Message("assistant", reasoning=thought, calls=message.calls[:1])
        yield message
    yield from (Message("assistant", calls=(call,)) for call in waiting)


def _placed(messages: Iterable[Message], traits: Traits) -> Iterator[Message]:
    """Give each message a role that the template accepts where it stands."""
    last: Message | None = None
    notes: list[str] = []  # to follow its text
    for message in messages:
        if message.role == "system" and not traits.late_system:
            if last and last.role == "tool":
                # As a user's message it would end the tool loop, and drop the loop's reasoning.
                notes.append(f"\n\n<system>\n{message.text}\n</system>")
                continue
            message = replace(message, role="user")
        if last:
            yield replace(last, text=last.text + "".join(notes)) if notes else last
        last, notes = message, []
    if last:
        yield replace(last, text=last.text + "".join(notes))


def _in_turns(messages: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A turn that is missing or empty becomes a space, which puts words in nobody's mouth."""
    due = "user"
    for message in messages:
        if message["role"] in ("user", "assistant") and "tool_calls" not in message:
            if message["role"] != due:
                yield {"role": due, "content": " "}
            due = "assistant" if message["role"] == "user" else "user"
            if due == "user" and not message["content"]:
                message = message | {"content": " "}
        yield message


def _entry(
    message: Message, names: dict[str, str], template: Template, traits: Traits
) -> dict[str, Any]:
    own, foreign = template.own, template.foreign
    entry: dict[str, Any] = {"role": message.role, "content": foreign(message.text)}
    if message.role == "tool" and traits.shows_results:
        entry["tool_call_id"] = foreign(message.call_id)
        if message.call_id in names:
            entry["name"] = foreign(names[message.call_id])
    elif message.role == "tool":
        wrapped = own("<tool_response>\n") + entry["content"] + own("\n</tool_response>")
        entry = {"role": "user", "content": wrapped}
    if message.reasoning:
        entry["reasoning_content"] = entry["thinking"] = foreign(message.reasoning)
    calls = [(foreign(call.name), foreign(arguments_of(call))) for call in message.calls]
    if calls and traits.shows_calls:
        entry["tool_calls"] = [
            {
                "id": foreign(call.id),
                "type": "function",
                "function": {"name": name, "arguments": _as_needed(arguments, traits)},
            }
            for call, (name, arguments) in zip(message.calls, calls, strict=True)
        ]
    elif calls:
        entry["content"] = traits.syntax.write(entry["content"], calls, own)
    return entry


def _as_needed(arguments: dict[str, Any], traits: Traits) -> object:
    if traits.arguments_as_text:
        return json.dumps(arguments, ensure_ascii=False)
    if traits.syntax is XML:  # its templates would print Python's None, which reads as a string
        return {key: "null" if value is None else value for key, value in arguments.items()}
    return arguments
