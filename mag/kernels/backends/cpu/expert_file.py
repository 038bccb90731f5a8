"""A stack of packed experts in the cache folder: mapped, checked as it is used, and made again."""

from __future__ import annotations

import contextlib
import logging
import warnings
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from mag import paths
from mag.system import files
from mag.system.mapping import MappedFile

log = logging.getLogger(__name__)


class ExpertFile:
    """One weight's experts as the backend packs them. NAME.crc has the size and each one's CRC-32.

    To check them all at a load would read more than RAM holds. So an expert is checked before its
    first use, when it has to be read anyway, and again after a write to the file.
    """

    def __init__(self, path: Path, count: int, pack: Callable[[], torch.Tensor]) -> None:
        self._path, self._index, self._pack = path, path.with_suffix(".crc"), pack
        self.unchecked = np.ones(count, bool)
        if not self._read_index():
            self._write(partial(paths.write_atomically, path))
        self._file = MappedFile(path, self._size)  # whose addresses programs hold
        with warnings.catch_warnings(action="ignore"):  # that it is read-only
            self.data = torch.frombuffer(self._file.buffer, dtype=torch.uint8).view(count, -1)
        _, self._changed = files.status(self._file.descriptor)

    def notice_writes(self) -> None:
        """Call it before `data` is read: to touch a page that was cut off kills the process."""
        now, changed = files.status(self._file.descriptor)
        if now.st_size < self._size:
            self.repair()
        elif changed != self._changed:
            self._changed, self.unchecked[:] = changed, True

    def check(self, expert: int) -> bool:
        """Whether it is as it was packed. Several threads may check at once."""
        sound: bool = zlib.crc32(self.data[expert].numpy().data) == self._checksums[expert]
        self.unchecked[expert] = not sound
        return sound

    def repair(self) -> None:
        log.warning("%s is damaged, and is packed again", self._path)
        self._write(partial(self._file.rewrite, replace=paths.write_atomically))
        _, self._changed = files.status(self._file.descriptor)
        self.unchecked[:] = False

    def _read_index(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            self._size, *self._checksums = np.frombuffer(self._index.read_bytes(), "<u8").tolist()
            listed = len(self._checksums) == len(self.unchecked)
            return listed and self._size == self._path.stat().st_size > 0
        return False

    def _write(self, store: Callable[[bytes], None]) -> None:
        packed = self._pack().numpy()
        self._size, self._checksums = packed.nbytes, [zlib.crc32(each.data) for each in packed]
        store(packed.tobytes())
        index = np.array([self._size, *self._checksums], "<u8")
        paths.write_atomically(self._index, index.tobytes())
