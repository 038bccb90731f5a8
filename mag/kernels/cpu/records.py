"""The structs of `c/launch.h` as ctypes, read from that file so that the two cannot disagree."""

from __future__ import annotations

import ctypes
import re
from functools import cache
from typing import Any

from mag.kernels.cpu.build import SOURCES

Record = ctypes.Structure


def record(kind: str, /, **fields: Any) -> Record:
    """A struct by its name in C. Fields left out are zero, and a pointer is an address or None."""
    struct: type[Record] = _structs()[kind]
    if unknown := [name for name in fields if not hasattr(struct, name)]:
        raise TypeError(f"{kind} has no field {unknown[0]!r}")
    return struct(**fields)


def array(records: list[Record]) -> ctypes.Array[Record]:
    """Adjacent copies of records of one kind."""
    return (type(records[0]) * len(records))(*records)


def pointer(target: ctypes.Array[Record]) -> ctypes.c_void_p:
    """A field's value that keeps `target` alive for as long as its record."""
    return ctypes.cast(target, ctypes.c_void_p)


@cache
def _structs() -> dict[str, Any]:
    types: dict[str, Any] = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}
    header = (SOURCES / "launch.h").read_text()
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", header, re.DOTALL):
        fields = [
            (field.lstrip("*"), ctypes.c_void_p if field.startswith("*") else types[kind])
            for kind, declared in re.findall(r"(?:const )?(\w+) ([^;]+);", body)
            for field in re.split(r",\s*", declared)
        ]
        types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return types
