"""Reads the parts of a history. Whatever is missing, null or odd still gives some text."""

import json
from typing import Any

from mag.chat.conversation import Role
from mag.server.errors import ApiError, Json

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}
_MEDIA = {  # by a word in a part's type
    **{"image": "image", "screenshot": "image", "audio": "audio", "video": "video"},
    **{"file": "file", "document": "file", "upload": "file"},
}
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
    if other := medium(content):
        return f"[{other} omitted: this model reads only text]"
    for key in ("text", "refusal"):
        if key in content or kind.endswith(key):
            return string(content.get(key))
    if kind in ("document", "search_result"):
        source = content.get("source")
        origin = source if isinstance(source, str) else None
        body = (
            content.get("content") or mapping(source).get("data") or mapping(source).get("content")
        )
        return text_of([content.get("title"), origin, content.get("context"), body])
    if kind == "tool_reference":
        return f"The tool {string(content.get('tool_name'))} is now available."
    return text_of(content["content"]) if "content" in content else string(content or None)


def question(history: list[Json]) -> Json | None:
    """The user's last message, unless it is where an agent puts the images of a tool's result."""
    spoken = [item for item in history if role_of(item) != "system" and not _is_setting(item)]
    if not spoken or role_of(last := spoken[-1]) != "user":
        return None
    results = any(_is_result(one) for item in spoken[-2:] for one in (item, *_parts(item)))
    return None if results else last


def refuse_new_media(history: list[Json], param: str) -> None:
    """The user's question is about what the model cannot read, so any answer would be made up.

    In older messages and from tools, media stay a note: the client resends those for good.
    """
    if other := next(filter(None, map(medium, _parts(question(history) or {}))), None):
        problem = f"mag cannot read the {other} in the last message"
        raise ApiError(400, f"{param}: {problem}: send the message without it", param)


def _parts(item: Json) -> list[Json]:
    content = item.get("content")
    return objects(content if isinstance(content, list) else [content])


def _is_result(entry: Json) -> bool:
    kind = string(entry.get("type"))
    return role_of(entry) == "tool" or kind == "tool_result" or kind.endswith("_output")


def _is_setting(item: Json) -> bool:
    return item.get("type") in ("configuration_update", "current_time_reminder")


def medium(part: Json) -> str | None:
    """What a part holds, if that is not text."""
    if isinstance(part.get("text"), str) and part["text"]:
        return None
    if mapping(part.get("source")).get("type") in ("text", "content"):
        return None
    kind = string(part.get("type")) or " ".join(part.keys() & {"image_url", "input_audio", "file"})
    return next((name for word, name in _MEDIA.items() if word in kind), None)


def system_text(content: object) -> str:
    """Without Claude Code's billing line, whose changing value would void the whole prefix."""
    text = text_of(content)
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING) else text
