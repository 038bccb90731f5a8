"""Reads the parts of a history. Whatever is missing, null or odd still gives some text."""

import json
from typing import Any

from mag.chat.conversation import Role
from mag.server.errors import Json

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
