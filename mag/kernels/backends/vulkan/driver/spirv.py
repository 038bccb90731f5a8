"""Mends Slang's SPIR-V for the Vulkan memory model, which cooperative matrices require.

Under that model a barrier orders only the accesses that are marked as shared between threads.
Slang marks none, so a driver would be free to move them across it.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

_HEADER = 5  # words
_MEMORY_MODEL, _VULKAN = 14, 3
_POINTER_TYPE, _WORKGROUP = 32, 4
_POINTERS = {55, 59, 65, 66, 83}  # parameters, variables, access chains and copies
# Loads and stores, with the words that have their pointer and their flags.
_ACCESSES = {61: (3, 4), 62: (1, 3), 4457: (3, 6), 4458: (1, 5)}
_NON_PRIVATE = 0x20


def with_shared_accesses(code: bytes) -> bytes:
    """Each load and store of workgroup memory, cooperative or not, becomes `NonPrivatePointer`."""
    words: list[int] = np.frombuffer(code, "<u4").tolist()
    mended, types, pointers = words[:_HEADER], set(), set()
    for opcode, own in _instructions(words):
        if opcode == _MEMORY_MODEL and own[2] != _VULKAN:
            return code
        if opcode == _POINTER_TYPE and own[2] == _WORKGROUP:
            types.add(own[1])
        elif opcode in _POINTERS and own[1] in types:
            pointers.add(own[2])
        elif opcode in _ACCESSES and own[_ACCESSES[opcode][0]] in pointers:
            flags = _ACCESSES[opcode][1]
            own += [0] * (len(own) == flags)
            own[0], own[flags] = len(own) << 16 | opcode, own[flags] | _NON_PRIVATE
        mended += own
    return np.array(mended, "<u4").tobytes()


def _instructions(words: list[int]) -> Iterator[tuple[int, list[int]]]:
    at = _HEADER
    while at < len(words):
        count, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at : at + count]
        at += count
