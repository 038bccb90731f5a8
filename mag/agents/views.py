"""A view of an agent's folder: links to the user's files, and edited copies of its settings.

Each running launch has a view to itself. When the agent ends, what it saved there goes back to the
real folder; after a launch that was killed, the next one sees to that. Views are reused and never
removed, since agents store absolute paths that lead through them.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
import weakref
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from mag import paths
from mag.agents import user_files
from mag.agents.description import Agent, Target
from mag.agents.editing import with_changes, with_entries
from mag.agents.write_back import Link, WriteBack, leads_to, version_of
from mag.errors import MagError
from mag.system import locks, private

_VERSION = 1
_ANY_TARGET = Target("http://mag", "any", 0)  # for the names of an agent's files


@dataclass
class _Record:
    """What a view held when the agent started. Names are relative to the view."""

    source: str
    server: list[str] = field(default_factory=list)  # its URL and its key
    copies: dict[str, str] = field(default_factory=dict)  # their bytes, as Latin-1
    links: dict[str, Any] = field(default_factory=dict)
    version: int = _VERSION


class FolderView:
    """One folder in `launch/`, locked for as long as this process, or the agent, has `lock`."""

    def __init__(self, agent: Agent, folder: Path, lock: int | None = None) -> None:
        """Raises `BlockingIOError` while another launch runs there. A `lock` is one inherited."""
        self.folder, self._agent = folder, agent
        if lock is None:
            lock = os.open(folder.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o600)
        self.lock = lock
        self.release = weakref.finalize(self, os.close, self.lock)
        locks.lock(self.lock)
        self._files = {name: file for file in agent.files(_ANY_TARGET) for name in file.names}
        self._folders = sorted({parent for name in self._files for parent in Path(name).parents})
        self._record = self._load()
        self._source = Path(self._record.source)

    @classmethod
    def open(cls, agent: Agent, target: Target) -> FolderView:
        """The first free view of the agent's folder, with settings that point at `target`."""
        source = agent.folder()
        digest = hashlib.sha256(os.fsencode(source)).hexdigest()[:8]
        with _locked(agent) as root:
            _recover(agent, root)
            for number in itertools.count(1):
                with contextlib.suppress(BlockingIOError):
                    view = cls(agent, root / f"{agent.name}-{digest}-{number}")
                    break
            view._show(target)
        return view

    def close(self) -> None:
        """Call this once the agent has ended."""
        with _locked(self._agent):
            self.write_back(deletions=True)
            self.release()

    def write_back(self, *, deletions: bool = False) -> None:
        """Only the launch that saw a link go may take it for a file that the agent deleted."""
        links = {name: Link(*link) for name, link in self._record.links.items()}
        job = WriteBack(self.folder, self._source, links)
        intact = all((self.folder / name).exists() for name in self._record.copies)
        job.follow_links(deletions=deletions and intact)
        for name in self._names(self.folder):
            if name in self._record.copies:
                with job.attempt(name):
                    self._carry_settings(job, name)
            elif not self._is_of_a_copy(name):
                job.take(name)
        self._link()

    def _show(self, target: Target) -> None:
        copies = {}
        for file in self._agent.files(target):
            path = file.path(self._source)
            content = with_entries(path, user_files.read(path) or b"", file)
            copies[path.relative_to(self._source).as_posix()] = content.decode("latin-1")
        for folder in self._folders:
            (self.folder / folder).mkdir(0o700, exist_ok=True)
        job = WriteBack(self.folder, self._source, {})
        for name in filter(self._is_of_a_copy, self._names(self.folder)):
            shown = self.folder / name
            if name in self._files and shown.is_file() and self._has_changed(name):
                job.set_aside(shown, name, f"an earlier launch left settings in {shown}")
            elif not shown.is_dir():
                shown.unlink()
        for name, text in copies.items():
            paths.write_atomically(self.folder / name, text.encode("latin-1"))
        self._record = _Record(str(self._source), [target.url, target.key], copies)
        self._link()

    def _carry_settings(self, job: WriteBack, name: str) -> None:
        """Settings and logins that changed in a copy go to the real file. mag's entries do not."""
        if not self._has_changed(name):
            return
        shown, real, file = self.folder / name, self._source / name, self._files[name]
        before, after = self._record.copies[name].encode("latin-1"), shown.read_bytes()
        old = user_files.read(real) or b""
        try:
            new, removes = with_changes(real, old, file, (before, after), self._record.server)
        except MagError as error:
            job.set_aside(shown, name, f"what the agent changed is not saved, as {error}")
            return
        if new != old:
            if removes:
                job.set_aside(real, name, f"the agent removed settings from {real}", copy=True)
            user_files.write(real, new, user_files.mode_of(real) & user_files.mode_of(shown))
        self._record.copies[name] = after.decode("latin-1")

    def _has_changed(self, name: str) -> bool:
        return (self.folder / name).read_bytes().decode("latin-1") != self._record.copies.get(name)

    def _link(self) -> None:
        """Show each of the user's entries, and record the view as it now is."""
        for name in self._names(self.folder):
            if leads_to(shown := self.folder / name, self._source / name) and not shown.exists():
                shown.unlink()
        self._record.links = {}
        for name in itertools.filterfalse(self._is_of_a_copy, self._names(self._source)):
            shown, real = self.folder / name, self._source / name
            if shown.parent.is_dir() and not os.path.lexists(shown):
                shown.symlink_to(real)
            if leads_to(shown, real):
                self._record.links[name] = Link(shown.lstat().st_ino, version_of(real))
        record = json.dumps(asdict(self._record)).encode()
        if record != user_files.read(path := self.folder.with_suffix(".json")):
            paths.write_atomically(path, record)

    def _names(self, root: Path) -> list[str]:
        """What lies in the folders on the way to the settings. A view has those as folders."""
        inside = (root / folder for folder in self._folders)
        found = (e.relative_to(root) for f in inside if f.is_dir() for e in sorted(f.iterdir()))
        return [entry.as_posix() for entry in found if entry not in self._folders]

    def _is_of_a_copy(self, name: str) -> bool:
        """An edited copy, or the agent's backup, draft or lock of one, with mag's key in it."""
        entry = Path(name)
        return any(
            entry.parent == copy.parent and entry.name.lstrip(".").startswith(copy.name)
            for copy in map(Path, self._files)
        )

    def _load(self) -> _Record:
        """Without a sound record, the view's links say whose it is."""
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            record = _Record(**json.loads(self.folder.with_suffix(".json").read_bytes()))
            if record.version == _VERSION:
                return record
        links = (path for path in self.folder.glob("*") if path.is_symlink())
        sources = {p.readlink().parent for p in links if p.readlink().name == p.name}
        usual = self._agent.folder()
        other = next((path for path in sorted(sources) if path.is_absolute()), usual)
        return _Record(str(usual if usual in sources else other))


def recover(agent: Agent) -> None:
    """Write back what killed launches, and those of mag 0.1, left in this agent's views."""
    if not agent.launch and launch_dir().exists():
        with _locked(agent) as root:
            _recover(agent, root)


def launch_dir() -> Path:
    return paths.state_dir().absolute() / "launch"


def _recover(agent: Agent, root: Path) -> None:
    pattern = re.compile(rf"{re.escape(agent.name)}-[0-9a-f]{{8}}(-\d+)?")
    for folder in sorted(path for path in root.iterdir() if pattern.fullmatch(path.name)):
        with contextlib.suppress(BlockingIOError):
            view = FolderView(agent, folder)
            view.write_back()
            view.release()


@contextlib.contextmanager
def _locked(agent: Agent) -> Iterator[Path]:
    private.make_folder(root := launch_dir())
    with FileLock(root / f"{agent.name}.lock"):
        yield root
