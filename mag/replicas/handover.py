"""The folder in shared memory through which prefixes move while the disk tier is off."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from mag.system.locks import lock
from mag.system.sharing import SHARED_MEMORY

_PREFIX = "mag-prefixes-"


class Handover:
    """A private folder, locked for as long as its server lives."""

    def __init__(self, within: Path) -> None:
        for left in within.glob(f"{_PREFIX}*"):  # by servers that were killed
            with contextlib.suppress(OSError):
                if not left.is_symlink() and any(left.iterdir()):  # a new one is not locked yet
                    _remove(left, _locked(left))
        self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=within))
        self.close = weakref.finalize(self, _remove, self.folder, _locked(self.folder))

    @classmethod
    def open(cls) -> Handover | None:
        """`None` where the system has no such memory."""
        with contextlib.suppress(OSError):
            return cls(SHARED_MEMORY) if SHARED_MEMORY else None
        return None


def _locked(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        lock(descriptor)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove(folder: Path, descriptor: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)
