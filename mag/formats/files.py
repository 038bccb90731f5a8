"""Reading files that may be damaged, or not what their names say."""

from __future__ import annotations

import hashlib
import json
import mmap
import reprlib
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mag.errors import MagError

_LFS_POINTER = b"version https://git-lfs"
_brief = reprlib.Repr()
_brief.maxstring = 120
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def quoted(value: object) -> str:
    """Something out of a file, short and safe enough for a one-line message."""
    return _brief.repr(value)


def damaged(path: Path, problem: str) -> MagError:
    return MagError(f"{path} is damaged: {problem}; download it again")


def map_file(path: Path) -> mmap.mmap:
    """The whole file, read-only. The mapping lasts as long as any view of it."""
    size = path.stat().st_size
    if not path.is_file():
        raise MagError(f"{path} is not a regular file")
    if not size:
        raise damaged(path, "it is empty")
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise MagError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    _mappings.add(data)
    return data


def release_mapped_pages() -> None:
    """Take what has been read of mapped files out of the resident set. They stay readable."""
    for data in list(_mappings):
        data.madvise(mmap.MADV_DONTNEED)


def parse_object(path: Path, text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its JSON does not parse ({error})") from error
    if not isinstance(value, dict):
        raise damaged(path, "its JSON is not an object")
    return value


def read_object(path: Path) -> dict[str, Any]:
    """A JSON file's content, or nothing if there is no such file."""
    return parse_object(path, map_file(path)[:]) if path.exists() else {}


def fingerprint(paths: Iterable[Path], *more: str) -> str:
    """Changes when a file is replaced or written to, without reading gigabytes to find out."""
    files = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in paths]
    return hashlib.sha256(repr((files, more)).encode()).hexdigest()[:32]
