"""One GGUF file's header. Nothing that it declares is believed before it is checked.

The `gguf` package's reader makes an array of every string, which takes seconds on a large
vocabulary, and it trusts the counts. Here lists of strings are stepped over and decoded on demand.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mag.errors import MagError
from mag.formats.encodings import ENCODINGS, MXFP4_OLLAMA, Encoding
from mag.formats.files import damaged, open_file, quoted
from mag.formats.tensor import Tensor
from mag.formats.versions import FileSet, OpenFile

_TENSOR_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K",
    11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS",
    19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 30: "BF16",
    39: "MXFP4", 40: "NVFP4",
}  # fmt: skip
_GPT_OSS_TYPES = {4: MXFP4_OLLAMA}  # in Ollama's first files, before GGUF had MXFP4
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_WINDOW = 1 << 20  # bytes of a header that are read at once

# Far above any real file. They bound the time spent on a large file of nonsense.
_MOST_ENTRIES = 1 << 17  # settings, or tensors
_MOST_ITEMS = 1 << 22  # in all lists together
_MOST_TEXT = 1 << 26  # bytes in one string
_DEEPEST = 4


@dataclass(frozen=True, repr=False)
class Strings:
    """A list of strings that is still in the file."""

    _file: OpenFile
    _start: int
    _size: int
    _count: int

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"{self._count} strings"

    def read(self) -> list[str]:
        data = self._file.read(self._start, self._size)
        at, length, strings = 0, _LENGTH.unpack_from, []
        for _ in range(self._count):
            start = at + 8
            at = start + length(data, at)[0]
            strings.append(data[start:at].decode(errors="replace"))
        return strings


@dataclass(frozen=True)
class Header:
    """The settings and tensors that one GGUF file declares."""

    file: OpenFile
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


class TensorTypeError(MagError):
    """A tensor of a type that mag does not support."""

    def __init__(self, path: Path, tensor: str, kind: str) -> None:
        super().__init__(
            f"{path} holds tensor {quoted(tensor)} of type {kind}, which is not supported: "
            f"choose a file with only {', '.join(ENCODINGS)}"
        )
        self.kind = kind


def read_header(path: Path, files: FileSet | None = None) -> Header:
    reader = _Reader(open_file(path, files))
    metadata, entries = _declared(reader)
    tensors = _placed(reader, entries, metadata.get("general.alignment", 32))
    return Header(reader.file, metadata, tensors)


def read_start(path: Path) -> dict[str, Any]:
    """The settings of a file whose tensors have yet to arrive. Their types are checked."""
    return _declared(_Reader(open_file(path)))[0]


def _declared(reader: _Reader) -> tuple[dict[str, Any], list[_Entry]]:
    path = reader.path
    if reader.file.read(0, 4) != b"GGUF":
        raise MagError(f"{path} is not a GGUF file: name a .gguf file or a folder of safetensors")
    reader.skip(4)
    version = reader.scalar("I")
    if version not in (2, 3):
        kind = "big-endian" if version and not version & 0xFFFF else f"version {version}"
        raise MagError(f"{path} is {kind} GGUF: only little-endian versions 2 and 3 can be read")
    tensor_count = reader.count("tensors", 32, _MOST_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(reader.count("settings", 13, _MOST_ENTRIES)):
        key = reader.string()
        if key in metadata:
            raise damaged(path, f"it sets {quoted(key)} twice")
        metadata[key] = reader.value(reader.scalar("I"))
    types = {kind: ENCODINGS[name] for kind, name in _TENSOR_TYPES.items()}
    types |= _GPT_OSS_TYPES if metadata.get("general.architecture") == "gptoss" else {}
    return metadata, [reader.tensor_entry(types) for _ in range(tensor_count)]


@dataclass(frozen=True)
class _Entry:
    name: str
    shape: tuple[int, ...]
    encoding: Encoding
    offset: int


def _placed(reader: _Reader, entries: list[_Entry], alignment: object) -> dict[str, Tensor]:
    path, file = reader.path, reader.file
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged(path, f"its alignment, {quoted(alignment)}, is not a power of two")
    base = end = -(-reader.at // alignment) * alignment
    tensors = {}
    for entry in sorted(entries, key=lambda entry: entry.offset):
        name, start = quoted(entry.name), base + entry.offset
        if entry.name in tensors:
            raise damaged(path, f"it holds tensor {name} twice")
        if entry.offset % alignment or start < end:
            raise damaged(path, f"tensor {name} is misaligned or overlaps another")
        end = start + math.prod(entry.shape[:-1]) * entry.encoding.row_bytes(entry.shape[-1])
        if end > file.size:
            raise damaged(path, f"it is cut short at {file.size:,} bytes, within tensor {name}")
        tensors[entry.name] = Tensor.stored(entry.name, entry.shape, entry.encoding, file, start)
    return tensors


class _Reader:
    def __init__(self, file: OpenFile) -> None:
        self.file, self.path, self.at = file, file.path, 0
        self._window, self._window_at = b"", 0
        self._items_left = _MOST_ITEMS

    def skip(self, size: int) -> int:
        """Returns where the skipped bytes start."""
        start, self.at = self.at, self.at + size
        if self.at > self.file.size:
            raise self._cut_short()
        return start

    def take(self, size: int) -> bytes:
        start = self.skip(size)
        if self.at > self._window_at + len(self._window):
            self._window, self._window_at = self.file.read(start, max(size, _WINDOW)), start
        return self._window[start - self._window_at : self.at - self._window_at]

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, what: str, least_bytes: int, most: int) -> int:
        count: int = self.scalar("Q")
        if count > most or count * least_bytes > self.file.size - self.at:
            problem = f"it declares {count:,} {what} in a file of {self.file.size:,} bytes"
            raise damaged(self.path, problem)
        return count

    def string(self) -> str:
        return self.take(self.count("bytes of text", 1, _MOST_TEXT)).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise damaged(self.path, f"a setting has the unknown type {kind}")
        if depth == _DEEPEST:
            raise damaged(self.path, "its lists are nested too deeply")
        kind, count = self.scalar("I"), self.count("list items", 1, self._items_left)
        self._items_left -= count
        if kind in _SCALARS:
            item = np.dtype("<" + _SCALARS[kind])
            return np.frombuffer(self.take(count * item.itemsize), item).tolist()
        if kind == _STRING:
            return self._strings(count)
        return [self.value(kind, depth + 1) for _ in range(count)]

    def tensor_entry(self, types: Mapping[int, Encoding]) -> _Entry:
        name, rank = self.string(), self.scalar("I")
        if not 1 <= rank <= 4:
            raise damaged(self.path, f"tensor {quoted(name)} has {rank} dimensions")
        shape = tuple(reversed([self.scalar("Q") for _ in range(rank)]))
        kind = self.scalar("I")
        if kind not in types:
            raise TensorTypeError(self.path, name, _type_name(kind))
        encoding = types[kind]
        if 0 in shape or shape[-1] % encoding.weights:
            problem = f"tensor {quoted(name)} cannot be {encoding.name} of shape {quoted(shape)}"
            raise damaged(self.path, problem)
        return _Entry(name, shape, encoding, self.scalar("Q"))

    def _strings(self, count: int) -> Strings:
        start, left, length = self.at, count, _LENGTH.unpack_from
        while left:
            self.skip(self.scalar("Q"))  # which moves the window here
            window, at, stepped = self._window, self.at - self._window_at, 1
            try:
                for stepped in range(1, left):  # noqa: B007
                    at += 8 + length(window, at)[0]
                left = 0
            except (struct.error, OverflowError):  # at the window's end
                left -= stepped
            self.skip(self._window_at + at - self.at)
        return Strings(self.file, start, self.at - start, count)

    def _cut_short(self) -> MagError:
        return damaged(self.path, f"it is cut short at {self.file.size:,} bytes, within its header")


def _type_name(kind: int) -> str:
    from gguf import GGMLQuantizationType  # slow to import, and needed only for this message

    return next((str(known.name) for known in GGMLQuantizationType if known == kind), str(kind))
