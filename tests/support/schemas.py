"""Seeded JSON schemas, each with a value that fits it, and a model that writes at random."""

import json

import numpy as np

KEYS = ("a", "ab", "b", "start", "end", "x-y", "two words", "é", "k:>")
WORDS = ("plan", "dry-run", "None", "7", "a\nb", 'q"\\', "", "True")
PATTERNS = {"^[a-c]{1,3}$": "abc", r"^\d\d$": "07", "^x$|^y/z$": "y/z"}
CLOSED = {"additionalProperties": False}


def _scalar(rng):
    low, word, pattern = rng.randint(-9, 9), rng.choice(WORDS), rng.choice([*PATTERNS])
    return rng.choice(
        [
            ({"type": "boolean"}, rng.random() < 0.5),
            ({"type": ["integer", "null"], "minimum": low, "maximum": 99}, None),
            ({"type": "integer", "exclusiveMinimum": low, "maximum": 30, "multipleOf": 5}, 15),
            ({"type": "number", "minimum": 0, "maximum": 2.5}, rng.choice([1e-07, 0.5, 2])),
            ({"type": "number", "minimum": -2.2e-5, "maximum": -1e-9}, -2.1e-05),
            ({"type": "string", "minLength": 0, "maxLength": 7}, word),
            ({"type": "string", "pattern": pattern}, PATTERNS[pattern]),
            ({"enum": [word, *rng.sample(WORDS, 2)]}, word),
            ({"enum": [1, None, "x", [1, "y"], {"a": True}]}, rng.choice([1, None, [1, "y"]])),
            ({"enum": ["keep", "delete"], "not": {"const": "delete"}}, "keep"),
            ({"allOf": [{"type": "integer", "minimum": low}, {"maximum": 12}]}, 11),
            ({"$ref": "#/$defs/either/anyOf/0"}, "plan"),
            ({"$ref": "#/$defs/tree"}, {"more": [{"more": []}]}),
        ]
    )


def _array(rng, depth):
    (schema, value), (second, other) = generated(rng, depth), _scalar(rng)
    pair = {"prefixItems": [schema, second], "items": False, "minItems": 1}
    unique = {"items": {"enum": ["r", "w", "x"]}, "uniqueItems": True, "minItems": 2}
    holding = {"items": {"enum": [1, 2, 3]}, "contains": {"const": 2}}
    extra, items = rng.choice(
        [
            ({"items": schema, "minItems": rng.randint(0, 1), "maxItems": 2}, [value]),
            (pair, [value, other]),
            (unique, ["x", "r"]),
            (holding, [3, 2, 1]),
        ]
    )
    return {"type": "array", **extra}, items


def _object(rng, depth):
    """Its value has all the members, in another order than the schema."""
    keys = a, b, c = rng.sample(KEYS, 3)
    members = {key: generated(rng, depth) for key in keys}
    schema = {"type": "object", "properties": {key: one for key, (one, _) in members.items()}}
    value = {key: members[key][1] for key in reversed(keys)}
    flag = {"type": "boolean"}
    match rng.randrange(10):
        case 0:
            first = {"properties": {a: schema["properties"].pop(a)}, "required": [a]}
            return {"allOf": [first, schema], "unevaluatedProperties": False}, value
        case 1:
            other = {"type": "object", "properties": {a: flag}, "required": [a]}
            return {"anyOf": [other | CLOSED, schema | CLOSED | {"required": [b]}]}, value
        case 2:
            named = {"propertyNames": {"pattern": "^[pq]$"}, "additionalProperties": flag}
            return {"type": "object", "maxProperties": 2, **named}, {"q": True}
        case 3:
            del value[b]
            extra = {"oneOf": [{"required": [a]}, {"required": [b]}]}
        case 4:
            extra = {"dependentRequired": {a: [b, c]}}
        case 5:
            extra = {"if": {"required": [a]}, "then": {"required": [b]}, "else": {"required": [c]}}
        case 6:
            del value[c]
            extra = {"not": {"required": [a, c]}, "minProperties": 1, "maxProperties": 2}
        case _:
            extra = {"required": rng.sample(keys, rng.randint(0, 1))}
    return schema | CLOSED | extra, value


def generated(rng, depth):
    if not depth or rng.random() < 0.55:
        return _scalar(rng)
    return rng.choice([_array, _object])(rng, depth - 1)


def generated_object(rng):
    schema, value = _object(rng, 2)
    more = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}
    definitions = {
        "either": {"anyOf": [{"enum": ["plan", "dry-run"]}, {"type": "null"}]},
        "tree": {"type": "object", "properties": {"more": more}} | CLOSED,
    }
    return json.loads(json.dumps(schema | {"$defs": definitions})), value


def babble(tokenizer, constraint, rng, limit=3000):
    """The text of tokens sampled at random from each mask. It likes those that end a value."""
    spellings = map(tokenizer.token_bytes, range(tokenizer.vocab_size))
    weights = np.array(
        [0.01 if text.isspace() else 30 if text[:1] in b',]}"<)' else 1 for text in spellings]
    )
    weights[tokenizer.encode("\n", special=False)] = 10
    tokens = []
    while len(tokens) < limit:
        allowed = np.unpackbits(constraint.mask().view(np.uint8), bitorder="little").nonzero()[0]
        [token] = rng.choices(allowed.tolist(), weights[allowed].tolist())
        if token in tokenizer.stop_ids:
            return tokenizer.decode(tokens)
        constraint.accept(token)
        tokens.append(token)
    raise AssertionError(f"it never ends: {tokenizer.decode(tokens)!r}")
