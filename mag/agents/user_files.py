"""Writes a user's files so that only their content changes: owner, links and access rules stay."""

import contextlib
import errno
import os
import stat
from pathlib import Path

from mag import paths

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
        _set_mode(path, mode & mode_of(path))  # first, since the new content may be a secret
        if path.stat().st_nlink > 1 or not _replace(path, content):
            _overwrite(path, content)
    _set_mode(path, mode)


def make_folder(path: Path) -> None:
    """With those above it. New ones are private, since agents keep logins and history there."""
    if not path.exists():
        make_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
        adopt(path)


def adopt(path: Path) -> None:
    """Under sudo, give something new to the owner of its folder, who could not open it else."""
    if os.geteuid() == 0:
        folder = path.parent.stat()
        with contextlib.suppress(OSError):  # a file system that has no owners, or mistrusts root
            os.lchown(path, folder.st_uid, folder.st_gid)


def _replace(path: Path, content: bytes) -> bool:
    def inherit(draft: Path) -> None:
        old, new = path.stat(), draft.stat()
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(draft, old.st_uid, old.st_gid)
        for name, value in _attributes(path).items():  # access control lists among them
            if _attributes(draft).get(name) != value:
                os.setxattr(draft, name, value)
        _set_mode(draft, mode_of(path))

    try:
        paths.write_atomically(path, content, inherit)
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


def _attributes(path: Path) -> dict[str, bytes]:
    with contextlib.suppress(OSError, AttributeError):  # not every system has them
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return {}


def _set_mode(path: Path, mode: int) -> None:
    if mode_of(path) != mode:  # only its owner may, even where nothing would change
        path.chmod(mode)
