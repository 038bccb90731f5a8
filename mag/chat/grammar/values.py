"""The grammar of the values that a JSON schema allows.

llguidance's own keeps an object's members in the schema's order, so it is used for scalars only.
A method returns `None` where the schema allows no value.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from mag.chat.conversation import Schema, Tool
from mag.chat.grammar import patterns, probes, scalars, text_grammars
from mag.chat.grammar.lark import Lark, TooLargeError
from mag.chat.grammar.schemas import SchemaReader
from mag.chat.grammar.variants import Schemas, SchemaVariant

MAX_OPTIONAL = 5000  # properties of one object
_STEPS = 1_000_000
_MOST_ITEMS = 10_000  # that a grammar counts
_MOST_PREFIX = 64
_MOST_NESTED = 24  # calls of `value`, each of which takes several frames of Python's stack
_JSON_KEY = r'([^"\\\x00-\x1f]|\\["\\bfnrt])*'

Rule = Callable[[Schemas], str | None]


@dataclass(frozen=True)
class MemberStyle:
    """How an object's members are written. `bare` matches the keys that need no quotes."""

    before: str  # the key
    between: str  # the key and the value
    separator: str
    bare: str | None = None

    def spell(self, key: str) -> str:
        bare = self.bare is not None and re.fullmatch(self.bare, key)
        return key if bare else json.dumps(key, ensure_ascii=False)


class JsonValues:
    """Writes the rules for one schema's values in JSON."""

    space = Lark.SPACE
    style = MemberStyle("", f'":" {space}', f'"," {space}')

    def __init__(self, lark: Lark, root: Schema, *, ordered: bool = False) -> None:
        """`ordered`: required members come in the schema's order."""
        self.lark, self.reader, self._ordered = lark, SchemaReader(root, _STEPS), ordered
        self._rules: dict[frozenset[str], str | None] = {}
        self._open: dict[frozenset[str], str | None] = {}  # being written; their names, if used
        self._later: list[tuple[frozenset[str], Schemas]] = []
        self._depth = 0

    def value(self, schemas: Schemas) -> str | None:
        key = self.reader.key(schemas)
        if key in self._rules:
            return self._rules[key]
        if key not in self._open and self._depth < _MOST_NESTED:
            self._open[key] = None
            self._write(key, schemas)
            while self._later and not self._depth:
                self._write(*self._later.pop())
            return self._rules[key]
        if key not in self._open:
            self._later.append((key, schemas))
        self._open[key] = self._open.get(key) or self.lark.reserve()
        return self._open[key]

    def either(self, forms: Iterable[str | None]) -> str | None:
        body = " | ".join(dict.fromkeys(filter(None, forms)))
        return self.lark.rule(body) if body else None

    def choices(self, variant: SchemaVariant) -> list[Any] | None:
        if variant.choices is None:
            return None
        return [value for value in variant.choices.values() if self.reader.admits(variant, value)]

    def variant(self, variant: SchemaVariant) -> str | None:
        self.lark.check_time()
        if (choices := self.choices(variant)) is not None:
            return self.literals(choices)
        if variant.kind == "object":
            members = self.members(variant, self.style, self.value)
            return members and self.enclosed("{}", members)
        if variant.kind == "array":
            items = self._items(variant)
            return items and self.enclosed("[]", items)
        if variant.kind == "string":
            return self.string(variant)
        return scalars.json_scalar(self.lark, variant, self.reader.given_up)

    def string(self, variant: SchemaVariant) -> str | None:
        return scalars.json_scalar(self.lark, variant, self.reader.given_up)

    def literals(self, values: list[Any]) -> str | None:
        nested = [value for value in values if isinstance(value, dict | list)]
        flat = [value for value in values if not isinstance(value, dict | list)]
        return self.either([self.scalars(flat) if flat else None, *map(self._nested, nested)])

    def scalars(self, values: list[Any]) -> str | None:
        return self.lark.one_of([json.dumps(value, ensure_ascii=False) for value in values])

    def enclosed(self, brackets: str, inner: str) -> str:
        return f'"{brackets[0]}" {self.space} {inner} {self.space} "{brackets[1]}"'

    def custom_input(self, tool: Tool) -> str | None:
        """The text of a custom tool's grammar, as a string. `None` if it cannot be written so."""
        inner = text_grammars.in_json_string(tool.grammar) if tool.grammar else None
        return inner and f'"\\"" {self.lark.embedded(inner)} "\\""'

    def arguments(
        self, tool: Tool, style: MemberStyle, rule: Rule, custom: str | None
    ) -> str | None:
        """A call's members. It has undeclared ones only if its schema has none, or invites them.

        `custom` is the rule for a custom tool's input, if its grammar can be written in this style.
        """
        if custom:
            rule = lambda _: custom  # noqa: E731
        elif tool.grammar:
            self.reader.given_up.add("grammar")
        variants = self.reader.arguments()
        closed = all(variant.all("properties", dict) for variant in variants)
        return self.either(self.members(one, style, rule, closed=closed) for one in variants)

    def members(
        self, variant: SchemaVariant, style: MemberStyle, rule: Rule, *, closed: bool = False
    ) -> str | None:
        lark, reader = self.lark, self.reader
        if len(variant.keys) - len(variant.required) > MAX_OPTIONAL:
            raise TooLargeError(f"an object has over {MAX_OPTIONAL:,} optional properties")

        def member(key: str, value: str) -> str:
            return lark.rule(f"{style.before} {key} {style.between} {value}")

        names, values = variant.schemas("propertyNames"), dict[str, str]()
        for key in variant.keys:
            lark.check_time()
            if reader.allows(names, key) and (value := rule(reader.member(variant, key))):
                values[key] = value
        if not values.keys() >= set(variant.required):
            return None
        required = [member(lark.text(style.spell(k)), values.pop(k)) for k in variant.required]
        tracked = list(values)[: lark.tracked(len(required), ordered=self._ordered)]
        optional = [member(lark.text(style.spell(k)), values.pop(k)) for k in tracked]
        alike: dict[str, list[str]] = {}
        for key, value in values.items():
            alike.setdefault(value, []).append(style.spell(key))
        repeating = [member(lark.one_of(keys), value) for value, keys in alike.items()]
        others = self._other_keys(variant, style, closed=closed)
        undeclared = [member(lark.terminal(key), v) for key, of in others if (v := rule(of))]
        repeating += undeclared
        least, most = size = variant.size("Properties")
        if repeating and not required and not optional and least <= min(most, _MOST_ITEMS):
            one = lark.rule(" | ".join(repeating))
            return lark.repeated(one, style.separator, least, _counted(most))
        # An answer's schema is not shown to the model, so only the grammar leads it to its members.
        ordered, trailing = self._ordered, undeclared if self._ordered else []
        return lark.unordered(
            required, optional, repeating, style.separator, size, ordered=ordered, trailing=trailing
        )

    def _write(self, key: frozenset[str], schemas: Schemas) -> None:
        self._depth += 1
        rule = self.either([self.variant(one) for one in self.reader.variants(schemas)])
        self._rules[key] = rule
        if name := self._open.pop(key):
            self.lark.define(name, rule or self.value(()) or "")
        self._depth -= 1

    def _nested(self, value: dict[str, Any] | list[Any]) -> str | None:
        exact: Schema
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            exact = {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
        else:
            members = {key: {"const": item} for key, item in value.items()}
            exact = {"properties": members, "required": [*value], "additionalProperties": False}
        return self.value((exact,))

    def _other_keys(
        self, variant: SchemaVariant, style: MemberStyle, *, closed: bool
    ) -> Iterator[tuple[str, Schemas]]:
        """For each set of patterns that an undeclared key may fit: such keys, and what holds."""
        reader, named = self.reader, variant.all("patternProperties", dict)
        usable = [p for one in named for p in one if reader.usable(p, "patternProperties")]
        usable, names = list(dict.fromkeys(usable)), self._key_limits(variant)
        limits = [patterns.whole(style.bare or _JSON_KEY)]
        if variant.keys:
            spelt = map(style.spell, variant.keys)
            texts = (self.lark.text(key if style.bare else key[1:-1]) for key in spelt)
            limits.append(f"~({' | '.join(texts)})")
        if (usable or names) and not style.bare:
            limits.append(r"/[^\\]*/")  # a pattern is for the key, and not for its escapes
        for count in range(len(usable) + 1 if len(usable) <= 4 else 2) if names is not None else ():
            for fitting in combinations(usable, count):
                self.lark.check_time()
                schemas = reader.members(variant, None, fitting.__contains__)
                unknown = "patternProperties" in reader.given_up
                if False in schemas or (closed and not schemas and not unknown):
                    continue
                own = [f"{'' if p in fitting else '~'}{patterns.searching(p)}" for p in usable]
                body = " & ".join([*limits, *own, *(names or ())])
                body = body if style.bare else f'"\\"" ({body}) "\\""'
                if not (own or names) or not probes.fault(f"start: T\nT: {body}"):
                    yield body, schemas

    def _key_limits(self, variant: SchemaVariant) -> list[str] | None:
        """Terminals for `propertyNames`."""
        forms: list[str] = []
        for one in self.reader.variants((*variant.schemas("propertyNames"), {"type": "string"})):
            if (choices := self.choices(one)) is not None:
                forms += map(self.lark.text, choices)
            elif (limits := scalars.raw_limits(one, self.reader.given_up)) == []:
                return []
            elif limits and not all(map(patterns.negatable, limits)):
                self.reader.given_up.add("propertyNames")
                return []
            elif limits:
                forms.append(f"({' & '.join(limits)})")
        return [f"({' | '.join(forms)})"] if forms else None

    def _items(self, variant: SchemaVariant) -> str | None:
        lark, separator, (least, most) = self.lark, self.style.separator, variant.size("Items")
        if least > most:
            return None
        length = variant.prefix_length
        if length > _MOST_PREFIX or least > _MOST_ITEMS:
            self.reader.given_up.add("prefixItems" if length > _MOST_PREFIX else "minItems")
            return lark.repeated(self.value(()) or "", separator, 0, math.inf)
        rest, most = variant.item(length), _counted(most)
        if True in variant.all("uniqueItems", bool):
            if not length and (distinct := self._distinct(rest)):
                return lark.unordered([], distinct, [], separator, (least, most))
            self.reader.given_up.add("uniqueItems")
        item = self.value(rest)
        if wanted := variant.schemas("contains"):
            counted = variant.all("minContains", int) + variant.all("maxContains", int)
            if len(wanted) == 1 and least <= 1 and math.isinf(most) and not (length or counted):
                found = item and self.value((*rest, *wanted))
                return found and f"({item} {separator})* {found} ({separator} {item})*"
            self.reader.given_up.add("contains")
        # From the end: `tail` is the items from `index` on, if there is at least one.
        tail = None
        if item and most > length:
            tail = lark.repeated(item, separator, max(least - length, 1), most - length)
        for index in reversed(range(int(min(length, most)))):
            one, may_end = self.value(variant.item(index)), index + 1 >= least
            if one and tail:
                tail = lark.rule(f"{one} ({separator} {tail}){'?' if may_end else ''}")
            else:
                tail = one if may_end else None
        return tail if least else f"({tail})?" if tail else '""'

    def _distinct(self, schemas: Schemas) -> list[str] | None:
        """A rule for each value, if they are few enough to track."""
        found: dict[object, Any] = {}
        for variant in self.reader.variants(schemas):
            if variant.choices is None:
                return None
            found |= {k: v for k, v in variant.choices.items() if self.reader.admits(variant, v)}
        if len(found) > self.lark.tracked(0, ordered=False):
            return None
        return [rule for value in found.values() if (rule := self.literals([value]))]


def _counted(most: float) -> float:
    return most if most <= _MOST_ITEMS else math.inf
