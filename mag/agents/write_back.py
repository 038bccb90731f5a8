"""Moves what an agent saved in a view into its real folder.

Nothing that is only in one place is deleted. Of two versions of a file, the newer one takes the
name, and the other is set aside in `launch/kept` under mag's state folder.
"""

import contextlib
import errno
import filecmp
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mag import paths
from mag.agents import user_files
from mag.errors import MagError

log = logging.getLogger(__name__)


class Link(NamedTuple):
    """A view's link to one of the user's files or folders, as it was when the agent started."""

    inode: int  # of the link itself, which keeps it when it is renamed
    version: list[int] | None  # of what it leads to


def version_of(path: Path) -> list[int] | None:
    if not path.exists():
        return None
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def leads_to(link: Path, target: Path) -> bool:
    return link.is_symlink() and link.readlink() == target


class WriteBack:
    """One write-back from `view` to `source`. Names are paths relative to both."""

    def __init__(self, view: Path, source: Path, links: Mapping[str, Link]) -> None:
        self._view, self._source, self._links = view, source, links

    def follow_links(self, *, deletions: bool) -> None:
        """The agent renamed or deleted a link, and meant the file: do the same to that."""
        missed = {
            link.inode: name
            for name, link in self._links.items()
            if not leads_to(self._view / name, self._source / name)
        }
        for moved in _links_below(self._view, self._source) if missed else ():
            name = missed.get(inode := moved.lstat().st_ino)
            if name and leads_to(moved, real := self._source / name):
                del missed[inode]
                with self.attempt(name):
                    moved.unlink()
                    shutil.move(real, moved)
        for name in missed.values() if deletions else ():
            real = self._source / name
            if not os.path.lexists(self._view / name) and real.is_file() and self._is_known(name):
                with self.attempt(name):
                    self.set_aside(real, name, f"the agent deleted {real}")

    def take(self, name: str) -> None:
        """Move one entry of the view to the real folder. Sockets stay with their daemons."""
        saved, real = self._view / name, self._source / name
        if leads_to(saved, real) or not (saved.is_symlink() or saved.is_file() or saved.is_dir()):
            return
        with self.attempt(name):
            if not os.path.lexists(real):
                self._add(name)
            elif _is_folder(saved) and real.is_dir():
                self._merge(name)
            elif saved.is_file() and not saved.is_symlink() and not real.is_dir():
                self._update(name)
            elif saved.is_symlink() and real.is_symlink():
                self.set_aside(real, name, f"the agent pointed {real} elsewhere")
                self._add(name)
            else:
                self.set_aside(saved, name, f"{real} is in the way of what the agent saved")

    def set_aside(self, path: Path, name: str, reason: str, *, copy: bool = False) -> None:
        (kept := self._kept / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copy2 if copy else shutil.move)(path, kept)
        log.warning("%s: a copy is kept as %s", reason, kept)

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """What cannot be moved now stays in the view, and is tried again at the next launch."""
        try:
            yield
        except (OSError, MagError) as error:
            cause = paths.trouble(error) if isinstance(error, OSError) else error
            log.warning("%s is not saved to %s yet: %s", self._view / name, self._source, cause)

    def _add(self, name: str) -> None:
        saved, real = self._view / name, self._source / name
        user_files.make_folder(real.parent)
        try:
            saved.rename(real)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            if saved.is_symlink():
                shutil.move(saved, real)
            elif saved.is_dir():
                real.mkdir(user_files.mode_of(saved))
                self._merge(name)
            else:
                _move_content(saved, real, user_files.mode_of(saved))

    def _merge(self, name: str) -> None:
        for entry in sorted((self._view / name).iterdir()):
            self.take(f"{name}/{entry.name}")
        with contextlib.suppress(OSError):  # something has stayed
            (self._view / name).rmdir()

    def _update(self, name: str) -> None:
        saved, real = self._view / name, self._source / name
        mode = user_files.mode_of(saved) & (user_files.mode_of(real) | 0o700)
        if real.exists() and not self._is_known(name) and not filecmp.cmp(saved, real, False):
            reason = f"{real} was also changed outside this launch"
            if real.stat().st_mtime_ns > saved.stat().st_mtime_ns:
                self.set_aside(saved, name, f"{reason}, and the agent's version is older")
                return
            self.set_aside(real, name, f"{reason}, and that version is older", copy=True)
        _move_content(saved, real, mode)

    def _is_known(self, name: str) -> bool:
        """Whether the real file is still the one that the agent started from."""
        return name in self._links and self._links[name].version == version_of(self._source / name)

    @cached_property
    def _kept(self) -> Path:
        (folder := self._view.parent / "kept").mkdir(0o700, exist_ok=True)
        prefix = f"{self._view.name}-{time.strftime('%Y%m%d-%H%M%S')}-"
        return Path(tempfile.mkdtemp(prefix=prefix, dir=folder))


def _move_content(saved: Path, real: Path, mode: int) -> None:
    status = saved.stat()
    user_files.write(real, saved.read_bytes(), mode)
    with contextlib.suppress(PermissionError):
        os.utime(real, ns=(status.st_atime_ns, status.st_mtime_ns))
    saved.unlink()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _links_below(*folders: Path) -> list[Path]:
    links, left = [], [str(folder) for folder in folders]
    while left:
        with contextlib.suppress(OSError), os.scandir(left.pop()) as entries:
            for entry in entries:
                if entry.is_symlink():
                    links.append(Path(entry.path))
                elif entry.is_dir():
                    left.append(entry.path)
    return links
