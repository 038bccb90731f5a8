"""Reads what a request lets the model write: its tools, the choice among them, and a schema."""

import logging
from functools import lru_cache

from mag.chat import Tool
from mag.chat.conversation import Schema
from mag.server.content import mapping, objects, string
from mag.server.errors import ApiError, Json

log = logging.getLogger(__name__)


def tool_of(declared: Json, schema_key: str, name: str | None = None) -> Tool:
    name = name or string(declared.get("name"))
    if not name:
        raise ApiError(400, "tools: a function has no name", "tools")
    return Tool(name, string(declared.get("description")), mapping(declared.get(schema_key)))


def output_schema(form: Json, param: str) -> Schema | None:
    """From `response_format`, `text.format` or `output_config.format`."""
    kind = form.get("type", "text")
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise ApiError(400, f"{param}: the type must be text, json_object or json_schema", param)
    schema = mapping(form.get("json_schema")).get("schema", form.get("schema", {"type": "object"}))
    if not isinstance(schema, dict):
        raise ApiError(400, f"{param}: the schema must be an object", param)
    return schema


def openai_tool_choice(choice: str | Json, *, parallel: bool) -> Json:
    """A conversation's fields, from the choice as Chat or as Responses writes it."""

    def name(entry: Json) -> str:
        return flat_name(mapping(entry.get("function") or entry.get("custom")) or entry)

    names: tuple[str, ...] | None = None
    if choice in ("auto", "none", "required"):
        mode = choice
    elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = mapping(choice.get("allowed_tools")) or choice
        names = tuple(filter(None, map(name, objects(allowed.get("tools")))))
        mode = "required" if allowed.get("mode") == "required" else "auto"
    elif isinstance(choice, dict) and name(choice):
        mode, names, parallel = "required", (name(choice),), False
    else:
        message = "tool_choice: use auto, none, required or a named function"
        raise ApiError(400, message, "tool_choice")
    return {"tool_choice": mode, "allowed_tools": names, "parallel_calls": parallel}


def flat_name(entry: Json) -> str:
    """Models know no namespaces, so a tool in one is shown under a joint name."""
    namespace, name = string(entry.get("namespace")), string(entry.get("name"))
    return f"{namespace}__{name}" if namespace else name


def skip_tool(declared: Json) -> None:
    """For a hosted tool, which would run on its vendor's servers."""
    _log_skipped(string(declared.get("type"))[:60])


@lru_cache(maxsize=64)  # once for each kind, as agents declare them in every request
def _log_skipped(kind: str) -> None:
    log.info("tools of type %r are not shown to the model, since mag cannot run them", kind)
