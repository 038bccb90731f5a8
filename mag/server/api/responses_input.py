"""Reads the items of a Responses request."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mag.chat import Message, ToolCall
from mag.formats.files import quoted
from mag.server.api import content
from mag.server.api.content import mapping, string
from mag.server.api.tools import custom_arguments, flat_name
from mag.server.api.vendor_tools import OPENAI_TOOLS
from mag.server.errors import ApiError, Json

_ARGUMENTS = ("arguments", "action", "operation", "queries", "code")  # by the kind of call
_RESULTS = ("output", "outputs", "results", "error")


def input_items(given: str | list[Any]) -> list[Json]:
    return content.items([given] if isinstance(given, str) else given)


def is_reference(item: Json) -> bool:
    keys = {key for key, value in item.items() if value is not None}
    return item.get("type") == "item_reference" or keys == {"id"}


def not_stored(field: str, name: str) -> ApiError:
    """For a `previous_response_id` or an `item_reference` that means nothing to this caller."""
    cause = "it was never stored, was deleted or has expired"
    fix = "send the whole history, as clients do with store: false"
    message = f"{field}: {quoted(name)} was not found: {cause}. To go on, {fix}"
    if field == "item_reference":
        return ApiError(400, f"input: {message}", "input")
    return ApiError(400, message, field, code="previous_response_not_found")


def listed_item(item: Json) -> Json:
    """As the API returns an input item, where a request may write it more briefly."""
    item = {"status": "completed"} | {k: value for k, value in item.items() if value is not None}
    if (item.get("type") or "message") != "message":
        return item
    spoken = content.role_of(item) == "assistant"
    text: Json = {"type": "output_text", "annotations": []} if spoken else {"type": "input_text"}

    def full(part: object) -> Json:
        if not isinstance(part, dict):
            return text | {"text": string(part)}
        defaults = {"input_image": {"detail": "auto"}, "output_text": {"annotations": []}}
        return mapping(defaults.get(string(part.get("type")))) | part

    given = item.get("content", [])
    parts = list(map(full, given if isinstance(given, list) else [given]))
    return {"role": "user"} | item | {"type": "message", "content": parts}


def with_updates(body: Json) -> Json:
    """The request with the effort and the format that its history last set."""
    updates: dict[str, Json] = {"reasoning": {}, "text": {}}
    for item in content.objects(body.get("input")):
        if item.get("type") == "configuration_update":
            for name, update in updates.items():
                update |= mapping(item.get(name))
    return body | {name: mapping(body.get(name)) | new for name, new in updates.items() if new}


def read_items(history: list[Json]) -> list[Message]:
    """The API lists reasoning, text and each call of one reply as items of their own."""
    if history and history[-1].get("type") == "compaction_trigger":
        problem = "mag never shortens a history, so compact it in the client"
        raise ApiError(400, f"input: compaction_trigger: {problem}", "input")
    groups: list[list[Message]] = []
    spoke = called = False  # in the last group
    for new in (message for item in history for message in _messages(item)):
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


def _messages(item: Json) -> Iterator[Message]:
    kind = string(item.get("type")) or "message"
    call_id = string(item.get("call_id") or item.get("id"))
    if is_reference(item):  # a stored one has been put in its place by now
        raise not_stored("item_reference", string(item.get("id")))
    if kind == "message":
        role = content.role_of(item)
        read = content.system_text if role == "system" else content.text_of
        yield Message(role, read(item.get("content")))
    elif kind == "reasoning":
        if reasoning := content.text_of(item.get("content")) or content.text_of(
            item.get("summary")
        ):
            yield Message("assistant", reasoning=reasoning)
    elif kind == "custom_tool_call":
        call = ToolCall(call_id, flat_name(item), custom_arguments(item.get("input")))
        yield Message("assistant", calls=(call,))
    elif kind.endswith("_call"):
        yield from _call(item, kind.removesuffix("_call"), call_id)
    elif kind.endswith("_output"):
        yield Message("tool", _result(item), call_id=call_id)
    elif kind == "current_time_reminder":
        yield Message("system", f"The time is now {string(item.get('current_time'))}.")
    elif kind == "compaction":
        yield Message("user", "[earlier messages omitted: another server compacted them]")


def _call(item: Json, tool: str, call_id: str) -> Iterator[Message]:
    """A hosted tool's record has its result in it, or else nothing that the model could use."""
    result = next((item[key] for key in _RESULTS if item.get(key)), None)
    if result is None and tool != "function" and "call_id" not in item:
        return
    key = next((key for key in _ARGUMENTS if key in item), "arguments")
    arguments = item.get(key)
    if key != "arguments" and not isinstance(arguments, dict):
        arguments = {key: arguments}
    elif tool in OPENAI_TOOLS:  # clients reorder these, and add nulls
        given, names = mapping(arguments), OPENAI_TOOLS[tool].parameters["properties"]
        arguments = {name: given[name] for name in names if given.get(name) is not None}
    call = ToolCall(call_id, flat_name(item) or tool, string(arguments))
    yield Message("assistant", calls=(call,))
    if result is not None:
        yield Message("tool", content.text_of(result), call_id=call_id)


def _result(item: Json) -> str:
    if item.get("type") == "tool_search_output":
        names = ", ".join(string(tool.get("name")) for tool in content.objects(item.get("tools")))
        return f"These tools are now available: {names}" if names else "No tools were found."
    text = content.text_of(item.get("output"))
    if item.get("type") == "apply_patch_call_output":
        return content.text_of([item.get("status"), text])
    return text
