"""For seeded property tests of bad input: valid JSON with a few values made odd."""

import copy
import json
import math
import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st


def seeded(examples):
    """`MAG_TEST_THOROUGH=50` runs fifty times as many."""
    return settings(
        max_examples=examples * int(os.environ.get("MAG_TEST_THOROUGH", "1")),
        derandomize=True,
        database=None,
        deadline=None,
        phases=(Phase.explicit, Phase.generate, Phase.shrink),
        suppress_health_check=list(HealthCheck),
    )


def strict_json(text):
    """As a client in another language reads it, without Python's NaN and Infinity."""
    return json.loads(text, parse_int=float, parse_constant=lambda _: pytest.fail(text))


def nested(depth, key=None):
    value = {}
    for _ in range(depth):
        value = {key: value} if key else [value]
    return value


NUMBERS = (
    *(0, 1, -1, 2, 3, 32, 33, 200, 2**16, 2**30, 2**31 - 1, 2**31, 2**63, 2**64 - 1, 10**400),
    *(0.5, -0.0, 1e-320, 1e38, 1e308, math.inf, math.nan),
)
TEXTS = (
    *("", " ", "7", "\0", "\ud800", "a\udfff", "é🙂\u2028", "\x1b[2J\n", "<|im_end|>", "x" * 300),
    *("{}", "{0}%s", "../x", '"\\', '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800', "[" * 2000),
)
ODD = (
    *NUMBERS,
    *TEXTS,
    *(None, True, False, [], {}, [None], [[]], [{}], ["a"], [1, 2], {"a": 1}, {"\ud800": "\0"}),
    *({"type": []}, {"type": {"a": []}}, nested(50), nested(50, "content"), nested(70)),
)
SCHEMAS = (
    *({"$ref": to} for to in ("#", "#/$defs/none", "#/properties", "other.json", "", 7)),
    {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}},
    *({key: [{"$ref": "#"}] * 2} for key in ("anyOf", "oneOf", "allOf")),
    *({key: []} for key in ("anyOf", "allOf", "enum", "type", "required", "prefixItems")),
    {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
    {"type": "array", "items": {"$ref": "#"}, "minItems": 1},
    {"enum": [f"v{i}" for i in range(300)]},
    {"enum": ["", None, 1.5, [], {"a": 1}, "\0", "</parameter>\n", '<|"|>']},
    {"properties": {f"p{i}": {} for i in range(70)}, "required": [f"p{i}" for i in range(70)]},
    {"properties": {"": {}, "a b>\n": {}, "a:=(": False, '"': True}, "required": ["", '"']},
    *({"type": "string", "pattern": p} for p in ("(", "(?<=a)\\1", "\\", "/\n", "^$", "(a*)*b")),
    {"type": "string", "pattern": "((a{999}){999}){999}"},
    *({"type": "string", "minLength": a, "maxLength": b} for a, b in ((5, 2), (10**9, 10**30))),
    *({"type": "array", "minItems": a, "maxItems": b} for a, b in ((5, 2), (10**9, 10**30))),
    {"type": "array", "maxItems": 10**9},
    {"type": "string", "maxLength": 10**9, "format": "date-time"},
    {"type": "number", "minimum": 1e308, "exclusiveMaximum": -1e308, "multipleOf": 0},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**64, "multipleOf": 1e-300},
    {"type": "object", "patternProperties": {"(": {}}, "minProperties": 10**9},
    {"type": ["string", "integer", "null", "unknown"], "not": {}, "x-guidance": 7},
    nested(25, "items") | {"type": "array"},
)
_GONE = object()


def places(value):
    """The keys that lead to each value inside. Of a long list, only its first three."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 3)):
            yield (key,)
            yield from ((key, *rest) for rest in places(value[key]))


RANDOMS = st.randoms(use_true_random=True)


def mutated(original, odd=ODD, most=3):
    return RANDOMS.map(lambda random: mutate(original, random, odd, most))


def mutate(original, random, odd=ODD, most=3):
    """A few of its values are replaced, by an odd one or by another of its own, or taken out."""
    whole = copy.deepcopy(original)

    def anywhere():
        *way, key = random.choice([*places(whole)])
        holder = whole
        for step in way:
            holder = holder[step]
        return holder, key

    for _ in range(random.randint(1, most)):
        if not whole:
            break
        (holder, key), (other, its_key) = anywhere(), anywhere()
        alike = TEXTS if isinstance(holder[key], str) else NUMBERS
        alike = odd if isinstance(holder[key], dict | list) else alike
        new = random.choice(random.choice([odd, odd, alike, alike, [other[its_key], _GONE]]))
        if new is _GONE:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(new)
    return whole


def mutate_text(text, random, pieces, most=3):
    """Text or bytes, in which a few spans are cut out, doubled, or replaced by one of `pieces`."""
    for _ in range(random.randint(1, most)):
        start = random.randint(0, len(text))
        end = start + random.choice([0, 0, 1, 2, 4, 20])
        new = random.choice([text[:0], text[start:end] * 2, *random.choices(pieces, k=4)])
        text = text[:start] + new + text[end:]
    return text
