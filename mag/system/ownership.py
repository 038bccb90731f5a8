"""Keeps the owner and the access rules of a user's file while mag rewrites it."""

import contextlib
import os
import stat
import sys
from pathlib import Path


def _mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


if sys.platform == "win32":
    import ctypes

    from mag.system import private, win32

    _ACCESS_LIST = 4  # DACL_SECURITY_INFORMATION
    _LONGEST_DESCRIPTOR = 1 << 17

    def set_mode(path: Path, mode: int) -> None:
        """A mode that shuts others out makes the file private. No mode opens it up again."""
        if not mode & 0o077:
            private.restrict(path)

    def copy_access(source: Path, target: Path) -> None:
        descriptor, size = ctypes.create_string_buffer(_LONGEST_DESCRIPTOR), ctypes.c_ulong()
        room = len(descriptor)
        win32.GetFileSecurity(str(source), _ACCESS_LIST, descriptor, room, ctypes.byref(size))
        win32.SetFileSecurity(str(target), _ACCESS_LIST, descriptor)

    def adopt(path: Path) -> None:
        """An elevated process is still its user's."""

else:

    def set_mode(path: Path, mode: int) -> None:
        if _mode(path) != mode:  # only its owner may, even where nothing would change
            path.chmod(mode)

    def copy_access(source: Path, target: Path) -> None:
        old, new = source.stat(), target.stat()
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(target, old.st_uid, old.st_gid)
        if sys.platform == "linux":
            for name, value in _attributes(source).items():  # access control lists among them
                if _attributes(target).get(name) != value:
                    os.setxattr(target, name, value)
        set_mode(target, _mode(source))

    def adopt(path: Path) -> None:
        """Under sudo, give something new to the owner of its folder, who could not open it else."""
        if os.geteuid() == 0:
            folder = path.parent.stat()
            with contextlib.suppress(OSError):  # a file system without owners, or mistrusting root
                os.lchown(path, folder.st_uid, folder.st_gid)

    def _attributes(path: Path) -> dict[str, bytes]:
        with contextlib.suppress(OSError):  # not every file system has them
            return {name: os.getxattr(path, name) for name in os.listxattr(path)}
        return {}
