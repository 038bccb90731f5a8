"""The tools of a Responses request: as the model sees them, and as the client gets them back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from mag.chat import Conversation, Tool
from mag.server.api.content import mapping, objects, string
from mag.server.api.tools import (
    MAX_NAMESPACE,
    check_lookups,
    custom_input,
    custom_tool,
    flat_name,
    function_tool,
    skip_tool,
    written_arguments,
)
from mag.server.api.vendor_tools import OPENAI_TOOLS
from mag.server.errors import ApiError, Json
from mag.server.reply import Block


@dataclass(frozen=True)
class Declared:
    """A tool as the model sees it, and as the client named it."""

    tool: Tool
    kind: str  # its type in the API
    name: str = ""
    namespace: str = ""


def read_tools(entries: list[Json], history: list[Json]) -> dict[str, Declared]:
    """By the name that the model sees, after the changes that items of the history make."""
    known: dict[str, Declared] = {}
    offered: dict[str, Declared] = {}
    lookups = 0

    def referred(reference: Json) -> list[Declared]:
        nonlocal lookups
        lookups += len(known) * (reference.get("type") == "namespace")
        check_lookups(lookups, "tools")
        return _referred(reference, known)

    def add(entries: object) -> None:
        for entry in objects(entries):
            reference = mapping(entry.get("reference"))
            for declared in referred(reference) if reference else _declared(entry):
                known[declared.tool.name] = offered[declared.tool.name] = declared

    add(entries)
    for item in history:
        if item.get("type") in ("additional_tools", "tool_search_output"):
            add(item.get("tools"))
        elif item.get("type") == "configuration_update":
            update = mapping(item.get("tools"))
            if "replace" in update:
                offered.clear()
            for reference in objects(update.get("remove")):
                for declared in referred(reference):
                    offered.pop(declared.tool.name, None)
            add(update.get("replace") or update.get("add"))
    return offered


def call_fields(block: Block, declared: Declared | None, *, begun: bool) -> Json:
    """Those of a call's item. `begun`: as it is before any of its arguments."""
    declared = declared or Declared(Tool(block.name), "function", block.name)
    item: Json = {"type": f"{declared.kind}_call", "call_id": f"call_{block.id}"}
    if declared.name:
        item["name"] = declared.name
    if declared.namespace:
        item["namespace"] = declared.namespace
    if declared.kind == "function":
        return item | {"arguments": "" if begun else block.text}
    if declared.kind == "custom":
        return item | {"type": "custom_tool_call", "input": "" if begun else custom_input(block)}
    arguments = {} if begun or block.cut_off else written_arguments(block)
    if declared.kind == "tool_search":
        return item | {"execution": "client", "arguments": arguments}
    if declared.kind == "shell":
        return item | {"action": {"commands": []} | arguments}
    if declared.kind == "local_shell":
        return item | {"action": {"command": [], "env": {}} | arguments | {"type": "exec"}}
    if block.cut_off:
        item["status"] = "in_progress"  # this kind has no "incomplete"
    return item | {"operation": {"type": "update_file", "path": "", "diff": ""} | arguments}


def echoed_tools(tools: Mapping[str, Declared]) -> list[Json]:
    """Those that the model was offered, in the API's own form however the client wrote them."""
    echoed: list[Json] = []
    namespaces: dict[str, list[Json]] = {}
    for declared in tools.values():
        tool, entry = declared.tool, _reference(declared)
        if declared.name or declared.kind == "tool_search":
            entry["description"] = tool.description
        if declared.kind == "function":
            entry |= {"parameters": tool.parameters, "strict": tool.strict}
        elif declared.kind == "tool_search":
            entry |= {"parameters": tool.parameters, "execution": "client"}
        elif tool.grammar:
            syntax, definition = tool.grammar.syntax, tool.grammar.definition
            entry["format"] = {"type": "grammar", "syntax": syntax, "definition": definition}
        group = namespaces.setdefault(declared.namespace, []) if declared.namespace else echoed
        group.append(entry)
    return echoed + [
        {"type": "namespace", "name": name, "description": "", "tools": members}
        for name, members in namespaces.items()
    ]


def echoed_choice(
    given: str | Json, conversation: Conversation, tools: Mapping[str, Declared]
) -> str | Json:
    mode, names = conversation.tool_choice, conversation.allowed_tools
    if names is None:
        return mode
    allowed = [_reference(tools[name]) for name in names if name in tools]
    if mapping(given).get("type") != "allowed_tools" and len(allowed) == 1 and "name" in allowed[0]:
        return allowed[0]
    return {"type": "allowed_tools", "mode": mode, "tools": allowed}


def _reference(declared: Declared) -> Json:
    return {"type": declared.kind} | ({"name": declared.name} if declared.name else {})


def _referred(reference: Json, known: Mapping[str, Declared]) -> list[Declared]:
    if reference.get("type") == "namespace":
        return [one for one in known.values() if one.namespace == reference.get("name")]
    name = flat_name(reference) or string(reference.get("type"))
    return [known[name]] if name in known else []


def _declared(entry: Json, namespace: str = "") -> Iterator[Declared]:
    kind, name = string(entry.get("type")) or "function", string(entry.get("name"))
    flat = flat_name({"namespace": namespace, "name": name}) if name else None
    on_client = mapping(entry.get("environment")).get("type", "local") == "local"
    if kind == "namespace":
        if len(name) > MAX_NAMESPACE:
            problem = f"a namespace's name has at most {MAX_NAMESPACE} characters"
            raise ApiError(400, f"tools: {problem}", "tools")
        about = string(entry.get("description"))
        for declared in (
            one for tool in objects(entry.get("tools")) for one in _declared(tool, name)
        ):
            description = "\n\n".join(filter(None, (about, declared.tool.description)))
            yield replace(declared, tool=replace(declared.tool, description=description))
            about = ""  # once is enough
    elif kind == "function":
        yield Declared(function_tool(entry, "parameters", flat), kind, name, namespace)
    elif kind == "custom":
        yield Declared(custom_tool(entry, flat), kind, name, namespace)
    elif kind == "tool_search" and entry.get("execution") == "client":
        yield Declared(function_tool(entry, "parameters", kind), kind)
    elif kind in OPENAI_TOOLS and on_client:
        yield Declared(OPENAI_TOOLS[kind], kind)
    else:
        skip_tool(entry)
