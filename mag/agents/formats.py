"""Puts or removes one entry in a configuration's text, and leaves every other byte alone."""

import io
import json
import re
import textwrap
from collections.abc import Callable
from functools import reduce
from typing import Any, Protocol

import tomlkit
from ruamel.yaml import YAML

from mag.agents.description import Keys
from mag.agents.spans import Json5Reader, Span, read_yaml


class Format(Protocol):
    """A configuration format whose entries can be put and removed in place.

    In `put` and `remove`, all of `keys` but the last lead through tables that exist.
    """

    def data(self, text: str) -> Any: ...
    def put(self, text: str, keys: Keys, value: Any) -> str: ...
    def remove(self, text: str, keys: Keys) -> str: ...


class Toml:
    """The `Format` of TOML files."""

    def data(self, text: str) -> Any:
        return tomlkit.parse(text).unwrap()

    def put(self, text: str, keys: Keys, value: Any) -> str:
        document = tomlkit.parse(text)
        self._table(document, keys)[keys[-1]] = value
        return document.as_string()

    def remove(self, text: str, keys: Keys) -> str:
        document = tomlkit.parse(text)
        del self._table(document, keys)[keys[-1]]
        return document.as_string()

    @staticmethod
    def _table(document: Any, keys: Keys) -> Any:
        return reduce(lambda table, key: table[key], keys[:-1], document)


class Spliced:
    """The `Format` of JSON, and of YAML, whose mappings may be braced like JSON's or indented."""

    def __init__(self, read: Callable[[str], tuple[Any, Span | None]], *, yaml: bool) -> None:
        self._read, self._yaml = read, yaml

    def data(self, text: str) -> Any:
        return self._read(text)[0]

    def put(self, text: str, keys: Keys, value: Any) -> str:
        key = keys[-1]
        if (root := self._read(text)[1]) is None:
            whole = _block(key, value, "") if self._yaml else _json({key: value}, "", "  ")
            return text + ("\n" if text[-1:] not in ("", "\n") else "") + whole + "\n"
        parent, members = _parent(root, keys)
        if parent.braced:
            return _put_braced(text, parent, members, key, value, _indent_unit(text, root))
        start, span = members.get(key) or next(reversed(members.values()))
        indent = " " * _column(text, start)
        written, end = _block(key, value, indent), _line_end(text, span.end)
        if key not in members:
            return f"{text[:end]}\n{written}{text[end:]}"
        # A comment on the key's line stays there, however many lines the value takes.
        first_end = _line_end(text, start)
        if span.end <= first_end:
            comment = text[span.end : first_end]
        else:
            comment, end = "".join(re.findall(r"\s+#.*", text[start:first_end])), span.end
        head, newline, rest = written.lstrip().partition("\n")
        return text[:start] + head + comment + newline + rest + text[end:]

    def remove(self, text: str, keys: Keys) -> str:
        parent, members = _parent(self._read(text)[1] or Span(0, 0), keys)
        start, span = members[keys[-1]]
        if not parent.braced:
            return _cut(text, start, span.end)
        if (comma := _comma_after(text, span.end)) is not None:
            return _cut(text[:comma] + text[comma + 1 :], start, span.end)
        earlier = [other.end for at, other in members.values() if at < start]
        comma = _comma_after(text, max(earlier)) if earlier else None
        text = _cut(text, start, span.end)
        return text if comma is None else text[:comma] + text[comma + 1 :]


def for_suffix(suffix: str) -> Format:
    if suffix == ".toml":
        return Toml()
    if suffix in (".yml", ".yaml"):
        return Spliced(read_yaml, yaml=True)
    return Spliced(lambda text: Json5Reader(text).read(), yaml=False)


def _parent(span: Span, keys: Keys) -> tuple[Span, dict[str, tuple[int, Span]]]:
    for key in keys[:-1]:
        span = (span.members or {}).get(key, (0, Span(0, 0)))[1]
    if span.members is None:
        raise ValueError(
            f"{'.'.join(keys[:-1])} is an alias, and mag would have to change its source"
        )
    return span, span.members


def _put_braced(
    text: str, parent: Span, members: dict[str, tuple[int, Span]], key: str, value: Any, unit: str
) -> str:
    outer = _indent_at(text, parent.start)
    start, last = members.get(key) or max(members.values(), key=lambda m: m[0], default=(0, None))
    own_lines = last is None or "\n" in text[parent.start : start]
    indent = _indent_at(text, start) if last else outer + unit
    written = _json(value, indent, unit if own_lines else None)
    if last and key in members:
        return text[: last.start] + written + text[last.end :]
    member = f"{json.dumps(key)}: {written}"
    end = len(text[: parent.end - 1].rstrip())  # after any comment on the last member
    if last is None:
        closing = text[end : parent.end] if "\n" in text[end : parent.end] else f"\n{outer}}}"
        return f"{text[:end]}\n{indent}{member}{closing}{text[parent.end :]}"
    if not own_lines:
        return f"{text[: last.end]}, {member}{text[last.end :]}"
    if _comma_after(text, last.end) is not None:
        return f"{text[:end]}\n{indent}{member},{text[end:]}"
    return f"{text[: last.end]},{text[last.end : end]}\n{indent}{member}{text[end:]}"


def _json(value: Any, indent: str, unit: str | None) -> str:
    return json.dumps(value, indent=unit, ensure_ascii=False).replace("\n", f"\n{indent}")


def _block(key: str, value: Any, indent: str) -> str:
    yaml, out = YAML(), io.StringIO()
    yaml.width = 1 << 20
    yaml.version = (1, 1)  # quotes `no` and `on`, which older readers take for booleans
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump({key: value}, out)
    return textwrap.indent(out.getvalue().partition("---\n")[2].rstrip("\n"), indent)


def _comma_after(text: str, at: int) -> int | None:
    match = re.compile(r"(?:\s|(?://|#)[^\n]*+|/\*(?:[^*]|\*(?!/))*+\*/)*+,").match(text, at)
    return match.end() - 1 if match else None


def _column(text: str, at: int) -> int:
    return at - text.rfind("\n", 0, at) - 1


def _indent_at(text: str, at: int) -> str:
    line = text[at - _column(text, at) : at]
    return line[: len(line) - len(line.lstrip())]


def _indent_unit(text: str, root: Span) -> str:
    starts = [start for start, _ in (root.members or {}).values()]
    return (_indent_at(text, starts[0]) if starts else "") or "  "


def _line_end(text: str, at: int) -> int:
    return at + len(text[at:].partition("\n")[0].removesuffix("\r"))


def _cut(text: str, start: int, end: int) -> str:
    """With the whole line, if nothing else is on it."""
    line_start, line_end = start - _column(text, start), _line_end(text, end)
    if (text[line_start:start] + text[end:line_end]).strip():
        if text[line_start:start].strip():
            return text[:start].rstrip(" ") + text[end:]
        return text[:start] + text[end:].lstrip(" ")
    return text[:line_start] + text[line_end:].partition("\n")[2]
