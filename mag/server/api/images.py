"""Takes the images out of a history, in whichever API's form, and leaves marks in its text."""

from typing import Any

from mag.chat.conversation import Attachment, image_mark
from mag.server.api import content
from mag.server.api.content import mapping
from mag.server.body import MAX_CONTAINERS
from mag.server.errors import ApiError, Json

_HOLDERS = ("content", "output", "outputs", "results", "source")  # of further parts


def with_marks(
    history: list[Json], param: str, *, continued: bool = False
) -> tuple[list[Json], dict[str, Attachment]]:
    """Other media are refused in the user's question. What a model wrote holds no images.

    `continued`: the last item is the start of the reply.
    """
    listed = (item.get("images") for item in history)
    if sum(len(each) for each in listed if isinstance(each, list)) > MAX_CONTAINERS:
        raise ApiError(400, f"{param}: at most {MAX_CONTAINERS:,} entries in images", param)
    end = len(history) - continued
    question, found = content.question(history[:end]), dict[str, Attachment]()

    def marked(value: Any, asked: bool) -> Any:
        if isinstance(value, list):
            return [marked(each, asked) for each in value]
        if not isinstance(value, dict):
            return value
        if content.medium(value) != "image":
            return within(value, asked)
        mark = image_mark(source := _source(value))
        if asked or mark not in found:
            found[mark] = Attachment(source, param, asked)
        return {"type": "text", "text": mark}

    def within(holder: Json, asked: bool) -> Json:
        return holder | {key: marked(holder[key], asked) for key in _HOLDERS if key in holder}

    result = []
    for item in history:
        own = _with_listed_images(item)
        spoken = content.role_of(item) == "assistant" or item.get("type") == "reasoning"
        result.append(own if spoken else within(own, item is question))
    content.refuse_new_media(result[:end], param)
    return result, found


def _with_listed_images(item: Json) -> Json:
    """Ollama's clients list a message's images beside its text, which they come before."""
    if not (listed := item.get("images")):
        return item
    sources = listed if isinstance(listed, list) else [listed]
    text = item.get("content")
    parts = [{"type": "image", "data": source} for source in sources]
    return item | {"content": parts + (text if isinstance(text, list) else [text]), "images": None}


def _source(part: Json) -> str:
    """A data URL, base64 or an address. Nothing if it only names a file."""
    holders = (part, mapping(part.get("image_url")), mapping(part.get("source")))
    values = (
        holder.get(key) for holder in holders for key in ("image_url", "url", "data", "image")
    )
    return next((value for value in values if isinstance(value, str) and value), "")
