"""One alternative of a JSON schema: a type, and the keywords that then hold.

Any keyword may be malformed, as clients really send them, and then counts as absent.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mag.chat.conversation import Schema

KINDS = ("string", "number", "boolean", "null", "array", "object")
_KIND_OF = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}

Schemas = tuple[object, ...]  # all of which hold
Bound = tuple[float, bool]  # and whether it is excluded


def kind_of(value: object) -> str:
    return "null" if value is None else _KIND_OF.get(type(value), "object")


def identity(value: object) -> object:
    """Equal for values that JSON Schema calls equal: 1 is 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return "array", *map(identity, value)
    return isinstance(value, bool), value


def listed(part: Schema) -> Iterator[list[Any]]:
    """The lists of values that `const` and `enum` give."""
    if "const" in part:
        yield [part["const"]]
    if isinstance(part.get("enum"), list) and part["enum"]:
        yield part["enum"]


@dataclass(frozen=True)
class SchemaVariant:
    """A value of type `kind` that fits all `parts`. Their `anyOf` and `$ref` are resolved."""

    kind: str
    parts: tuple[Schema, ...]

    def all(self, keyword: str, *types: type) -> list[Any]:
        return [part[keyword] for part in self.parts if type(part.get(keyword)) in types]

    def schemas(self, keyword: str) -> Schemas:
        return tuple(self.all(keyword, dict, bool))

    def size(self, of: str) -> tuple[int, float]:
        """The least and most `Length`, `Items` or `Properties`."""
        least, most = (self._numbers(f"{end}{of}") for end in ("min", "max"))
        return int(max([0, *least])), min(map(int, most), default=math.inf)

    @cached_property
    def bounds(self) -> tuple[Bound, Bound]:
        lows, highs = self._bounds("minimum"), self._bounds("maximum")
        high = min(highs, key=lambda one: (one[0], not one[1]), default=(math.inf, True))
        return max(lows, default=(-math.inf, True)), high

    def within(self, number: float) -> bool:
        (low, open_low), (high, open_high) = self.bounds
        above = number > low or (number == low and (not open_low or math.isinf(low)))
        return above and (number < high or (number == high and (not open_high or math.isinf(high))))

    @property
    def steps(self) -> list[float]:
        return [step for step in self._numbers("multipleOf") if step > 0]

    @cached_property
    def choices(self) -> dict[object, Any] | None:
        """The only values that its `enum`s leave, by their identity, if there is a list."""
        lists = [values for part in self.parts for values in listed(part)]
        if self.kind in ("boolean", "null"):
            lists.append([True, False] if self.kind == "boolean" else [None])
        if not lists:
            return None
        common = set.intersection(*(set(map(identity, values)) for values in lists))
        return {key: value for value in lists[0] if (key := identity(value)) in common}

    @cached_property
    def excluded(self) -> set[object]:
        plain = (one for one in self.all("not", dict) if [*one] in (["enum"], ["const"]))
        return {identity(value) for one in plain for values in listed(one) for value in values}

    @cached_property
    def required(self) -> list[str]:
        """In the order of `keys`."""
        names = {key for keys in self.all("required", list) for key in keys if type(key) is str}
        return [key for key in self.keys if key in names]

    @cached_property
    def keys(self) -> list[str]:
        groups = [*self.all("properties", dict), *self.all("required", list)]
        return list(dict.fromkeys(key for keys in groups for key in keys if type(key) is str))

    @property
    def prefix_length(self) -> int:
        return max(map(len, self.all("prefixItems", list) + self.all("items", list)), default=0)

    def item(self, index: int) -> Schemas:
        found = []
        for part in self.parts:
            first, rest = part.get("prefixItems"), part.get("items")
            if isinstance(rest, list):  # as drafts before 2020 write it
                first, rest = rest, part.get("additionalItems")
            found.append(first[index] if isinstance(first, list) and index < len(first) else rest)
        given = tuple(one for one in found if isinstance(one, Mapping | bool))
        return given or (() if self.schemas("contains") else self.schemas("unevaluatedItems"))

    def _numbers(self, keyword: str) -> list[float]:
        return [number for number in self.all(keyword, int, float) if abs(number) < 1e308]

    def _bounds(self, keyword: str) -> list[Bound]:
        exclusive = f"exclusive{keyword.title()}"
        found = [(number, True) for number in self._numbers(exclusive)]
        for part in self.parts:  # in draft 4 the exclusive keyword is a flag
            numbers = SchemaVariant(self.kind, (part,))._numbers(keyword)
            found += [(number, part.get(exclusive) is True) for number in numbers]
        return found
