"""What pydantic found wrong, in the words of someone who writes JSON."""

import json
from typing import TYPE_CHECKING, Any, NamedTuple

from mag.errors import quoted

if TYPE_CHECKING:
    from pydantic import ValidationError
    from pydantic_core import ErrorDetails

Place = tuple[str | int, ...]

_KINDS = {  # by the first word of pydantic's name for the error
    "string": "a string",
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "none": "null",
    **dict.fromkeys(("list", "tuple", "set", "frozen"), "a list"),
    **dict.fromkeys(("dict", "mapping", "model", "dataclass"), "an object"),
}
_RULES = {
    "greater_than": "must be above {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be below {lt}",
    "less_than_equal": "must be at most {le}",
    "literal_error": "must be {expected}",
    "enum": "must be {expected}",
    "union_tag_invalid": "must be one of {expected_tags}",
}
_STATEMENTS = {  # which the value would add nothing to
    "missing": "is required",
    "union_tag_not_found": "is required",
    "extra_forbidden": "is not a known field",
    "unexpected_keyword_argument": "is not a known field",
    "too_short": "has too few entries: the least is {min_length}",
    "too_long": "has too many entries: the most is {max_length}",
    "string_too_short": "has too few characters: the least is {min_length}",
    "string_too_long": "has too many characters: the most is {max_length}",
    "string_unicode": "is not valid Unicode",
    "int_parsing_size": "is too large",
    "json_invalid": "it is not valid JSON",
    "value_error": "{error}",  # a validator of mag's own
}


class Problem(NamedTuple):
    """Where some data is wrong, and how."""

    place: Place  # keys and indexes; empty for the whole
    words: str

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.place))}: {self.words}" if self.place else self.words


def first_problem(error: "ValidationError", data: object) -> Problem:
    """`data` is what was validated: values, or the bytes of JSON.

    Of a union's alternatives, the one that got furthest counts.
    """
    if isinstance(data, bytes) and error.errors()[0]["type"] != "json_invalid":
        data = json.loads(data)
    found = [(_place(each, data), each) for each in error.errors(include_url=False)]
    place = found[0][0]
    place = max((other for other, _ in found if other[: len(place)] == place), key=len)
    here = [each for other, each in found if other == place]
    if broken := next((each for each in here if not _kind(each)), None):
        return Problem(place, _broken_rule(broken))
    kinds = " or ".join(dict.fromkeys(filter(None, map(_kind, here))))
    subject = "its key " if "[key]" in here[0]["loc"] else ""
    return Problem(place, f"{subject}must be {kinds}, not {_shown(here[0]['input'])}")


def _place(error: "ErrorDetails", data: Any) -> Place:
    """pydantic's own also names the alternatives of unions, by their Python types."""
    place: list[str | int] = []
    for part in error["loc"]:
        if isinstance(data, dict) and part in data:
            data = data[part]
        elif isinstance(data, list) and isinstance(part, int):
            data = data[part] if part < len(data) else None
        else:
            continue
        place.append(part[:80] if isinstance(part, str) else part)
    if error["type"] == "missing" and isinstance(data, dict):
        place.append(error["loc"][-1])
    elif error["type"].startswith("union_tag"):
        place.append(_tag(error))
    return tuple(place)


def _tag(error: "ErrorDetails") -> str:
    """The field that chooses among a union's alternatives."""
    return str(error["ctx"]["discriminator"]).strip("'")


def _kind(error: "ErrorDetails") -> str | None:
    """What the value should have been, if it is of the wrong kind altogether."""
    name = error["type"]
    wrong_kind = name.endswith(("_type", "_parsing", "_from_float", "_number", "_required"))
    return _KINDS.get(name.partition("_")[0]) if wrong_kind else None


def _broken_rule(error: "ErrorDetails") -> str:
    name, given = error["type"], error.get("ctx", {})
    facts = {k: f"{v:.15g}" if isinstance(v, float) else v for k, v in given.items()}
    if name in _RULES:
        value = error["input"][_tag(error)] if "tag" in given else error["input"]
        return f"{_RULES[name].format(**facts)}, not {_shown(value)}"
    if name in _STATEMENTS:
        return _STATEMENTS[name].format(**facts)
    return f"cannot be {_shown(error['input'])}"


def _shown(value: object) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return quoted(value)
