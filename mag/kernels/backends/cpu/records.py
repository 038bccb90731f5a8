"""The kernels' structs as ctypes, read from the C source so that the two cannot disagree."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from mag.kernels.backends.cpu.build import SOURCES, kernels_in, unlisted_sources

Record = ctypes.Structure
_STRUCT = re.compile(r"typedef struct \{(.*?)\} (\w+);", re.DOTALL)


def record(kind: str, /, **fields: Any) -> Record:
    """A struct by its name in C. Fields left out are zero, and a pointer is an address or None."""
    struct: type[Record] = _structs()[kind]
    if unknown := [name for name in fields if not hasattr(struct, name)]:
        raise TypeError(f"{kind} has no field {unknown[0]!r}")
    return struct(**fields)


def array(records: list[Record]) -> ctypes.Array[Record]:
    """Adjacent copies of records of one kind."""
    return (type(records[0]) * len(records))(*records)


def integers(numbers: Sequence[int]) -> ctypes.c_void_p:
    """A `pointer` to them, or to addresses, in 64 bits."""
    return pointer((ctypes.c_int64 * len(numbers))(*numbers))


def pointer(target: ctypes.Array[Any]) -> ctypes.c_void_p:
    """A field's value that keeps `target` alive for as long as its record."""
    return ctypes.cast(target, ctypes.c_void_p)


@cache
def _structs() -> dict[str, Any]:
    types: dict[str, Any] = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}
    structs = _STRUCT.findall((SOURCES / "launch.h").read_text("utf-8"))
    for source in unlisted_sources():
        own = kernels_in([source])
        structs += [
            (body, name) for body, name in _STRUCT.findall(source.read_text("utf-8")) if name in own
        ]
    for body, name in structs:
        fields = [
            (field.lstrip("*"), ctypes.c_void_p if field.startswith("*") else types[kind])
            for kind, declared in re.findall(r"(?:const )?(\w+) ([^;]+);", body)
            for field in re.split(r",\s*", declared)
        ]
        types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return types
