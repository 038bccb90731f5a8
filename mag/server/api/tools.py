"""Reads the tools that a request offers, and the choice among them."""

import json
import logging
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import Literal

from mag.chat import Tool, ToolCall
from mag.chat.conversation import TextGrammar
from mag.chat.templates.history import arguments_of
from mag.server.api.content import mapping, objects, string
from mag.server.errors import ApiError, Json
from mag.server.reply import Block

log = logging.getLogger(__name__)

MAX_NAMESPACE = 256  # characters, which each of its tools repeats
MAX_LOOKUPS = 1 << 20  # references to namespaces, times the tools that each is looked for among

_RAW_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_RUN_IT = "mag runs no tools, so offer a function that the client runs"
# Agents do not offer these as a matter of course, and an answer without them would be a guess.
_REFUSED = {
    "computer": "it works by screenshots, and this model reads only text",
    "browser": "it works by screenshots, and this model reads only text",
    "file_search": _RUN_IT,
    "mcp": _RUN_IT,
    "bash_": "mag does not know this version, so give its input_schema",
    "text_editor_": "mag does not know this version, so give its input_schema",
    "memory_": "mag does not know this version, so give its input_schema",
}


def function_tool(declared: Json, schema_key: str, name: str | None = None) -> Tool:
    name = name or string(declared.get("name"))
    if not name:
        raise ApiError(400, "tools: a function has no name", "tools")
    schema = declared.get(schema_key) or {}
    if not isinstance(schema, dict):
        raise ApiError(400, f"tools: the {schema_key} of {name} must be an object", "tools")
    description = string(declared.get("description"))
    for key, label in (("input_examples", "Examples of input"), ("output_schema", "It returns")):
        if declared.get(key):
            description += f"\n\n{label}: {string(declared[key])}"
    return Tool(name, description, schema, strict=bool(declared.get("strict")))


def custom_tool(declared: Json, name: str | None = None) -> Tool:
    """It takes raw text, which the model writes as its one argument."""
    tool = replace(function_tool(declared, "parameters", name), parameters=_RAW_TEXT)
    form = mapping(declared.get("format"))
    form = mapping(form.get("grammar")) or form
    if not (definition := string(form.get("definition"))):
        return tool
    if form.get("syntax", "lark") not in ("lark", "regex"):
        raise ApiError(400, f"tools: the syntax of {tool.name} must be lark or regex", "tools")
    syntax: Literal["lark", "regex"] = "regex" if form.get("syntax") == "regex" else "lark"
    description = f"{tool.description}\n\nThe input must follow this grammar:\n{definition}"
    return replace(tool, description=description, grammar=TextGrammar(syntax, definition))


def custom_arguments(text: object) -> str:
    return json.dumps({"input": string(text)}, ensure_ascii=False)


def custom_input(call: Block) -> str:
    return string(written_arguments(call).get("input"))


def written_arguments(call: Block) -> Json:
    return arguments_of(ToolCall(call.id, call.name, call.text))


def openai_tool_choice(choice: str | Json, tools: Collection[str], *, parallel: bool) -> Json:
    """A conversation's fields, from the choice as Chat or as Responses writes it."""

    def named(entry: Json) -> list[str]:
        kind = string(entry.get("type")) or "function"
        name = flat_name(mapping(entry.get(kind)) or entry)
        if kind == "namespace":
            return [tool for tool in tools if tool.startswith(f"{name}__")]
        if kind in ("function", "custom"):
            return [name] if name else []
        return [kind] if kind in tools else []

    names: tuple[str, ...] | None = None
    if choice in ("auto", "none", "required"):
        mode = choice
    elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = mapping(choice.get("allowed_tools")) or choice
        entries = objects(allowed.get("tools"))
        namespaces = sum(entry.get("type") == "namespace" for entry in entries)
        check_lookups(namespaces * len(tools), "tool_choice")
        names = tuple(name for entry in entries for name in named(entry))
        mode = "required" if allowed.get("mode") == "required" else "auto"
        if entries and not names:
            raise hosted_choice(entries[0].get("type"))
    elif isinstance(choice, dict) and named(choice):
        mode, names, parallel = "required", tuple(named(choice)), False
    elif isinstance(choice, dict) and choice.get("type") not in (None, "function", "custom"):
        raise hosted_choice(choice["type"])
    else:
        message = "tool_choice: use auto, none, required or a named function"
        raise ApiError(400, message, "tool_choice")
    return {"tool_choice": mode, "allowed_tools": names, "parallel_calls": parallel}


def check_lookups(count: int, param: str) -> None:
    if count > MAX_LOOKUPS:
        problem = f"references to namespaces, times the tools, may be at most {MAX_LOOKUPS:,}"
        raise ApiError(400, f"{param}: {problem}", param)


def hosted_choice(kind: object) -> ApiError:
    message = f"tool_choice: {string(kind)[:60]} is not a tool that the model has: {_RUN_IT}"
    return ApiError(400, message, "tool_choice")


def flat_name(entry: Json) -> str:
    """Models know no namespaces, so a tool in one is shown under a joint name."""
    namespace, name = string(entry.get("namespace")), string(entry.get("name"))
    return f"{namespace}__{name}" if namespace else name


def skip_tool(declared: Json) -> None:
    """For a hosted tool, which would run on its vendor's servers."""
    kind = string(declared.get("type"))[:60]
    for prefix, reason in _REFUSED.items():
        if kind.startswith(prefix):
            raise ApiError(400, f"tools: {kind} is not supported: {reason}", "tools")
    _log_skipped(kind)


@lru_cache(maxsize=64)  # once for each kind, as agents declare them in every request
def _log_skipped(kind: str) -> None:
    log.info("tools of type %r are not shown to the model, since mag cannot run them", kind)
