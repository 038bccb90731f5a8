"""Reading JSON schemas as clients really send them: any part may be missing or malformed."""

import json
import re
from collections.abc import Mapping
from typing import Any

from mag.chat.conversation import Schema

_REFERENCE = re.compile(r'"\$ref": "#([^"]*)')
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def kind_of(value: object) -> str:
    return "null" if value is None else _KINDS.get(type(value), "object")


def resolve(schema: object, root: Schema) -> Schema:
    """Follow references within `root`. What cannot be read allows anything."""
    for _ in range(8):
        if not isinstance(schema, Mapping):
            break
        if isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            schema = parts[0]
        elif isinstance(reference := schema.get("$ref"), str):
            schema = root
            for key in reference.split("/")[1:]:
                schema = schema.get(key) if isinstance(schema, Mapping) else None
        else:
            return schema
    return {}


def referred(schema: Schema, root: Schema) -> Schema | None:
    """The part of `root` that `schema` needs, directly or not. `None` if it refers to nothing."""
    kept: dict[str, dict[str, Any]] = {}
    waiting = [schema]
    while waiting:
        for path in _REFERENCE.findall(json.dumps(waiting.pop())):
            group, name = [*path.split("/"), "", ""][1:3]
            if not isinstance(root.get(group), Mapping) or name not in root[group]:
                return {key: value for key, value in root.items() if key not in ("$id", "$schema")}
            if name not in kept.setdefault(group, {}):
                kept[group][name] = root[group][name]
                waiting.append(root[group][name])
    return kept or None


def options(schema: object, root: Schema) -> list[Schema]:
    """The alternatives of a schema, each with at most one type."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(256):  # references may form a cycle
        if not waiting:
            return found
        option = resolve(waiting.pop(0), root)
        union, kinds = option.get("anyOf") or option.get("oneOf"), option.get("type")
        if isinstance(union, list) and "type" not in option:
            waiting += union
        elif isinstance(kinds, list):
            found += [{**option, "type": kind} for kind in kinds]
        else:
            found.append(option)
    return [{}]


def choices(schema: Schema) -> list[Any] | None:
    """The only values allowed, if the schema lists them."""
    if "const" in schema:
        return [schema["const"]]
    listed = schema.get("enum")
    return listed if isinstance(listed, list) and listed else None


def kinds(schema: object, root: Schema) -> set[str]:
    """The JSON types that a schema allows, with "any" where it does not say."""
    found: set[str] = set()
    for option in options(schema, root):
        if isinstance(kind := option.get("type"), str):
            found.add(kind)
        elif listed := choices(option):
            found.update(map(kind_of, listed))
        else:
            found.add("object" if "properties" in option else "any")
    return found


def properties(schema: Schema) -> Mapping[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def required(schema: Schema) -> set[str]:
    listed = schema.get("required")
    return {key for key in listed if isinstance(key, str)} if isinstance(listed, list) else set()


def most_optional(schema: object) -> int:
    """The largest number of optional properties that any object inside has."""
    if isinstance(schema, Mapping):
        own = len(properties(schema).keys() - required(schema))
        return max(own, most_optional([*schema.values()]))
    return max(map(most_optional, schema), default=0) if isinstance(schema, list) else 0
