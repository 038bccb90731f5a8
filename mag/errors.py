"""Failures that a user can act on, and the words for values and for other failures."""

import json
import re
from collections.abc import Mapping
from itertools import islice

_LONGEST, _MOST_ENTRIES, _DEEPEST = 120, 6, 3


class MagError(Exception):
    """A failure that a user can act on.

    Its message is one line that names the cause and, where there is one, the fix.
    """


class OutOfMemoryError(MagError):
    """The device or the operating system refused an allocation."""


class FileChangedError(MagError):
    """A model's file is no longer the one that was opened. Opening it again gives the new one."""


def quoted(value: object, depth: int = 0) -> str:
    """A value from outside, short and safe for a message. All but text is spelt as in JSON."""
    if isinstance(value, bytes):
        value = value[: _LONGEST + 1].decode(errors="replace")
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        shown = [*islice(value, _MOST_ENTRIES if depth < _DEEPEST else 0)]
        parts, more = (
            [quoted(each, depth + 1) for each in shown],
            ["..."][: len(value) - len(shown)],
        )
        if not isinstance(value, Mapping):
            return f"[{', '.join(parts + more)}]"
        parts = [
            f"{k}: {quoted(value[key], depth + 1)}" for k, key in zip(parts, shown, strict=True)
        ]
        return f"{{{', '.join(parts + more)}}}"
    if isinstance(value, int) and value.bit_length() > 3 * _LONGEST:
        return "a number of over a hundred digits"
    if value is None or isinstance(value, bool | int | float):
        return json.dumps(value)
    text = str(value)
    text = f"{text[: _LONGEST - 3]}..." if len(text) > _LONGEST else text
    return json.dumps(text, ensure_ascii=not text.isprintable()) if depth else repr(text)


def short_line(text: str) -> str:
    """Words that may hold text from outside, short and safe for a message. The end is kept."""
    if len(text) > 2 * _LONGEST:
        text = f"{text[:_LONGEST]}...{text[-_LONGEST // 2 :]}"
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def cause_of(error: BaseException) -> str:
    """Any failure as a clause, without Python's class names and error numbers."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, json.JSONDecodeError):
        found = error.msg.removesuffix(" at")
        return f"{found[:1].lower()}{found[1:]} at line {error.lineno}, column {error.colno}"
    if isinstance(error, UnicodeDecodeError):
        return f"byte {error.start} is not {error.encoding.upper()}"
    if isinstance(error, KeyError) and error.args:
        return f"{quoted(error.args[0])} is missing"
    if isinstance(error, MemoryError):
        return "out of memory"
    if text := re.sub(r"^\[Errno -?\d+\] ", "", str(error).strip().partition("\n")[0]):
        return text
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(error).__name__).lower()  # as "read timeout"
