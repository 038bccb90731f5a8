"""A model's folder of packed weights in the cache, and the removal of outdated ones."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import time
from pathlib import Path

from mag import paths
from mag.system import private

_UNUSED_SECONDS = 30 * 86400  # after which another model's files are removed
_DRAFT_SECONDS = 600  # after which nobody is still writing a file


def folder_for(kind: str, version: int, model: str, kernels: str) -> Path:
    """`model` identifies the weights, and `kernels` how they are packed."""
    return paths.cache_dir() / kind / f"v{version}-{digest(model)}-{digest(kernels)}"


def take_up(folder: Path) -> None:
    """Make it. Remove its model's files for other kernels, and those long out of use."""
    private.make_folder(folder)
    os.utime(folder)
    _, model, _ = folder.name.split("-")
    for draft in folder.glob(".*"):  # what a mag that was killed left half written
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _DRAFT_SECONDS:
                draft.unlink()
    for other in folder.parent.iterdir():
        with contextlib.suppress(OSError):
            unused = time.time() - other.stat().st_mtime > _UNUSED_SECONDS
            if other != folder and (unused or model in other.name):
                shutil.rmtree(other)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
