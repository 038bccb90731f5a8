"""Reads what the answer must match, in each of the ways in which APIs and servers ask for it."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mag.chat.conversation import Schema, TextGrammar
from mag.server.api.content import mapping, string
from mag.server.body import check_entries, parse_object
from mag.server.errors import ApiError, Json


@dataclass(frozen=True)
class OutputFormat:
    """A schema or a grammar for the answer. With neither, the answer is free."""

    schema: Schema | None = None
    grammar: TextGrammar | None = None
    description: str = ""  # for the model

    @property
    def wanted(self) -> Schema | TextGrammar | None:
        return self.grammar or self.schema


def read_output_format(fields: Json) -> OutputFormat:
    asked: dict[str, OutputFormat] = {}
    for name, value, read in _given(fields):
        try:
            if (form := read(value)).wanted is not None:
                asked[name] = form
        except (ValueError, ApiError) as error:
            raise ApiError(400, f"{name}: {error}", name) from None
    first = next(iter(asked.values()), OutputFormat())
    for name, form in asked.items():
        if form.wanted != first.wanted:
            raise ApiError(400, f"{' and '.join(asked)}: give only one of these", name)
    return first


def _response_format(form: object) -> OutputFormat:
    if not isinstance(form, dict):
        raise ValueError("give an object")
    kind = form.get("type", "text")
    if kind == "text":
        return OutputFormat()
    if kind not in ("json_object", "json_schema"):
        raise ValueError("the type must be text, json_object or json_schema")
    form = form | mapping(form.get("json_schema"))
    schema = form.get("schema", {"type": "object"})
    if not isinstance(schema, dict):
        raise ValueError("the schema must be an object")
    if kind == "json_schema" and "schema" not in form and "properties" in form:
        raise ValueError("the schema goes under the key schema")
    return OutputFormat(schema, description=string(form.get("description")))


def _schema(schema: object) -> OutputFormat:
    if isinstance(schema, str):
        schema = parse_object(schema.encode(errors="replace"))
    if not isinstance(schema, dict):
        raise ValueError("the schema must be an object")
    return OutputFormat(schema)


def _json_or_schema(form: object) -> OutputFormat:
    if form != "json" and not isinstance(form, dict):
        raise ValueError('give "json" or a schema')
    return _any_object(True) if form == "json" else _schema(form)


def _any_object(wanted: object) -> OutputFormat:
    return OutputFormat({"type": "object"} if wanted else None)


def _regex(pattern: object) -> OutputFormat:
    if not isinstance(pattern, str):
        raise ValueError("give a string")
    return OutputFormat(grammar=TextGrammar("regex", pattern))


def _grammar(text: object) -> OutputFormat:
    if not isinstance(text, str):
        raise ValueError("give a string")
    return OutputFormat(grammar=TextGrammar("gbnf" if "::=" in text else "lark", text))


def _choice(texts: object) -> OutputFormat:
    if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
        raise ValueError("give a list of strings")
    options = " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
    return OutputFormat(grammar=TextGrammar("lark", f"start: {options}"))


_READERS: dict[str, Callable[[object], OutputFormat]] = {
    "response_format": _response_format,
    "text.format": _response_format,
    "output_config.format": _response_format,
    "output_format": _response_format,
    "format": _json_or_schema,
    "json_schema": _schema,
    "grammar": _grammar,
    "structured_outputs.json": _schema,
    "structured_outputs.json_object": _any_object,
    "structured_outputs.regex": _regex,
    "structured_outputs.choice": _choice,
    "structured_outputs.grammar": _grammar,
    "guided_json": _schema,
    "guided_regex": _regex,
    "guided_choice": _choice,
    "guided_grammar": _grammar,
}


def _given(fields: Json) -> Iterator[tuple[str, object, Callable[[object], OutputFormat]]]:
    for name, read in _READERS.items():
        outer, _, inner = name.partition(".")
        value = fields.get(outer)
        if inner and value is not None:
            if not isinstance(value, dict):
                raise ApiError(400, f"{outer}: give an object", outer)
            value = value.get(inner)
        if value not in (None, ""):
            check_entries(name, value)
            yield name, value, read
