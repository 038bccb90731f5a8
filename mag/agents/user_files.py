"""Writes a user's files so that only their content changes: owner, links and access rules stay."""

import errno
import os
import stat
from functools import partial
from pathlib import Path

from mag import paths
from mag.system import private
from mag.system.ownership import adopt, copy_access, set_mode

# No new file can take this one's place: its folder or its owner forbids that, or it is a mount.
_NOT_REPLACEABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY, errno.EXDEV)


def read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def mode_of(path: Path) -> int:
    """A file that is not there yet will be private."""
    return stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o600


def write(path: Path, content: bytes, mode: int) -> None:
    """Through a symbolic link, which a dotfiles manager may have put there.

    The write is atomic, unless the file has other names or cannot be replaced.
    """
    path = path.resolve()
    paths.drop_drafts(path)
    if not path.exists():
        make_folder(path.parent)
        paths.write_atomically(path, content, adopt)
    elif read(path) != content:  # on a full disk, even the same bytes cannot be written
        set_mode(path, mode & mode_of(path))  # first, since the new content may be a secret
        if path.stat().st_nlink > 1 or not _replace(path, content):
            _overwrite(path, content)
    set_mode(path, mode)


def make_folder(path: Path) -> None:
    """With those above it. New ones are private, since agents keep logins and history there."""
    if not path.exists():
        make_folder(path.parent)
        private.make_folder(path)
        adopt(path)


def _replace(path: Path, content: bytes) -> bool:
    try:
        paths.write_atomically(path, content, partial(copy_access, path))
    except OSError as error:
        if error.errno not in _NOT_REPLACEABLE:
            raise
        return False
    return True


def _overwrite(path: Path, content: bytes) -> None:
    """The file grows first, so that a full disk stops this before any old byte is gone."""
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.write(b"\n" * (len(content) - size))
        file.flush()
        file.seek(0)
        file.write(content)
        file.truncate()
        os.fsync(file.fileno())
