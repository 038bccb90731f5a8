"""Reads the tools and the history of a Messages request."""

from collections.abc import Iterator
from dataclasses import replace

from mag.chat import Message, Tool, ToolCall
from mag.server.api import content
from mag.server.api.content import mapping, objects, string
from mag.server.api.tools import function_tool, skip_tool
from mag.server.api.vendor_tools import ANTHROPIC_TOOLS
from mag.server.errors import Json

_TOOL_CHANGES = {"tool_addition": "now", "tool_removal": "no longer"}  # available


def read_tools(entries: list[Json], history: list[Json]) -> tuple[Tool, ...]:
    """After the additions and removals in the history."""
    known = {tool.name: tool for entry in entries if (tool := _tool(entry))}
    removed: set[str] = set()
    for part in (part for item in history for part in objects(item.get("content"))):
        if part.get("type") == "tool_removal":
            removed.add(_changed_tool(part))
        elif part.get("type") == "tool_addition":
            removed.discard(_changed_tool(part))
            definition = mapping(mapping(part.get("tool")).get("definition"))
            if definition and (tool := _tool(definition)):
                known[tool.name] = tool
    return tuple(tool for name, tool in known.items() if name not in removed)


def read_effort(config: Json, history: list[Json]) -> str | None:
    """A system message may change the request's effort from there on."""
    configs = [config, *(mapping(item.get("output_config")) for item in history)]
    return next((string(one["effort"]) for one in reversed(configs) if one.get("effort")), None)


def read_messages(history: list[Json]) -> Iterator[Message]:
    roles = list(map(content.role_of, history))
    last_user = max((i for i, role in enumerate(roles) if role == "user"), default=0)
    for index, item in enumerate(history):
        if index >= last_user or item.get("clear_at") != "next_user_message":
            yield from _messages(item)


def ends_in_reply(history: list[Json]) -> bool:
    """In this API, the reply goes on from a last message that is the assistant's."""
    last = [message for item in history[-1:] for message in _messages(item)][-1:]
    return any(message.role == "assistant" and not message.calls for message in last)


def _tool(entry: Json) -> Tool | None:
    """Tools that Anthropic defines have a type and no schema."""
    if entry.get("defer_loading") and entry.get("name") == "DeferredToolPlaceholder":
        return None  # Claude Code's stand-in for tools that it has not loaded
    if "input_schema" in entry or entry.get("type") in (None, "custom"):
        return function_tool(entry, "input_schema")
    if defined := ANTHROPIC_TOOLS.get(string(entry.get("type"))):
        whole = {"name": defined.name, "description": defined.description} | entry
        return replace(function_tool(whole, "input_schema"), parameters=defined.parameters)
    skip_tool(entry)
    return None


def _changed_tool(part: Json) -> str:
    tool = mapping(part.get("tool"))
    return string((mapping(tool.get("definition")) or tool).get("name"))


def _messages(item: Json) -> Iterator[Message]:
    role, parts = content.role_of(item), item.get("content")
    plain: list[object] = []
    reasoning, calls, results = [], [], 0
    for given in parts if isinstance(parts, list) else [parts]:
        part = mapping(given)
        kind = string(part.get("type"))
        if kind == "tool_result":
            results += 1
            text = content.text_of(part.get("content"))
            said = text.lstrip().lower().startswith(("error", "<tool_use_error>"))
            text = f"Error: {text}" if part.get("is_error") and not said else text
            yield Message("tool", text, call_id=string(part.get("tool_use_id")))
        elif kind in ("thinking", "redacted_thinking"):
            reasoning.append(part.get("thinking"))
        elif kind == "tool_use" and role == "assistant":
            name, arguments = string(part.get("name")), string(part.get("input"))
            calls.append(ToolCall(string(part.get("id")), name, arguments))
        elif kind in _TOOL_CHANGES:
            plain.append(f"The tool {_changed_tool(part)} is {_TOOL_CHANGES[kind]} available.")
        else:
            plain.append(given)
    if role == "system":
        if text := content.system_text(plain):
            yield Message(role, text)
    elif role == "assistant":
        yield Message(role, content.text_of(plain), content.text_of(reasoning), tuple(calls))
    elif (text := content.text_of(plain)) or not results:
        yield Message(role, text)
