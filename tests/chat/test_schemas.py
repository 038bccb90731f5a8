"""A schema holds in every format of calls and in JSON output, and bars nothing that fits it."""

import json
import os
import random
from dataclasses import replace
from unittest.mock import patch

import pytest
from jsonschema import Draft202012Validator

from mag.chat import ChatFormat, Conversation, Message, Tool
from mag.chat.calls import (
    GEMMA,
    GLM,
    GLM_LINES,
    HARMONY,
    JSON,
    JSON_LIST,
    MINIMAX,
    MISTRAL,
    PYTHON,
    XML,
)
from mag.chat.conversation import TextGrammar
from mag.chat.grammar import numbers, probes
from mag.chat.templates.traits import find_traits
from mag.engine import InvalidRequestError
from tests.support.chat import SPECIAL, chat_tokenizer, collect, glm_call, minimax_calls, spell
from tests.support.models import CHATML
from tests.support.schemas import babble, generated_object

SEEDS = int(os.environ.get("MAG_TEST_SEEDS", 20))
FORMATS = {"json": JSON, "list": JSON_LIST, "tagged": XML, "gemma": GEMMA, "python": PYTHON}
FORMATS |= {"glm": GLM, "glm-lines": GLM_LINES, "minimax": MINIMAX, "mistral": MISTRAL}
FORMATS["harmony"] = HARMONY
PATCH = TextGrammar(
    "lark",
    'start: "*** Begin" LF line+ "*** End" LF?\nline: ("+" | "-") /(.*)/ LF\n%import common.LF',
)


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def gemma(value):
    if isinstance(value, dict):
        keys = (dumps(key) if ":" in key else key for key in value)
        members = map("{}:{}".format, keys, map(gemma, value.values()))
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


class Model:
    """Writes calls to one tool `f` in one format, or with no format, JSON answers."""

    def __init__(self, syntax):
        def traits(*sources):
            return replace(find_traits(*sources), syntax=syntax or JSON)

        with patch("mag.chat.format.find_traits", traits):
            self.syntax, self.chat = syntax, ChatFormat(chat_tokenizer(CHATML, SPECIAL))

    def start(self, schema, **tool):
        options = {"tools": (Tool("f", "", schema, **tool),), "tool_choice": "required"}
        options = options if self.syntax else {"schema": schema}
        conversation = Conversation((Message("user", "Go."),), parallel_calls=False, **options)
        prompt = self.chat.prompt(conversation)
        return self.chat.constraint(conversation, prompt), self.chat.parser(conversation, prompt)

    def read(self, parser, text):
        _, answer, calls = collect(parser.finish(text, whole=True))
        return calls[0][1] if self.syntax else json.loads(answer)

    def babbles(self, schema, seed, **tool):
        constraint, parser = self.start(schema, **tool)
        return self.read(parser, babble(self.chat.tokenizer, constraint, random.Random(seed)))

    def says(self, schema, value, **tool):
        """What arrives when it means `value`, or `None` if the grammar bars that."""
        (constraint, parser), text = self.start(schema, **tool), self.written(value)
        try:
            list(spell(self.chat.tokenizer, text, constraint))
        except ValueError:
            return None
        return self.read(parser, text)

    def written(self, value):
        call = dumps({"name": "f", "arguments": value})
        if self.syntax is XML:
            tags = "".join(
                f"<parameter={dumps(key) if '>' in key else key}>\n"
                f"{one if isinstance(one, str) else dumps(one)}\n</parameter>\n"
                for key, one in value.items()
            )
            return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"
        if self.syntax in (GLM, GLM_LINES):
            return glm_call("f", value, self.syntax.gap)
        if self.syntax is MINIMAX:
            return minimax_calls(("f", value))
        if self.syntax is PYTHON:
            keys = (dumps(key) if set(key) & set(" é>") else key for key in value)
            members = ", ".join(map("{}={}".format, keys, map(dumps, value.values())))
            return f"<|tool_call_start|>[f({members})]<|tool_call_end|>"
        return {
            JSON: f"<tool_call>\n{call}\n</tool_call>",
            JSON_LIST: f"<tool_call>[{call}]",
            GEMMA: f"<|tool_call>call:f{gemma(value)}<tool_call|>",
            MISTRAL: f"[TOOL_CALLS]f[ARGS]{dumps(value)}",
            HARMONY: f"<|channel|>commentary to=functions.f<|message|>{dumps(value)}",
            None: dumps(value),
        }[self.syntax]


@pytest.fixture(scope="module")
def models():
    return {name: Model(syntax) for name, syntax in {**FORMATS, "answer": None}.items()}


@pytest.fixture(params=[*FORMATS, "answer"])
def model(request, models):
    return models[request.param]


@pytest.fixture(params=FORMATS)
def caller(request, models):
    return models[request.param]


def having(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def test_whatever_a_model_writes_fits_a_generated_schema(model, caplog):
    for seed in range(SEEDS):
        schema, _ = generated_object(random.Random(seed))
        Draft202012Validator(schema).validate(model.babbles(schema, seed))
    assert not caplog.text


def test_a_value_that_fits_a_generated_schema_arrives_unchanged(caller):
    for seed in range(SEEDS):
        schema, value = generated_object(random.Random(seed))
        Draft202012Validator(schema).validate(value)
        assert dumps(caller.says(schema, value)) == dumps(value), schema


@pytest.mark.parametrize("required", [0, 70])
def test_a_wide_object_holds(model, required):
    schema = having(**{f"p{i}": {"enum": [i, True]} for i in range(500)})
    schema["required"] = [f"p{i}" for i in range(required)]
    value = {"p499": 499, **dict.fromkeys(schema["required"], True), "p200": True}
    assert model.says(schema, value) == value
    assert model.says(schema, value | {"p499": 3}) is None
    value.pop("p69", None)
    assert (model.says(schema, value) is None) == bool(required)


def test_an_answer_comes_to_its_required_members_before_it_invents_others(models):
    schema, says = (
        {"properties": {"port": {}, "why": {}}, "required": ["port"]},
        models["answer"].says,
    )
    assert says(schema, {"name": "Dover", "port": True}) is None
    assert says(schema, value := {"why": 1, "port": True, "name": "Dover"}) == value


def test_nested_members_in_any_order_lose_nothing(model):
    lines = {"properties": {"start": {"type": "integer"}, "end": {"type": "integer"}}}
    value = {"lines": {"end": 9, "start": 2}}
    assert model.says(having(lines=lines), value) == value
    assert model.says(having(lines=lines), {"lines": {"end": 9, "start": "x"}}) is None


def test_an_answer_has_its_required_members_in_the_schemas_order(models):
    schema = having(why={}, verdict={}, note={}) | {"required": ["verdict", "why"]}
    assert models["answer"].says(schema, {"verdict": 1, "why": 2}) is None
    assert models["answer"].says(schema, {"note": 0, "why": 2, "verdict": 1})


def test_only_the_keyword_that_cannot_be_compiled_is_given_up(model):
    name = {"type": "string", "pattern": "^(?!-)", "maxLength": 3}
    schema = having(name=name, mode={"enum": ["dry-run", "plan"]})
    assert model.says(schema, {"name": "abc", "mode": "plan"})
    assert model.says(schema, {"name": "abc", "mode": "delete"}) is None
    assert model.says(schema, {"name": "abcd", "mode": "plan"}) is None


def test_an_argument_that_nothing_fits_leaves_the_others_enforced(caller):
    never = {"type": "integer", "minimum": 2, "maximum": 1}
    schema = having(n=never, mode={"enum": ["plan"]}) | {"required": ["n"]}
    assert caller.says(schema, {"n": 1, "mode": "plan"})
    assert caller.says(schema, {"n": 1, "mode": "delete"}) is None
    with pytest.raises(InvalidRequestError, match=r"strict tool 'f'.*no value fits"):
        caller.start(schema, strict=True)


def test_a_reference_into_a_list_is_followed(model):
    either = {"anyOf": [{"enum": ["x", "y"]}, {"type": "null"}]}
    schema = having(a=either, b={"$ref": "#/properties/a/anyOf/0"})
    assert model.says(schema, {"b": "y"}) and model.says(schema, {"b": "z"}) is None


@pytest.mark.parametrize(
    ("bounds", "inside", "outside"),
    [
        ({"minimum": 0}, [1e-07, 2.5e30, 0, 0.5], [-1e-07]),
        ({"exclusiveMinimum": 2.2e-5, "maximum": 1e20}, [2.5e-05, 1e20], [2.2e-05, 1.1e20]),
        ({"minimum": 0, "maximum": 0.25}, [0.2, 0.25, 0.0], [0.251, 1]),
        ({"maximum": -1e-6}, [-1e-06, -3e18], [-9e-07, 1e-06]),
    ],
)
def test_a_bounded_number_may_be_any_within_its_bounds(model, bounds, inside, outside):
    schema = having(n={"type": "number", **bounds})
    assert [model.says(schema, {"n": n}) for n in inside] == [{"n": n} for n in inside]
    assert not any(model.says(schema, {"n": n}) for n in outside)


def test_the_pattern_of_a_range_agrees_with_arithmetic():
    rng = random.Random(0)

    def number():
        whole = rng.choice(["0", "1", "2", "9", "10", "19", "250"])
        parts = (["", "-"], [whole], ["", "", ".0", ".05", ".2", ".25", ".250", ".9"])
        exponent = rng.choice(["", "", "e-07", "e+1", "E-1"]) if whole in "129" else ""
        return "".join(map(rng.choice, parts)) + exponent

    for _ in range(60):
        low, high = (
            (float(n), rng.random() < 0.5) for n in sorted([number(), number()], key=float)
        )
        kind = rng.choice(["integer", "number"])
        body = numbers.terminal(kind, low, high)
        for text in [number() for _ in range(12)] + [repr(low[0]), repr(high[0])]:
            value = json.loads(text)
            inside = low[0] <= value <= high[0] and (value, True) not in (low, high)
            inside &= kind == "number" or type(value) is int
            if value or text[0] != "-":
                found = body is not None and probes.matches(f"start: T\nT: {body}", text)
                assert found == inside, (kind, low, high, text)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": ["string", "null"]}, "None"),
        ({"type": ["string", "null"]}, None),
        ({"enum": ["None", "All", None]}, "None"),
        ({}, "None"),
        ({}, "1,2"),
        ({"type": ["string", "integer"]}, "0x10"),
        ({"type": ["string", "integer"]}, "1.0"),
        ({"type": ["string", "integer"]}, " 7"),
        ({"type": ["string", "integer"], "maximum": 5}, "7"),
        ({"anyOf": [{"type": "string"}, having(a={"type": "null"})]}, '{"a": 1}'),
        ({"type": ["string", "array"], "maxLength": 3}, [1, 2, 3]),
        ({"type": "string", "pattern": "^a|b$"}, "axe"),
        ({"type": "string", "format": "date"}, "2024-02-29"),
    ],
)
def test_a_value_keeps_the_type_that_its_schema_gives_it(caller, schema, value):
    assert dumps(caller.says(having(v=schema), {"v": value})) == dumps({"v": value})


def test_a_later_argument_may_decide_the_type_of_an_earlier_one(caller):
    by_number = having(v={"type": "integer"}, by={"const": "number"})
    schema = {"oneOf": [by_number, having(v={"type": "string"}, by={"const": "name"})]}
    for value in ({"v": "7", "by": "name"}, {"v": 7, "by": "number"}):
        assert caller.says(schema, value) == value


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (PATCH, '*** Begin\n+\tsay("é\\n")\n-<b>\n*** End\n', "*** Begin\nsay\n*** End"),
        (PATCH, "*** Begin\n+\n*** End", "*** Begin\n+a\n"),
        (TextGrammar("regex", r'\d+ "[^x]+"'), '12 "a\n<b"', '12 "x"'),
        (TextGrammar("gbnf", 'root ::= "(" root* ")" | [a-c] "\\n"'), "((a\n)())", "(()"),
    ],
)
def test_a_custom_tools_grammar_is_enforced(caller, grammar, good, bad):
    schema = having(input={"type": "string"}) | {"required": ["input"]}
    assert caller.says(schema, {"input": good}, grammar=grammar) == {"input": good}
    steered = (caller.syntax, grammar) != (MINIMAX, PATCH)  # its lines could run through the tag
    assert (caller.says(schema, {"input": bad}, grammar=grammar) is None) == steered


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "integer", "minimum": 1, "maximum": 30}, 30),
        ({"type": "string", "pattern": "^a+b*$", "maxLength": 2}, "ab"),
        ({"type": "string", "pattern": "^(ab|abcd)$", "maxLength": 3}, "ab"),
        ({"type": "string", "format": "date", "pattern": "-01$"}, "2024-02-01"),
    ],
)
def test_a_value_that_nothing_can_lengthen_is_closed(caller, schema, value):
    assert caller.says(having(v=schema), {"v": value}) == {"v": value}


def test_definitions_that_double_at_each_step_do_not_stall(model):
    steps = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(30)}
    schema = having(deep={"$ref": "#/$defs/d0"}, mode={"enum": ["plan"]})
    schema["$defs"] = steps | {"d30": {"type": "null"}}
    assert model.says(schema, {"deep": None, "mode": "plan"})
    assert model.says(schema, {"mode": "delete"}) is None


def test_a_string_may_hold_xml_with_the_tagged_formats_own_tag(caller):
    value = {"text": "<suite>\n  <parameter>a</parameter>\n  <test/>\n  </parameter>\n\n</suite>"}
    assert caller.says(having(text={"type": "string"}), value) == value


@pytest.mark.parametrize("limits", [{}, {"maxLength": 2}])
def test_a_json_string_may_have_unicode_escapes(models, limits):
    model, text = models["answer"], json.dumps({"text": "é🙂"})
    constraint, _ = model.start(having(text={"type": "string", **limits}))
    assert (
        model.chat.tokenizer.decode([*spell(model.chat.tokenizer, text, constraint)][:-1]) == text
    )


@pytest.mark.parametrize("count", [500, 2500])
def test_an_answer_with_very_many_optional_properties_is_json(models, count):
    schema = having(**{f"field_{i}": {"type": "integer"} for i in range(count)})
    for seed in range(3):
        Draft202012Validator(schema).validate(models["answer"].babbles(schema, seed))
    value = {f"field_{count - 1}": 1, "field_0": 2}
    assert models["answer"].says(schema, value) == value
