"""Builds a grammar in llguidance's dialect of Lark. Methods return expressions to use in rules."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from mag.chat import schemas
from mag.chat.conversation import Schema

# White space is bounded, or a weak model could pad without end.
_JSON_OPTIONS = {"lenient": True, "coerce_one_of": True, "whitespace_pattern": r"[ \n\t]{1,40}"}
_ANY = "/(?s:.*)/"
_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}
_MAX_UNORDERED = 64  # llguidance gives a rule that many bits
# The time to compile grows with the square of a schema's size in these two ways.
MAX_OPTIONAL = 5000  # properties of one object
MAX_COPIED = 1 << 20  # characters of definitions, over all members of one tool


class TooLargeError(Exception):
    """A schema would take too long to compile."""


class Lark:
    SPACE = "/[ \\n\\t]{1,40}/?"
    JSON_STRING = '/"[^"\\\\\\x00-\\x1f]*"/'

    def __init__(self, special: Mapping[str, int], markers: tuple[str, ...]) -> None:
        """Those `markers` that are special tokens are matched as such by `literal`."""
        self._tokens = {marker: special[marker] for marker in markers if marker in special}
        self._lines: list[str] = []
        self._shared: dict[str, str] = {}
        self._embedded: dict[str, str] = {}  # names, by source
        self._values: dict[tuple[int, str], str] = {}  # rules, by a root's identity and a schema
        self._copied: Counter[int] = Counter()  # by a root's identity

    def grammar(self, start: str) -> str:
        main = "\n".join(["%llguidance {}", f"start: {start}", *self._lines])
        others = [{"name": name, "lark_grammar": text} for text, name in self._embedded.items()]
        return json.dumps({"grammars": [{"lark_grammar": main}, *others]})

    def embedded(self, source: str) -> str:
        """A whole grammar from a client, with names of its own."""
        return self.rule("@" + self._embedded.setdefault(source, f"g{len(self._embedded)}"))

    def rule(self, body: str) -> str:
        return self.shared(f"rule {body}", lambda: body)

    def shared(self, key: str, body: Callable[[], str], options: str = "") -> str:
        """One rule for each key. It has its name before its body, which may refer to it."""
        if key not in self._shared:
            name = self._shared[key] = f"r{len(self._shared)}"
            self._lines.append(f"{name}{options}: {body()}")
        return self._shared[key]

    @staticmethod
    def text(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def literal(self, markup: str) -> str:
        return f"<[{self._tokens[markup]}]>" if markup in self._tokens else self.text(markup)

    def key(self, key: str | None, spell: Callable[[str], str], pattern: str) -> str:
        """A member's name, or any name that fits `pattern`."""
        return pattern if key is None else self.text(spell(key))

    def json(self, schema: object, root: Schema) -> str:
        """A JSON value. `schema` may refer to the definitions in `root`."""
        whole = dict(schema) if isinstance(schema, Mapping) else {}
        whole.pop("description", None)
        key = id(root), json.dumps(whole)
        if key not in self._values:
            if schema is not root:
                whole = self._with_definitions(whole, root)
            if schemas.most_optional(whole) > MAX_OPTIONAL:
                raise TooLargeError(f"an object has over {MAX_OPTIONAL:,} optional properties")
            text = json.dumps(whole | {"x-guidance": _JSON_OPTIONS})
            self._values[key] = self.rule(f"%json {text}")
        return self._values[key]

    def python_or_json(self, schema: object, root: Schema) -> str:
        kinds = schemas.kinds(schema, root)
        words = [words for kind, words in _PYTHON_WORDS.items() if kind in kinds]
        return f"({' | '.join([self.json(schema, root), *words])})"

    def text_until(self, schema: Schema, end: str, frame: str = "") -> str:
        """Raw text that fits a string's schema, and then `frame` and `end`."""
        limits = []
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if least or most != "":
            limits.append(f"/(?s:.{{{least},{most}}})/")
        if isinstance(pattern := schema.get("pattern"), str):
            limits.append(_searching(pattern))
        if end in self._tokens:
            text = self._terminal(" & ".join(limits) or _ANY)
            return f"{text} {self.literal(end)}"
        if limits:
            free = f"~({_ANY} {self.text(end)} {_ANY})"
            body = f"({' & '.join([*limits, free])}) {self.text(frame + end)}"
        else:
            body = f"{_ANY} {self.text(end)}"
        return self.shared(f"lazy {body}", lambda: self._terminal(body), "[lazy]")

    def members(
        self, schema: Schema, member: Callable[[str | None, object], str], separator: str
    ) -> str:
        """An object's members: each at most once, the required ones always, in any order.

        A fixed order would bar a model from an optional member once it had written a later one.
        Undeclared members (a key of `None`) are allowed where the schema has none or invites them.
        """
        declared = schemas.properties(schema)
        names = schemas.required(schema)
        required = [key for key in declared if key in names]
        keys = required + [key for key in declared if key not in names]
        rules = [self.rule(member(key, declared[key])) for key in keys]
        others = schema.get("additionalProperties", "properties" not in schema)
        if others is not False or schema.get("patternProperties"):
            rules.append(self.rule(member(None, others)))
        if not rules:
            return '""'
        if not keys:
            return f"({rules[0]} ({separator} {rules[0]})*)?"

        name = f"m{len(self._lines)}"
        counted = min(len(keys), _MAX_UNORDERED)
        needed = min(len(required), _MAX_UNORDERED)
        done = f'"" %if is_ones([0:{needed}])' if needed else '""'
        for rule, before in ((name, ""), (f"{name}_more", separator)):
            steps = [
                f"{before} {one} {name}_more::set_bit({bit}) %if bit_clear({bit})"
                if bit < counted
                else f"{before} {one} {name}_more::_"
                for bit, one in enumerate(rules)
            ]
            self._lines.append(f"{rule}::_: " + "\n  | ".join([done, *steps]))
        return f"{name}::0"

    def _with_definitions(self, schema: dict[str, Any], root: Schema) -> dict[str, Any]:
        """A member becomes a schema of its own, so what it refers to has to move in with it."""
        if (kept := schemas.referred(schema, root)) is None:
            return schema
        moved = json.dumps(schema | {"$defs": {"root": kept}})
        self._copied[id(root)] += len(moved)
        if self._copied[id(root)] > MAX_COPIED:
            raise TooLargeError(f"its references come to over {MAX_COPIED:,} characters")
        return dict(json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root')))

    def _terminal(self, body: str) -> str:
        name = f"T{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a terminal must match whole."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if pattern.endswith("$") else "(?s:.*)"
    inner = re.sub(r"\\.|/", lambda m: "\\/" if m[0] == "/" else m[0], pattern)
    return f"/{before}(?:{inner.removeprefix('^').removesuffix('$')}){after}/"
