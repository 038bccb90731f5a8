"""Reads the parts of a history. Whatever is missing, null or odd still gives some text."""

import json
import logging
from functools import lru_cache
from typing import Any

from mag.chat import Tool
from mag.chat.conversation import Role, Schema
from mag.server.errors import ApiError, Json

log = logging.getLogger(__name__)

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}
_MEDIA = {"image": "image", "audio": "audio", "video": "video", "file": "file", "document": "file"}
_BILLING = "x-anthropic-billing-header:"


def role_of(item: Json) -> Role:
    return _ROLES.get(string(item.get("role")).lower(), "user")


def string(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def items(history: list[Any]) -> list[Json]:
    """A bare string in place of a message is the user's."""
    return [i if isinstance(i, dict) else {"content": i} for i in history if i is not None]


def text_of(content: object) -> str:
    """A string, and a list of parts that says the same, give the same text."""
    if isinstance(content, list):
        return "\n".join(text for part in content if (text := text_of(part)))
    if not isinstance(content, dict):
        return string(content)
    kind = string(content.get("type"))
    for key in ("text", "refusal"):
        if key in content or kind.endswith(key):
            return string(content.get(key))
    source = mapping(content.get("source"))
    if source.get("type") in ("text", "content"):
        return text_of(source.get("data") or source.get("content"))
    for word, name in _MEDIA.items():
        if word in kind:
            return f"[{name} omitted: this model reads only text]"
    if kind == "tool_reference":
        return f"The tool {string(content.get('tool_name'))} is now available."
    return text_of(content["content"]) if "content" in content else string(content or None)


def system_text(content: object) -> str:
    """Without Claude Code's billing line, whose changing value would void the whole prefix."""
    text = text_of(content)
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING) else text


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
