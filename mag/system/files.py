"""Reading and writing at an offset, and the dates and replacement of files that may be open.

On Windows too, a file that is opened here can be renamed or deleted meanwhile. But there no file
can take the place of an open one.
"""

import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

# How far a file's date may lag `file_clock_ns`. Linux's coarse clock is the one that dates files.
CLOCK_LAG_NS = {"linux": 0, "win32": 16_000_000}.get(sys.platform, 10_000_000)

if sys.platform == "win32":
    import contextlib
    import ctypes
    import msvcrt
    from collections.abc import Callable

    from mag.system import win32

    _MOST_AT_ONCE = 1 << 30  # a count has 32 bits
    _END_OF_FILE = 38
    _NO_BUFFERING, _ALSO_FOLDERS = 0x2000_0000, 0x0200_0000
    _TICKS_TO_1970 = 116_444_736 * 10**9  # of 100 ns, from 1601
    _REPLACE_SECONDS = 2

    def open_to_read(path: Path) -> int:
        return win32.open_file(path, win32.READ)

    def open_uncached(path: Path) -> int:
        return win32.open_file(path, win32.READ, flags=_NO_BUFFERING)

    def _transfer(call: Callable[..., int], descriptor: int, data: memoryview, offset: int) -> int:
        size, done = min(data.nbytes, _MOST_AT_ONCE), ctypes.c_ulong()
        array = ctypes.c_char * size
        buffer = array.from_buffer_copy(data) if data.readonly else array.from_buffer(data)
        place, handle = win32.Overlapped(offset=offset), msvcrt.get_osfhandle(descriptor)
        call(handle, buffer, size, ctypes.byref(done), ctypes.byref(place))
        return done.value

    def read_into(descriptor: int, target: memoryview, offset: int) -> int:
        try:
            return _transfer(win32.ReadFile, descriptor, target, offset)
        except OSError as error:
            if error.winerror != _END_OF_FILE:
                raise
            return 0

    def read_at(descriptor: int, count: int, offset: int) -> bytes:
        content = memoryview(bytearray(count))
        return bytes(content[: read_into(descriptor, content, offset)])

    def _write_some(descriptor: int, data: memoryview, offset: int) -> int:
        return _transfer(win32.WriteFile, descriptor, data, offset)

    def status(file: Path | int) -> tuple[os.stat_result, int]:
        """Here `st_ctime` is the time of creation, and the time of change takes another call."""
        if isinstance(file, Path):
            descriptor = win32.open_file(file, 0x80, flags=_ALSO_FOLDERS)  # FILE_READ_ATTRIBUTES
            try:
                return status(descriptor)
            finally:
                os.close(descriptor)
        basic = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO: created, read, written, changed
        win32.GetFileInformation(msvcrt.get_osfhandle(file), 0, basic, ctypes.sizeof(basic))
        return os.fstat(file), 100 * ((basic[3] or basic[2]) - _TICKS_TO_1970)  # FAT has no fourth

    def replace(source: Path, target: Path) -> None:
        """Waits for a reader or a virus scanner that has one of them open for a moment."""
        deadline = time.monotonic() + _REPLACE_SECONDS
        while time.monotonic() < deadline and not target.is_dir():
            with contextlib.suppress(PermissionError):
                source.replace(target)
                return
            time.sleep(0.01)
        source.replace(target)

else:
    read_at = os.pread

    def open_to_read(path: Path) -> int:
        return os.open(path, os.O_RDONLY)

    def open_uncached(path: Path) -> int:
        """Reads go to the disk, and need an aligned buffer. Raises `OSError` where they cannot."""
        if sys.platform != "linux":
            raise OSError("the page cache cannot be bypassed")
        return os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read_into(descriptor: int, target: memoryview, offset: int) -> int:
        """The count of bytes, which is 0 at the end. Threads may share a descriptor."""
        return os.preadv(descriptor, [target], offset)

    def _write_some(descriptor: int, data: memoryview, offset: int) -> int:
        return os.pwrite(descriptor, data, offset)

    def status(file: Path | int) -> tuple[os.stat_result, int]:
        """Also when the file or its attributes last changed, in nanoseconds since 1970."""
        found = os.stat(file)  # noqa: PTH116
        return found, found.st_ctime_ns

    def replace(source: Path, target: Path) -> None:
        source.replace(target)


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = _write_some(descriptor, data, offset)
        data, offset = data[count:], offset + count


def read_ahead(descriptor: int, offsets: Iterable[int], count: int) -> None:
    """Where the system takes such a hint, the disk then fetches all these places at once."""
    if sys.platform == "linux":
        for offset in offsets:
            os.posix_fadvise(descriptor, offset, count, os.POSIX_FADV_WILLNEED)


def file_clock_ns() -> int:
    if sys.platform == "linux":
        return time.clock_gettime_ns(5)  # CLOCK_REALTIME_COARSE
    return time.time_ns()
