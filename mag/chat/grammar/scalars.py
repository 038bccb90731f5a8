"""Grammars of strings and numbers, with every keyword that can be compiled and without the rest."""

import json
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from mag.chat.grammar import numbers, patterns, probes
from mag.chat.grammar.lark import Lark
from mag.chat.grammar.variants import Bound, SchemaVariant

T = TypeVar("T")

# Without the escapes, a model that began `\u00e9` would be left only control characters.
_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:([0-5]\d|60)(\.\d+)?([zZ]|[+-]{_CLOCK})"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_RAW_FORMATS = {  # llguidance has its own, but only for strings in JSON's quotes
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
}


def json_scalar(lark: Lark, variant: SchemaVariant, given_up: set[str]) -> str | None:
    """A string or a number as JSON writes it. `None` if there is no such value."""
    if variant.kind == "string":
        limits = _lengths(variant)
        limits += [(key, one) for key in ("pattern", "format") for one in variant.all(key, str)]
    elif variant.steps:
        limits = _bounds(*variant.bounds) + [("multipleOf", step) for step in variant.steps]
    else:
        body = numbers.terminal(variant.kind, *variant.bounds)
        return body and lark.terminal(body)
    if "Unsatisfiable" in probes.fault(f"start: {_json(variant.kind, limits)}"):
        return None
    kept = _compiling(limits, lambda some: f"start: {_json(variant.kind, some)}")
    given_up.update(keyword for keyword, _ in set(limits) - set(kept))
    return lark.rule(_json(variant.kind, kept))


def raw_limits(variant: SchemaVariant, given_up: set[str]) -> list[str] | None:
    """Terminals, all of which a string without quotes must match. `None` if no string does."""
    least, most = variant.size("Length")
    if least > most:
        return None
    limits = [
        (keyword, f"/(?s:.{{{least},}})/" if keyword == "minLength" else f"/(?s:.{{0,{most}}})/")
        for keyword, _ in _lengths(variant)
    ]
    for pattern in variant.all("pattern", str):
        if probes.compiles(pattern):
            limits.append(("pattern", patterns.searching(pattern)))
        else:
            given_up.add("pattern")
    known = (_RAW_FORMATS[name] for name in variant.all("format", str) if name in _RAW_FORMATS)
    limits += [("format", patterns.whole(pattern)) for pattern in known]

    def grammar(some: list[tuple[str, str]]) -> str:
        return f"start: T\nT: {' & '.join(terminal for _, terminal in some)}"

    if len(limits) > 1 and probes.fault(grammar(limits)) == probes.EMPTY:
        return None
    kept = _compiling(limits, grammar)
    given_up.update(keyword for keyword, _ in set(limits) - set(kept))
    return [terminal for _, terminal in kept]


def _compiling(limits: list[T], grammar: Callable[[list[T]], str]) -> list[T]:
    if not limits or not probes.fault(grammar(limits)):
        return limits
    kept: list[T] = []
    for limit in limits[:16]:
        if not probes.fault(grammar([*kept, limit])):
            kept.append(limit)
    return kept


def _json(kind: str, limits: Iterable[tuple[str, object]]) -> str:
    parts = [{"type": kind}, *({"type": kind, keyword: value} for keyword, value in limits)]
    return f"%json {json.dumps({'allOf': parts, 'x-guidance': _OPTIONS})}"


def _lengths(variant: SchemaVariant) -> list[tuple[str, object]]:
    least, most = variant.size("Length")
    limits = [("minLength", least, least > 0), ("maxLength", most, most < math.inf)]
    return [(keyword, value) for keyword, value, counts in limits if counts]


def _bounds(low: Bound, high: Bound) -> list[tuple[str, object]]:
    return [
        (f"exclusive{keyword.title()}" if excluded else keyword, number)
        for keyword, (number, excluded) in (("minimum", low), ("maximum", high))
        if not math.isinf(number)
    ]
