"""Reads a JSON schema as a list of variants, from which grammars and typed values are made.

What cannot be read, or would take too long to, allows anything. Only that keyword is given up.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from mag.chat.bounds import MAX_DEPTH
from mag.chat.conversation import Schema
from mag.chat.grammar import patterns, probes
from mag.chat.grammar.variants import KINDS, Schemas, SchemaVariant, identity, kind_of, listed

_MOST_ALTERNATIVES = 1024  # from `anyOf` and `oneOf`
_MOST_ROOTS = 256  # variants of a tool's arguments, each of which is asked about each argument
_MOST_CASES = 32  # from conditions, which a grammar has to follow side by side
_STEPS_EACH = 20_000  # for one schema, so that it cannot use up those of the others
_PATTERN_STEPS = 200
_NOTES = {"title", "description", "default", "examples", "$comment", "format", "$schema"}
_APPLIED = {"$ref", "allOf", "anyOf", "oneOf", "title", "description"}
_OPPOSITES = {  # the type that a limit applies to, the limit that breaks it, and how far beyond
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}

_Cases = list[tuple[Schema, ...]]  # any of these, each of which is all of its parts


class SchemaReader:
    """Reads the parts of one schema, in at most so many `steps` of a few microseconds."""

    def __init__(self, root: Schema, steps: int) -> None:
        self.root = root
        self.given_up: set[str] = set()  # keywords
        self._steps, self._floor = steps, 0
        self._checks = steps  # for values, which must not use up the steps for the schema
        self._texts: dict[int, tuple[object, str]] = {}  # by identity, which the object keeps alive
        self._known: dict[frozenset[str], list[SchemaVariant]] = {}

    def key(self, schemas: Schemas) -> frozenset[str]:
        for one in schemas:
            if id(one) not in self._texts:
                self._texts[id(one)] = one, json.dumps(one)
        return frozenset(self._texts[id(one)][1] for one in schemas)

    def arguments(self) -> list[SchemaVariant]:
        """The root, as a tool's arguments."""
        found = [one for one in self.variants((self.root,)) if one.kind == "object"]
        if len(found) > _MOST_ROOTS:
            self.given_up.add("anyOf")
            found = []
        return found or [SchemaVariant("object", (self.root,))]

    def variants(self, schemas: Schemas) -> list[SchemaVariant]:
        if (key := self.key(schemas)) not in self._known:
            self._floor = max(0, self._steps - _STEPS_EACH)
            cases = self._cases(schemas[0] if len(schemas) == 1 else {"allOf": [*schemas]}, ())
            self._known[key] = [
                SchemaVariant(kind, parts) for parts in cases for kind in _kinds(parts)
            ]
        return self._known[key]

    def member(self, variant: SchemaVariant, key: str) -> Schemas:
        return self.members(variant, key, lambda pattern: self._matches(pattern, key))

    def members(
        self, variant: SchemaVariant, key: str | None, fits: Callable[[str], bool]
    ) -> Schemas:
        """What holds for a member. `None` is any undeclared key that `fits` just those patterns."""
        found: list[object] = []
        for part in variant.parts:
            declared, named = mapping(part, "properties"), mapping(part, "patternProperties")
            usable = [pattern for pattern in named if self.usable(pattern, "patternProperties")]
            own = [named[pattern] for pattern in usable if fits(pattern)]
            own += [declared[key]] if key is not None and key in declared else []
            if not own and len(usable) == len(named) and "additionalProperties" in part:
                own = [part["additionalProperties"]]
            found += own
        unknown = "patternProperties" in self.given_up
        return tuple(found) or (() if unknown else variant.schemas("unevaluatedProperties"))

    def usable(self, pattern: str, keyword: str = "pattern") -> bool:
        bounded = keyword == "pattern" or patterns.negatable(pattern)  # other keys must not fit
        if not (usable := bounded and probes.compiles(pattern)):
            self.given_up.add(keyword)
        return usable

    def allows(self, schemas: Schemas, value: object) -> bool:
        return any(self.admits(variant, value) for variant in self.variants(schemas))

    def admits(self, variant: SchemaVariant, value: Any) -> bool:
        """False only if `value` surely does not fit. An integer has no decimal point here."""
        kind = kind_of(value)
        if kind != variant.kind and (kind, variant.kind) != ("integer", "number"):
            return False
        self._checks -= 1
        if self._checks <= 0:
            return True
        if variant.choices is not None and identity(value) not in variant.choices:
            return False
        if variant.excluded and identity(value) in variant.excluded:
            return False
        if kind in ("integer", "number"):
            whole = [step for step in variant.steps if type(step) is type(value) is int]
            return variant.within(value) and not any(value % step for step in whole)
        if kind in ("boolean", "null"):
            return True
        least, most = variant.size({"string": "Length", "array": "Items"}.get(kind, "Properties"))
        if not least <= len(value) <= most:
            return False
        if kind == "string":
            usable = filter(self.usable, variant.all("pattern", str))
            return all(self._matches(pattern, value) for pattern in usable)
        if kind == "array":
            return all(self.allows(variant.item(i), item) for i, item in enumerate(value))
        return all(key in value for key in variant.required) and all(
            self.allows(self.member(variant, key), item) for key, item in value.items()
        )

    def _matches(self, pattern: str, text: str) -> bool:
        self._checks -= _PATTERN_STEPS
        return self._checks <= 0 or probes.matches(f"start: {patterns.searching(pattern)}", text)

    def _cases(self, schema: object, inside: tuple[int, ...]) -> _Cases:
        """`inside`: the identities of the schemas that led here, since references may loop."""
        self._steps -= 1
        if not isinstance(schema, Mapping):
            return [] if schema is False else [()]
        cases: _Cases = [() if schema.keys() <= _APPLIED else (schema,)]
        for keyword, choices in self._applied(schema):
            if id(schema) in inside or len(inside) > MAX_DEPTH or self._steps <= self._floor:
                self.given_up.add(keyword)
                break
            more = [case for one in choices for case in self._cases(one, (*inside, id(schema)))]
            most = _MOST_ALTERNATIVES if keyword.endswith(("Of", "$ref")) else _MOST_CASES
            if min(len(cases), len(more)) > 1 and len(cases) * len(more) > most:
                self.given_up.add(keyword)
            else:
                cases = [(*a, *b) for a in cases for b in more]
                self._steps -= len(cases) + sum(map(len, cases)) // 16
                cases = [*{tuple(map(id, case)): case for case in cases if _kinds(case)}.values()]
        return cases

    def _applied(self, schema: Schema) -> Iterator[tuple[str, Sequence[object]]]:
        """Each keyword that brings in other schemas, with those of which one must hold."""
        if isinstance(schema.get("$ref"), str):
            yield "$ref", [self._target(schema["$ref"])]
        for one in _list(schema, "allOf"):
            yield "allOf", [one]
        if options := _list(schema, "anyOf"):
            yield "anyOf", options
        if options := _list(schema, "oneOf"):
            # Most options exclude each other by themselves, but not those that only ask for keys.
            asking = [
                one for one in options[:8] if isinstance(one, dict) and [*one] == ["required"]
            ]
            others = ([{"not": other} for other in asking if other is not one] for one in options)
            yield "oneOf", [{"allOf": [a, *b]} for a, b in zip(options, others, strict=True)]
        if "not" in schema and (opposite := self._opposite(schema["not"])) is not None:
            yield "not", opposite
        if "if" in schema:
            met = {"allOf": [schema["if"], schema.get("then")]}
            yield "if", [met, {"allOf": [{"not": schema["if"]}, schema.get("else")]}]
        for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
            for key, then in mapping(schema, keyword).items():
                needs = {"required": then} if isinstance(then, list) else then
                present = {"type": "object", "required": [key], "allOf": [needs]}
                yield keyword, [_without(key), present, _other_than("object")]

    def _target(self, reference: str) -> object:
        base, _, pointer = reference.partition("#")
        found: Any = self.root if base in ("", self.root.get("$id")) else None
        if pointer[:1] not in ("", "/"):
            definitions = mapping(self.root, "$defs").values()
            named = (one for one in definitions if isinstance(one, Mapping))
            found = next((one for one in named if one.get("$anchor") == pointer), None)
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            step = step.replace("~1", "/").replace("~0", "~")
            found = found.get(step) if isinstance(found, Mapping) else None
        if found is None:
            self.given_up.add("$ref")
        return found

    def _opposite(self, schema: object) -> list[object] | None:
        """The ways to break a schema, or `None` if they are not all known."""
        if not isinstance(schema, Mapping):
            return [] if schema is True else None
        if [*schema] in (["enum"], ["const"]):
            return None  # `SchemaVariant.excluded` reads it
        ways: list[object] = []
        for keyword, value in schema.items():
            if keyword in ("enum", "const"):
                ways.append({"not": {keyword: value}})
            elif keyword == "type" and (kinds := _named_kinds(schema)):
                ways.append(_other_than(*kinds))
            elif keyword == "required":
                ways += [_without(key) for key in _list(schema, keyword) if isinstance(key, str)]
            elif keyword == "properties":
                for key, one in mapping(schema, keyword).items():
                    inner = (
                        one["not"] if isinstance(one, dict) and [*one] == ["not"] else {"not": one}
                    )
                    ways.append({"type": "object", "required": [key], "properties": {key: inner}})
            elif keyword in _OPPOSITES and type(value) in (int, float):
                kind, limit, beyond = _OPPOSITES[keyword]
                ways += [{"type": kind, limit: value + beyond}]
            elif keyword == "not":
                ways.append(value)
            elif keyword == "anyOf":
                ways.append({"allOf": [{"not": one} for one in _list(schema, keyword)]})
            elif keyword == "allOf":
                ways += [{"not": one} for one in _list(schema, keyword)]
            elif keyword not in _NOTES:
                self.given_up.add("not")
                return None
        return ways


def mapping(schema: Schema, keyword: str) -> Mapping[str, Any]:
    found = schema.get(keyword)
    return found if isinstance(found, Mapping) else {}


def _list(schema: Schema, keyword: str) -> list[Any]:
    found = schema.get(keyword)
    return found if isinstance(found, list) else []


def _without(key: str) -> Schema:
    return {"type": "object", "properties": {key: False}}


def _other_than(*kinds: str) -> object:
    others = [kind for kind in KINDS if kind not in kinds]
    return {"type": others} if others else False


def _named_kinds(part: Schema) -> list[str]:
    named = _list(part, "type") or [part.get("type")]
    kinds = [kind for kind in (*KINDS, "integer") if kind in named]
    return [*kinds, "null"] if kinds and part.get("nullable") is True else kinds  # OpenAPI's


def _kinds(parts: tuple[Schema, ...]) -> list[str]:
    given = [kinds for part in parts if (kinds := _named_kinds(part))]
    given += [[*{*map(kind_of, values)}] for part in parts for values in listed(part)]
    if not given and any("properties" in part for part in parts):
        return ["object"]
    kinds = [kind for kind in KINDS if all(kind in one for one in given)]
    if "number" not in kinds and all("integer" in one or "number" in one for one in given):
        kinds.append("integer")
    return kinds
