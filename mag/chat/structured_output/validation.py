"""Checks a finished answer or call against what its client was promised.

A grammar cannot express every keyword, and does not hold inside the thinking block.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any, NoReturn

import jsonschema
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from mag.chat.bounds import too_many
from mag.chat.conversation import Schema, TextGrammar, Tool
from mag.chat.grammar import patterns, probes, text_grammars
from mag.engine import InvalidRequestError
from mag.errors import cause_of, quoted

MAX_VALUES, MAX_CONTAINERS = 1 << 17, 1 << 14  # of one schema
MAX_SECONDS = 5.0  # of CPU time, to check one schema or one value
_DRAFTS: tuple[Any, ...] = (Draft202012Validator, Draft7Validator, Draft4Validator)
_NOTES = {"title", "description", "examples", "$comment", "deprecated", "readOnly", "writeOnly"}
_LOCAL: Registry[Any] = Registry()  # it has no way to retrieve, so no reference is ever fetched

_Errors = Iterator[ValidationError]
_Check = Callable[[str], str | None]  # gives the fault in a text
_clock = threading.local()


class ReplyValidator:
    """Finds faults in an answer that has a format, and in calls to strict or custom tools.

    Making one raises `InvalidRequestError` for a schema or grammar that cannot be checked.
    """

    def __init__(self, wanted: Schema | TextGrammar | None, tools: Sequence[Tool] = ()) -> None:
        self._answer: _Check | None = None
        if isinstance(wanted, TextGrammar):
            self._answer = partial(_text_fault, text_grammars.source(wanted))
        elif wanted is not None:
            self._answer = require_checkable(wanted)
        self._calls: dict[str, _Check] = {}
        for tool in tools:
            if tool.grammar:
                self._calls[tool.name] = partial(_input_fault, text_grammars.source(tool.grammar))
            elif tool.strict:
                what = f"the schema of strict tool {tool.name!r}"
                self._calls[tool.name] = _schema_check(json.dumps(tool.parameters), what)

    @property
    def covers_answer(self) -> bool:
        return self._answer is not None

    def covers(self, tool: str) -> bool:
        return tool in self._calls

    def answer_fault(self, text: str) -> str | None:
        fault = self._answer(text) if self._answer else None
        return fault and f"the model's answer {fault}"

    def call_fault(self, tool: str, arguments: str) -> str | None:
        fault = self._calls[tool](arguments) if self.covers(tool) else None
        return fault and f"the model's call to {tool!r} {fault}"


def require_checkable(schema: Schema) -> _Check:
    """Raises `InvalidRequestError`, with the keyword, for an answer's schema that is malformed."""
    return _schema_check(json.dumps(schema), "the JSON schema")


def _text_fault(grammar: str, text: str) -> str | None:
    return None if probes.matches(grammar, text) else "does not match its grammar"


def _input_fault(grammar: str, arguments: str) -> str | None:
    match list(json.loads(arguments, parse_int=float).values()):
        case [str(text)]:
            return _text_fault(grammar, text)
    return "does not have one text as its input"


def _json_fault(validator: Any, text: str) -> str | None:
    def refuse(word: str) -> NoReturn:
        raise ValueError(f"it has {word}")

    try:
        value = json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        return f"is not JSON: {cause_of(error)}"
    _clock.deadline = time.thread_time() + MAX_SECONDS
    try:
        found = next(validator.iter_errors(value), None)
    except Exception as error:  # a timeout, or a reference that loops or leads to no schema
        return f"could not be checked against its schema: {cause_of(error)}"
    if found is None:
        return None
    keyword = found.validator or "false"
    return f"does not fit its schema: `{keyword}` fails at {found.json_path}: {_misfit(found)}"


def _misfit(found: Any) -> str:
    """In place of jsonschema's own message, which spells values as Python does."""
    value, wanted = found.instance, found.validator_value
    if found.validator == "required" and isinstance(wanted, list):
        return f"it lacks {quoted(next(name for name in wanted if name not in value))}"
    if found.validator == "additionalProperties":  # one of the checks below, which names the key
        return str(found.message)
    rule = f", and the schema says {quoted(wanted)}" if found.validator else ""
    return f"it is {quoted(value)}{rule}"


@lru_cache(maxsize=128)
def _schema_check(text: str, what: str) -> _Check:
    schema = json.loads(text)
    _clock.deadline = time.thread_time() + MAX_SECONDS
    try:
        if too_many(text.encode(), MAX_VALUES, MAX_CONTAINERS):
            raise ValueError(f"it has over {MAX_VALUES:,} values or {MAX_CONTAINERS:,} containers")
        draft = _draft_of(schema)
        _drop_dialects(schema)
        _check_parts(schema, draft)
    except (ValueError, TimeoutError, RecursionError) as error:
        raise InvalidRequestError(f"{what} cannot be enforced: {error}") from None
    return partial(_json_fault, _bounded(draft)(schema, registry=_LOCAL))


def _draft_of(schema: dict[str, Any]) -> Any:
    """The draft that it names if it is well formed in that, or else the latest in which it is."""
    named: list[Any] = []
    if isinstance(schema.get("$schema"), str):
        named = [jsonschema.validators.validator_for(schema, _DRAFTS[0])]
    faults = []
    for draft in dict.fromkeys([*named, *_DRAFTS]):
        errors = _in_time(draft(draft.META_SCHEMA).iter_errors(schema))
        fault = next((e for e in errors if not _NOTES.intersection([*e.path][-1:])), None)
        if fault is None:
            return draft
        faults.append(best_match([fault]))
    place = "/".join(map(str, faults[0].absolute_path))
    raise ValueError(f"`{place}` is malformed: it cannot be {quoted(faults[0].instance)}")


def _in_time(errors: _Errors) -> _Errors:
    for error in errors:
        _time_left()
        yield error


def _drop_dialects(value: object) -> None:
    """At a `$schema`, jsonschema would change to its own validator, which has no time limit."""
    if isinstance(value, dict):
        if isinstance(value.get("$schema"), str):
            del value["$schema"]
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        _drop_dialects(item)


def _check_parts(schema: dict[str, Any], draft: Any) -> None:
    """Refuse now the references and patterns that would fail only after the reply was written."""
    root = specification_with(draft.ID_OF(draft.META_SCHEMA)).create_resource(schema)
    waiting = [(root, _LOCAL.resolver_with_root(root))]
    while waiting:
        _time_left()
        resource, resolver = waiting.pop()
        if not isinstance(part := resource.contents, dict):
            continue
        for keyword in part.keys() & {"$ref", "$dynamicRef"}:
            try:
                resolver.lookup(part[keyword])
            except (Unresolvable, ValueError, TypeError, AttributeError):
                message = f"`{keyword}` {quoted(part[keyword])} leads to nothing inside the schema"
                raise ValueError(message) from None
        found = [("patternProperties", one) for one in part.get("patternProperties", ())]
        for keyword, pattern in [("pattern", part.get("pattern", "")), *found]:
            try:
                patterns.compiled(pattern)
            except ValueError as error:
                raise ValueError(f"`{keyword}` {pattern[:80]!r}: {error}") from None
        inner = (one for one in resource.subresources() if isinstance(one.contents, dict))
        waiting += [(one, resolver.in_subresource(one)) for one in inner]
    # jsonschema would run those patterns itself, with no time limit. A reference can lead anywhere.
    if "unevaluatedProperties" in (text := json.dumps(schema)) and '"patternProperties"' in text:
        raise ValueError("`unevaluatedProperties` is not supported with `patternProperties`")


def _time_left() -> float:
    if (left := float(_clock.deadline) - time.thread_time()) <= 0:
        raise TimeoutError(f"checking takes over {MAX_SECONDS:g} s")
    return left


def _search(pattern: str, text: str) -> bool:
    return bool(patterns.compiled(pattern).search(text, timeout=_time_left(), concurrent=True))


def _pattern(_: Any, pattern: str, value: object, __: Schema) -> _Errors:
    if isinstance(value, str) and not _search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, wanted: Schema, value: object, _: Schema) -> _Errors:
    for key, item in value.items() if isinstance(value, dict) else ():
        for pattern in wanted:
            if _search(pattern, key):
                yield from validator.descend(item, wanted[pattern], path=key)


def _additional(validator: Any, wanted: object, value: object, schema: Schema) -> _Errors:
    declared, named = schema.get("properties", ()), schema.get("patternProperties", ())
    for key, item in value.items() if isinstance(value, dict) else ():
        if key in declared or any(_search(pattern, key) for pattern in named):
            continue
        if wanted is False:
            yield ValidationError(f"{key!r} is not a declared property")
        else:
            yield from validator.descend(item, wanted, path=key)


def _multiple_of(_: Any, step: float, value: object, __: Schema) -> _Errors:
    """In decimals: as floats, 0.07 is no multiple of 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


@lru_cache
def _bounded(draft: Any) -> Any:
    """A draft's validator, with a look at the clock before each keyword and inside each pattern."""

    def timed(keyword: Callable[..., _Errors]) -> Callable[..., _Errors]:
        def check(*arguments: Any) -> _Errors:
            _time_left()
            return keyword(*arguments)

        return check

    keywords: Mapping[str, Any] = draft.VALIDATORS | {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional,
        "multipleOf": _multiple_of,
    }
    timed_keywords = {name: timed(keyword) for name, keyword in keywords.items()}
    return jsonschema.validators.extend(draft, timed_keywords)  # type: ignore[no-untyped-call]
