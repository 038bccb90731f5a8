"""Says in which part of a conversation a prompt leaves an earlier one."""

import bisect
import math
from itertools import zip_longest

from mag.engine.request import PromptOutline, Request

_NOUNS = {"system": "system message", "user": "user message", "tool": "tool result"}
FIRST_QUESTION = "in user message 1"


def message_at(starts: tuple[int, ...], position: int) -> int | None:
    """An index into `starts`."""
    return max(0, bisect.bisect(starts, position) - 1) if starts else None


def in_reply(request: Request, earlier: PromptOutline | None, position: int) -> bool:
    """Whether the position lies in a reply in both prompts."""
    outline, starts = request.outline, request.message_starts
    if not (outline and earlier) or (index := bisect.bisect(starts, position) - 1) < 0:
        return False
    return starts[index] in outline.reply_starts & earlier.reply_starts


def place(request: Request, earlier: PromptOutline | None, position: int) -> str:
    """Such as "in the system message", or empty where that cannot be known for certain.

    Templates merge, move and rewrite messages, so a position alone does not name one. A template
    rewrites only replies and its own opening. Elsewhere, the first message that changed is the one.
    """
    images = request.images.images if request.images else ()
    if any(image.start <= position < image.end for image in images):
        return "in an image"
    if not ((outline := request.outline) and earlier):
        return ""
    if in_reply(request, earlier, position):
        return "in an earlier reply"
    system, tools = outline.system != earlier.system, outline.tools != earlier.tools
    if (system or tools) and position < min(outline.reply_starts, default=math.inf):
        parts = ["the system message"] * system + ["the tools"] * tools
        return f"in {' or '.join(parts)}"
    if outline.first_question is None:
        return ""
    changed = _first_change(outline, earlier) if position >= outline.first_question else None
    return "in the template's own text" if changed is None else changed


def _first_change(outline: PromptOutline, earlier: PromptOutline) -> str | None:
    counts = dict.fromkeys(_NOUNS, 0) | {"system": int(outline.system is not None)}
    for new, old in zip_longest(outline.messages, earlier.messages):
        if new is None or new.role == "assistant":
            if old and old.role != "assistant":
                return "where a message was taken out"
            continue
        counts[new.role] += 1
        if new != old:
            return f"in {_NOUNS[new.role]} {counts[new.role]}"
    return None
