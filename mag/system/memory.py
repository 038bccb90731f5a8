"""Memory from the system itself: addresses that are backed on demand, and huge pages."""

import contextlib
import ctypes
import mmap
import sys

HUGE_PAGE = 2 << 20
_M_ARENA_MAX = -8  # of glibc's malloc.h

if sys.platform == "win32":
    import weakref

    from mag.system import win32

    _COMMIT, _RESERVE, _DECOMMIT, _RELEASE = 0x1000, 0x2000, 0x4000, 0x8000
    _READ_WRITE = 4

    class Reservation:
        """Windows does not overcommit, so to touch what is not backed kills the process."""

        def __init__(self, size: int) -> None:
            self._address = win32.VirtualAlloc(None, size, _RESERVE, _READ_WRITE)
            self.buffer = (ctypes.c_uint8 * size).from_address(self._address)
            free = weakref.finalize(self.buffer, win32.VirtualFree, self._address, 0, _RELEASE)
            free.atexit = False  # another thread may be in the middle of a step

        def back(self, start: int, size: int) -> None:
            win32.VirtualAlloc(self._address + start, size, _COMMIT, _READ_WRITE)

        def discard(self, start: int, size: int) -> None:
            win32.VirtualFree(self._address + start, size, _DECOMMIT)

    def zeroed(size: int) -> mmap.mmap:
        return mmap.mmap(-1, size)

else:
    _PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    _NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE
    # On macOS, MADV_DONTNEED keeps the bytes, and only makes them the first to be swapped out.
    _DISCARD = mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED

    class Reservation:
        """Addresses that take no memory yet. They last as long as `buffer` does."""

        def __init__(self, size: int) -> None:
            self.buffer = mmap.mmap(-1, size, _PRIVATE | _NO_RESERVE)

        def back(self, start: int, size: int) -> None:
            """Call it before a range is touched. Here the first write to a page backs that."""

        def discard(self, start: int, size: int) -> None:
            self.buffer.madvise(_DISCARD, start, size)

    def zeroed(size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, _PRIVATE)


def prefer_huge_pages(memory: mmap.mmap, start: int, size: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # the system may have none
            memory.madvise(mmap.MADV_HUGEPAGE, start, size)


def use_one_heap() -> None:
    """For a server, before its threads start. `trim_heap` leaves much of a thread's own heap."""
    if sys.platform == "linux" and (option := getattr(ctypes.CDLL(None), "mallopt", None)):
        option(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Return what the C library keeps for later. Only glibc needs to be told."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
