"""Adds mag's entries to a configuration file's bytes, and takes them out again."""

import codecs
import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from ruamel.yaml.error import YAMLError
from tomlkit.exceptions import TOMLKitError

from mag.agents import formats
from mag.agents.description import Entries, File, Keys
from mag.errors import MagError, short_line

_MISSING: Any = object()
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def nested(entries: Entries) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for keys, value in entries.items():
        reduce(lambda table, key: table.setdefault(key, {}), keys[:-1], data)[keys[-1]] = value
    return data


def with_entries(path: Path, content: bytes, file: File) -> bytes:
    with _explained(path):
        document = _Document(path, content)
        missing = {k: v for k, v in file.defaults.items() if document.get(k) is _MISSING}
        for keys, value in {**missing, **file.entries}.items():
            document.set(keys, value)
        return document.content()


def without_entries(path: Path, content: bytes, original: bytes, entries: Entries) -> bytes:
    """For a file that has changed since: put back what mag replaced, and keep the rest."""
    with _explained(path):
        document, before = _Document(path, content), _Document(path, original)
        for keys, value in entries.items():
            now = document.get(keys)
            if not _is_still_mags(keys, now, value):
                continue  # the user has chosen otherwise since
            # Tables that were made only for this entry go with it.
            while len(keys) > 1 and not isinstance(before.get(keys[:-1]), dict):
                if len(document.get(keys[:-1])) > 1:
                    break
                keys = keys[:-1]
            document.set(keys, before.get(keys))
        return document.content()


def with_changes(
    path: Path, content: bytes, file: File, states: tuple[bytes, bytes], server: Sequence[str]
) -> tuple[bytes, bool]:
    """`content` with the changes between two `states` of its copy, and whether any is a removal.

    mag's entries are left out, as is whatever else has the `server`'s URL or key.
    """
    with _explained(path):
        document = _Document(path, content)
        before, after = (_Document(path, state) for state in states)
        if all(after.get(keys) is _MISSING for keys in file.entries):
            raise ValueError("its copy was emptied")
        removes = False
        for keys, value in _differences(before.get(()), after.get(()), (), file.entries):
            outer = (document.get(keys[:depth]) for depth in range(len(keys)))
            if _names_server(value, server) or not all(map(_can_hold_keys, outer)):
                continue
            removes |= value is _MISSING and document.get(keys) is not _MISSING
            document.set(keys, value)
        if document.content() != content:
            for keys, value in file.defaults.items():
                if document.get(keys) is _MISSING:
                    document.set(keys, value)
        return document.content(), removes


def _differences(old: Any, new: Any, at: Keys, mags: Entries) -> Iterator[tuple[Keys, Any]]:
    if at in mags or old == new:
        return
    holds_mags = any(keys[: len(at)] == at for keys in mags)
    if holds_mags or (isinstance(old, dict) and isinstance(new, dict)):
        old, new = (table if isinstance(table, dict) else {} for table in (old, new))
        for key in {**old, **new}:
            pair = old.get(key, _MISSING), new.get(key, _MISSING)
            yield from _differences(*pair, (*at, key), mags)
    else:
        yield at, new


def _can_hold_keys(value: Any) -> bool:
    return value is _MISSING or value is None or isinstance(value, dict)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)


def _names_server(value: Any, server: Sequence[str]) -> bool:
    return any(text.removesuffix("/v1") in server for text in _texts(value))


def _is_still_mags(keys: Keys, now: Any, written: Any) -> bool:
    """A table under mag's name always is. One in a shared slot is while it has mag's URL."""
    if now is _MISSING or not isinstance(written, dict):
        return bool(now == written)
    urls = {text for text in _texts(written) if "://" in text}
    return "mag" in keys or not urls.isdisjoint(_texts(now))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RecursionError, YAMLError, TOMLKitError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else error
        if isinstance(error, UnicodeDecodeError):
            cause = "it is not in UTF-8"
        raise MagError(
            f"mag cannot edit {path}, and has changed nothing: {short_line(str(cause))}"
        ) from None


class _Document:
    def __init__(self, path: Path, content: bytes) -> None:
        self._format = formats.for_suffix(path.suffix)
        self._mark = next((mark for mark in _MARKS if content.startswith(mark)), b"")
        self._encoding = _MARKS.get(self._mark, "utf-8")
        text = content.removeprefix(self._mark).decode(self._encoding)
        if "\0" in text:
            raise ValueError("it holds zero bytes, as UTF-16 does: save it as UTF-8")
        uniform = (
            end for end in ("\r\n", "\r") if end in text and "\n" not in text.replace(end, "")
        )
        self._newline = next(uniform, "\n")
        self._text = text.replace(self._newline, "\n")
        self._data = self._read()

    def content(self) -> bytes:
        return self._mark + self._text.replace("\n", self._newline).encode(self._encoding)

    def get(self, keys: Keys) -> Any:
        value = self._data
        for key in keys:
            value = value.get(key, _MISSING) if isinstance(value, dict) else _MISSING
        return value

    def set(self, keys: Keys, value: Any) -> None:
        """`_MISSING` removes the entry. The result is read back, and must differ only there."""
        if self.get(keys) == value:
            return
        while not isinstance(self.get(keys[:-1]), dict):
            keys, value = keys[:-1], {keys[-1]: value}
        table = self.get(keys[:-1])
        if value is _MISSING and len(table) == 1 and len(keys) > 1:
            keys, value = keys[:-1], {}  # in YAML, a table that loses its last entry is null
        expected = copy.deepcopy(self._data)
        table = reduce(lambda table, key: table[key], keys[:-1], expected)
        if value is _MISSING:
            del table[keys[-1]]
            self._text = self._format.remove(self._text, keys)
        else:
            table[keys[-1]] = value
            self._text = self._format.put(self._text, keys, value)
        self._data = self._read()
        if self._data != expected:
            raise ValueError(f"{'.'.join(keys)} cannot be set alone; `--print` shows what to add")

    def _read(self) -> dict[str, Any]:
        data = self._format.data(self._text)
        if data is not None and not isinstance(data, dict):
            raise ValueError("it does not hold a table of settings")
        return data or {}
