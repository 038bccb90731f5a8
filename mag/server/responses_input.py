"""Reads the tools and the items of a Responses request."""

import json
from dataclasses import dataclass, replace
from typing import Any

from mag.chat import Message, Tool, ToolCall
from mag.server import content
from mag.server.content import string
from mag.server.errors import Json
from mag.server.tools import flat_name, skip_tool, tool_of

_RAW_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class Declared:
    """A tool as the model sees it, and as the client named it."""

    tool: Tool
    name: str
    namespace: str = ""
    custom: bool = False  # it takes raw text, which the model writes as its one argument


def read_tools(tools: list[Json], namespace: str = "") -> list[Declared]:
    found = []
    for entry in tools:
        kind, name = entry.get("type", "function"), string(entry.get("name"))
        flat = flat_name({"namespace": namespace, "name": name}) if name else None
        if kind == "namespace":
            found += read_tools(content.objects(entry.get("tools")), name)
        elif kind == "function":
            found.append(Declared(tool_of(entry, "parameters", flat), name, namespace))
        elif kind == "custom":
            tool = tool_of(entry, "parameters", flat)
            grammar = string(content.mapping(entry.get("format")).get("definition"))
            rule = f"\n\nThe input must follow this grammar:\n{grammar}" if grammar else ""
            tool = Tool(tool.name, tool.description + rule, _RAW_TEXT)
            found.append(Declared(tool, name, namespace, custom=True))
        else:
            skip_tool(entry)
    return found


def read_items(history: list[Any]) -> list[Message]:
    """The API lists reasoning, text and each call of one reply as items of their own."""
    groups: list[list[Message]] = []
    spoke = called = False  # in the last group
    for new in filter(None, map(_message, content.items(history))):
        anew = new.reasoning or (new.text and spoke and not called)
        if anew or not (groups and groups[-1][0].role == new.role == "assistant"):
            groups.append([])
            spoke = called = False
        groups[-1].append(new)
        spoke, called = spoke or bool(new.text), called or bool(new.calls)
    return [group[0] if len(group) == 1 else _joined(group) for group in groups]


def _joined(group: list[Message]) -> Message:
    calls = tuple(call for message in group for call in message.calls)
    return replace(group[0], text="".join(message.text for message in group), calls=calls)


def _message(item: Json) -> Message | None:
    kind, call_id = string(item.get("type")) or "message", string(item.get("call_id"))
    if kind == "message":
        role = content.role_of(item)
        read = content.system_text if role == "system" else content.text_of
        return Message(role, read(item.get("content")))
    if kind == "reasoning":
        reasoning = content.text_of(item.get("content")) or content.text_of(item.get("summary"))
        return Message("assistant", reasoning=reasoning) if reasoning else None
    if kind == "function_call":
        call = ToolCall(call_id, flat_name(item), string(item.get("arguments")))
        return Message("assistant", calls=(call,))
    if kind == "custom_tool_call":
        arguments = json.dumps({"input": string(item.get("input"))}, ensure_ascii=False)
        return Message("assistant", calls=(ToolCall(call_id, flat_name(item), arguments),))
    if kind.endswith("_output"):
        return Message("tool", content.text_of(item.get("output")), call_id=call_id)
    return None  # the record of a hosted tool, or a reference to what another server stored
