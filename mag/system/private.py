"""Files and folders that no other account can read.

Windows ignores modes, and gives a new file its folder's access list. So there each of these is made
with a list of its own, and none is made on a disk that keeps no such lists.
"""

import contextlib
import os
import sys
from pathlib import Path

if sys.platform == "win32":
    import ctypes
    import errno
    import msvcrt
    from functools import cache

    from mag.system import win32
    from mag.system.accounts import own_uid

    _ACCESS_LIST, _PROTECTED = 4, 0x8000_0000  # DACL_SECURITY_INFORMATION: and inherit nothing
    _KEEPS_LISTS = 8  # FILE_PERSISTENT_ACLS
    _ALSO_FOLDERS = 0x0200_0000  # FILE_FLAG_BACKUP_SEMANTICS

    @cache
    def security() -> win32.SecurityAttributes:
        """For this account, and for the system and administrators, who are as root is."""
        rules = "".join(f"(A;OICI;FA;;;{who})" for who in (own_uid(), "SY", "BA"))
        descriptor = ctypes.c_void_p()
        win32.ConvertStringToDescriptor(f"D:P{rules}", 1, ctypes.byref(descriptor), None)
        return win32.SecurityAttributes(ctypes.sizeof(win32.SecurityAttributes), descriptor, False)

    def _check_disk(path: Path) -> None:
        descriptor, flags = win32.open_file(path, 0, flags=_ALSO_FOLDERS), ctypes.c_ulong()
        try:
            handle = msvcrt.get_osfhandle(descriptor)
            win32.GetVolumeInformation(handle, None, 0, None, None, ctypes.byref(flags), None, 0)
        finally:
            os.close(descriptor)
        if not flags.value & _KEEPS_LISTS:
            cause = "every account can read that disk; use one with NTFS"
            raise OSError(errno.ENOTSUP, cause, str(path))

    def create(path: Path, *, secret: bool = True) -> int:
        if secret:
            _check_disk(path.parent)
        return win32.open_file(path, win32.READ | win32.WRITE, win32.CREATE_NEW, security())

    def open_to_append(path: Path) -> int:
        _check_disk(path.parent)
        return win32.open_file(path, win32.APPEND, win32.OPEN_ALWAYS, security())

    def make_folder(path: Path) -> None:
        if not path.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
            _check_disk(path.parent)
            with contextlib.suppress(FileExistsError):
                win32.CreateDirectory(str(path), ctypes.byref(security()))

    def restrict(path: Path) -> None:
        _check_disk(path)
        win32.SetFileSecurity(str(path), _ACCESS_LIST | _PROTECTED, security().descriptor)

    def restrict_with_journal(path: Path) -> None:
        restrict(path.parent)
        restrict(path)

else:

    def create(path: Path, *, secret: bool = True) -> int:
        """A new file's descriptor, or `FileExistsError`. Any disk will do, if not `secret`."""
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    def open_to_append(path: Path) -> int:
        """Each write lands at the end, also from a child that inherits the descriptor."""
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def make_folder(path: Path) -> None:
        """One that exists stays as it is, and those above it are made in the usual way."""
        path.mkdir(0o700, parents=True, exist_ok=True)

    def restrict_with_journal(path: Path) -> None:
        """SQLite's journal gets its file's mode. On Windows it gets its folder's access list."""
        if path.stat().st_mode & 0o077:
            path.chmod(0o600)


def draft(folder: Path, prefix: str, suffix: str, *, secret: bool = True) -> tuple[int, Path]:
    """A new file with a name that no other has."""
    while True:
        path = folder / f"{prefix}{os.urandom(4).hex()}{suffix}"
        with contextlib.suppress(FileExistsError):
            return create(path, secret=secret), path
