"""A finished reply is valid, its request is refused with the keyword named, or it is a fault."""

import json

import pytest

from mag.chat import Tool
from mag.chat.conversation import TextGrammar
from mag.chat.structured_output import validation
from mag.chat.structured_output.validation import ReplyValidator
from mag.engine import InvalidRequestError


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("not", {"not": {"pattern": "x"}}, "a", "x"),
        ("minLength", {"if": {"pattern": "x"}, "then": {"minLength": 2}}, "xx", "x"),
        ("contains", {"contains": {"const": 1}}, [2, 1], [2]),
        ("maxLength", {"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
        ("uniqueItems", {"uniqueItems": True}, [1, True], [1, 1]),
        ("dependentRequired", {"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ("oneOf", {"oneOf": [{"minimum": 1}, {"maximum": 3}]}, 4, 2),
        ("pattern", {"pattern": r"^(?!-)[\w-.]+$"}, "a-b", "-a"),
        ("pattern", {"pattern": r"^\d$"}, "1", "1\n"),
        ("multipleOf", {"multipleOf": 0.01}, 0.07, 0.075),
        ("minimum", {"minimum": 0, "exclusiveMinimum": True, "description": None}, 1, 0),
        ("type", {"items": [{"type": "null"}]}, [None, 1], [1]),
    ],
)
def test_a_fault_names_its_keyword(keyword, schema, good, bad):
    validator = ReplyValidator(schema, [Tool("f", "", schema, strict=True), Tool("g", "", schema)])
    assert validator.answer_fault(json.dumps(good)) is None
    assert f"`{keyword}`" in validator.answer_fault(json.dumps(bad))
    assert f"`{keyword}`" in validator.call_fault("f", json.dumps(bad))
    assert validator.call_fault("g", json.dumps(bad)) is None


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"items": {"$ref": "other.json"}}, r"`\$ref`"),
        ({"$ref": "#/$defs/gone"}, r"`\$ref`"),
        ({"properties": {"a": {"minimum": "1"}}}, "`properties/a/minimum`"),
        ({"pattern": "("}, "`pattern`"),
        ({"patternProperties": {"((a{999}){999}){999}": {}}}, "`patternProperties`"),
        ({"patternProperties": {"a": {}}, "unevaluatedProperties": False}, "`unevaluatedProp"),
        ({"enum": [[]] * validation.MAX_CONTAINERS}, "containers"),
    ],
)
def test_a_schema_that_cannot_be_checked_is_refused_only_where_it_is_promised(schema, named):
    with pytest.raises(InvalidRequestError, match=named):
        ReplyValidator(schema)
    with pytest.raises(InvalidRequestError, match=f"strict tool 'f'.*{named}"):
        ReplyValidator(None, [Tool("f", "", schema, strict=True)])
    assert not ReplyValidator(None, [Tool("f", "", schema)]).covers("f")


def test_a_reference_to_a_file_is_not_read(tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    with pytest.raises(InvalidRequestError, match="nothing inside the schema"):
        ReplyValidator({"$ref": path.as_uri()})
    hidden = ReplyValidator({"$ref": "#/other", "other": {"$ref": path.as_uri()}})
    assert "could not be checked" in hidden.answer_fault("1")


DOUBLING = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(40)}
DRAFT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
SLOW, TEXT = "^(a|a|aa)+\\1b$", "a" * 80 + "!b"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": SLOW}, TEXT),
        ({"patternProperties": {SLOW: {}}, "additionalProperties": False}, {TEXT: 1}),
        ({**DRAFT, "items": {"$ref": "#"}, "pattern": SLOW}, [TEXT]),
        ({"$ref": "#/$defs/d0", "$defs": DOUBLING | {"d40": {}}}, 1),
        ({"$ref": "#"}, 1),
    ],
)
def test_a_check_that_would_not_end_is_a_fault(monkeypatch, schema, value):
    validator = ReplyValidator(schema)
    monkeypatch.setattr(validation, "MAX_SECONDS", 0.05)
    assert "could not be checked" in validator.answer_fault(json.dumps(value))


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", "(?=a)"), ("lark", "start: gone"), ("gbnf", "root ::= (")]
)
def test_a_malformed_grammar_is_refused(syntax, definition):
    with pytest.raises(InvalidRequestError, match=f"the {syntax} grammar cannot be enforced"):
        ReplyValidator(TextGrammar(syntax, definition))


def test_a_text_must_match_its_grammar_to_the_end():
    grammar = TextGrammar("regex", "yes|no")
    validator = ReplyValidator(grammar, [Tool("f", grammar=grammar)])
    assert validator.answer_fault("no") is validator.call_fault("f", '{"input": "yes"}') is None
    assert validator.answer_fault("ye") and validator.call_fault("f", '{"input": "nope"}')
