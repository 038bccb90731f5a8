"""A stack of packed experts in the cache folder: mapped, checked as it is used, and made again."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import mmap
import os
import warnings
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from mag import paths

log = logging.getLogger(__name__)

_MAP_FIXED = 0x10  # on Linux and macOS
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_mmap.restype = ctypes.c_void_p


class ExpertFile:
    """One weight's experts as the backend packs them. NAME.crc has the size and each one's CRC-32.

    To check them all at a load would read more than RAM holds. So an expert is checked before its
    first use, when it has to be read anyway, and again after a write to the file.
    """

    def __init__(self, path: Path, count: int, pack: Callable[[], torch.Tensor]) -> None:
        self._path, self._index, self._pack = path, path.with_suffix(".crc"), pack
        self.unchecked = np.ones(count, bool)
        self._changed = 0  # the file's ctime, as last seen
        if not self._read_index():
            self._write()
        self._addresses = mmap.mmap(-1, self._size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        with warnings.catch_warnings(action="ignore"):  # that it is read-only
            self.data = torch.frombuffer(self._addresses, dtype=torch.uint8).view(count, -1)
        self._map()

    def notice_writes(self) -> None:
        """Call it before `data` is read: to touch a page that was cut off kills the process."""
        now = os.fstat(self._descriptor)
        if now.st_size < self._size:
            self.repair()
        elif now.st_ctime_ns != self._changed:
            self._changed, self.unchecked[:] = now.st_ctime_ns, True

    def check(self, expert: int) -> bool:
        """Whether it is as it was packed. Several threads may check at once."""
        sound: bool = zlib.crc32(self.data[expert].numpy().data) == self._checksums[expert]
        self.unchecked[expert] = not sound
        return sound

    def repair(self) -> None:
        log.warning("%s is damaged, and is packed again", self._path)
        self._write()
        close_old = self._close
        self._map()
        close_old()
        self.unchecked[:] = False

    def _map(self) -> None:
        """Always at the same addresses, since programs hold them."""
        descriptor = os.open(self._path, os.O_RDONLY)
        close = weakref.finalize(self, os.close, descriptor)
        address, flags = self.data.data_ptr(), mmap.MAP_SHARED | _MAP_FIXED
        if _mmap(address, len(self._addresses), mmap.PROT_READ, flags, descriptor, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._addresses.madvise(mmap.MADV_RANDOM)
        self._descriptor, self._close = descriptor, close
        self._changed = os.fstat(descriptor).st_ctime_ns

    def _read_index(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            self._size, *self._checksums = np.frombuffer(self._index.read_bytes(), "<u8").tolist()
            listed = len(self._checksums) == len(self.unchecked)
            return listed and self._size == self._path.stat().st_size > 0
        return False

    def _write(self) -> None:
        packed = self._pack().numpy()
        self._size, self._checksums = packed.nbytes, [zlib.crc32(each.data) for each in packed]
        paths.write_atomically(self._path, packed.tobytes())
        index = np.array([self._size, *self._checksums], "<u8")
        paths.write_atomically(self._index, index.tobytes())
