"""Runs an agent against mag once, and leaves its own configuration as it is."""

import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path

from mag import paths
from mag.agents.connection import read
from mag.agents.description import Agent, Launch, Target
from mag.agents.editing import with_entries
from mag.errors import MagError


def executable(agent: Agent) -> str:
    if (path := shutil.which(agent.command)) is None:
        raise MagError(f"{agent.command} is not on PATH: install it with `{agent.install}`")
    return path


def prepare(agent: Agent, target: Target) -> Launch:
    """The folder that it uses is kept, since the agent may store its sessions there."""
    server = hashlib.sha256(target.url.encode()).hexdigest()[:8]
    private = paths.state_dir() / "launch" / f"{agent.name}-{server}"
    private.mkdir(mode=0o700, parents=True, exist_ok=True)
    if agent.launch:
        return agent.launch(target, private)
    folder = agent.folder()
    edited = {}
    for file in agent.files(target):
        path = file.path(folder)
        edited[path] = with_entries(path, read(path) or b"", file)
    _mirror(folder, private, edited)
    return Launch(environment={agent.variable: str(private)})


def _mirror(source: Path, view: Path, edited: Mapping[Path, bytes]) -> None:
    """Make `view` show `source` through links, but for copies of the files that are edited."""
    view.mkdir(exist_ok=True)
    for link in view.iterdir():
        if link.is_symlink() and not link.exists():
            link.unlink()
    leading = {source / p.relative_to(source).parts[0] for p in edited if source in p.parents}
    for entry in leading | set(source.iterdir() if source.is_dir() else ()):
        shown = view / entry.name
        if entry in edited:
            paths.write_atomically(shown, edited[entry])
        elif entry in leading:
            _mirror(entry, shown, edited)
        elif not shown.exists() and not shown.is_symlink():
            shown.symlink_to(entry)
