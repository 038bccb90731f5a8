"""A read-only mapping of a file that keeps its addresses when the file is written again."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

Replace = Callable[[Path, bytes], None]  # puts a new file in the place of the old one

if sys.platform == "win32":
    import contextlib

    from mag.system import files, win32

    _THIS_PROCESS = -1

    class MappedFile:
        """Windows lets nobody cut short or replace a mapped file, so it is rewritten in place."""

        def __init__(self, path: Path, size: int) -> None:
            self.descriptor = win32.open_file(path, win32.READ | win32.WRITE)
            weakref.finalize(self, os.close, self.descriptor)
            self.buffer = mmap.mmap(self.descriptor, size, access=mmap.ACCESS_READ)

        def rewrite(self, content: bytes, replace: Replace) -> None:
            files.write_at(self.descriptor, memoryview(content), 0)

    def page_in(address: int, size: int) -> None:
        with contextlib.suppress(OSError):
            win32.PrefetchVirtualMemory(_THIS_PROCESS, 1, (ctypes.c_size_t * 2)(address, size), 0)

    def page_out(address: int, size: int) -> None:
        with contextlib.suppress(OSError):  # it drops pages that are not locked, and then "fails"
            win32.VirtualUnlock(address, size)

else:
    import numpy as np

    _MAP_FIXED = 0x10  # on Linux and macOS
    _libc = ctypes.CDLL(None, use_errno=True)  # unlike the mmap module, it lets go of the GIL
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.mmap.restype = ctypes.c_void_p
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    class MappedFile:
        """To touch a page of `buffer` that was cut off the file kills the process."""

        def __init__(self, path: Path, size: int) -> None:
            self._path = path
            self.buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
            self._map()

        def rewrite(self, content: bytes, replace: Replace) -> None:
            replace(self._path, content)
            close_old = self._close
            self._map()
            close_old()

        def _map(self) -> None:
            descriptor = os.open(self._path, os.O_RDONLY)
            close = weakref.finalize(self, os.close, descriptor)
            address, size = np.frombuffer(self.buffer, np.uint8).ctypes.data, len(self.buffer)
            flags = mmap.MAP_SHARED | _MAP_FIXED
            if _libc.mmap(address, size, mmap.PROT_READ, flags, descriptor, 0) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            self.buffer.madvise(mmap.MADV_RANDOM)
            self.descriptor, self._close = descriptor, close

    def page_in(address: int, size: int) -> None:
        """Start to read part of a mapping."""
        _advise(address, size, mmap.MADV_WILLNEED)

    def page_out(address: int, size: int) -> None:
        """Take part of a mapping out of this process's memory. The page cache may keep it."""
        _advise(address, size, mmap.MADV_DONTNEED)

    def _advise(address: int, size: int, advice: int) -> None:
        skew = address % mmap.PAGESIZE
        _libc.madvise(address - skew, skew + size, advice)
