"""Reading files that may be damaged, or not what their names say."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from mag.errors import MagError, cause_of
from mag.errors import quoted as quoted
from mag.formats.versions import FileSet, OpenFile

_LFS_POINTER = b"version https://git-lfs"


def ollama_name(path: Path) -> str | None:
    """NAME:TAG, if the path is that of a manifest: manifests/HOST/OWNER/NAME/TAG in its folder."""
    if path.parts[-5:-4] == ("manifests",) and os.path.isdir(path.parents[4] / "blobs"):  # noqa: PTH112
        return f"{path.parent.name}:{path.name}"
    return None


def label(path: Path) -> str:
    """What a message calls the model or the file at a path."""
    return ollama_name(path) or str(path)


def damaged(path: Path, problem: str) -> MagError:
    return MagError(f"{label(path)} is damaged: {problem}; download it again")


def open_file(path: Path, files: FileSet | None = None) -> OpenFile:
    """A file that has content of its own, as one of `files`."""
    file = files.open(path) if files else OpenFile(path)
    if not file.size:
        raise damaged(path, "it is empty")
    if file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise MagError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    return file


def parse_object(path: Path, text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its JSON does not parse ({cause_of(error)})") from error
    if not isinstance(value, dict):
        raise damaged(path, "its JSON is not an object")
    return value


def read_object(path: Path, files: FileSet | None = None) -> dict[str, Any]:
    """A JSON file's content, or nothing if there is no such file."""
    files = files or FileSet()
    return parse_object(path, open_file(path, files).read()) if files.has(path) else {}
