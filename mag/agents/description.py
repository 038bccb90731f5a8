"""What mag needs to know about an agent."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mag.errors import MagError
from mag.system.folders import program_folder

Keys = tuple[str, ...]
Entries = Mapping[Keys, Any]  # a table is mag's as a whole; any other value is one setting

# Agents expand these inside their settings, to a variable, a file or a command's output.
_EXPANDED = re.compile(r"^[!$]|\$\{|\{(env|file):|[\x00-\x1f\x7f]")
_MAX_OUTPUT = 16384


@dataclass(frozen=True)
class Target:
    """A model on a server."""

    url: str  # without /v1
    model: str
    context: int
    api_key: str | None = field(default=None, repr=False)
    images: bool = False  # whether the model reads them. Most agents send none unless told so

    def __post_init__(self) -> None:
        for name, text in (("URL", self.url), ("model's id", self.model), ("key", self.key)):
            if found := _EXPANDED.search(text):
                raise MagError(f"the {name} has {found[0]!r}, which agents do not take as text")

    @property
    def v1(self) -> str:
        return f"{self.url}/v1"

    @property
    def key(self) -> str:
        """Most agents insist on one. The server takes this placeholder for none."""
        return self.api_key or "mag-needs-no-key"

    @property
    def modalities(self) -> list[str]:
        return ["text", "image"] if self.images else ["text"]

    @property
    def output(self) -> int:
        """Agents keep this much of the context free for a reply."""
        return min(_MAX_OUTPUT, self.context // 4)


@dataclass(frozen=True)
class File:
    """A configuration file of an agent, and the entries that mag puts in it."""

    names: tuple[str, ...]  # in the agent's folder: the first that exists, or else the last
    entries: Entries
    defaults: Entries = field(default_factory=dict)  # what a valid file needs, if it is missing

    def path(self, folder: Path) -> Path:
        paths = [folder / name for name in self.names]
        return next((path for path in paths if path.exists()), paths[-1])


@dataclass(frozen=True)
class Launch:
    """The arguments and variables that start an agent against mag."""

    arguments: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Agent:
    """A coding agent: how to find it, configure it and start it."""

    name: str
    command: str
    install: str
    home: str  # its folder, under the user's home
    variable: str  # which moves that folder
    files: Callable[[Target], list[File]]
    # Given a folder for its files. Without this, the agent runs on an edited view of its folder.
    launch: Callable[[Target, Path], Launch] | None = None
    within: str = ""  # the folder's name under `variable`
    least_context: int = 16384  # its first request and a little work fit in this
    in_app_data: str | None = None  # its folder on Windows, if that is not under the home

    def folder(self) -> Path:
        if moved := os.environ.get(self.variable):
            return Path(moved).expanduser().absolute() / self.within
        return program_folder(self.home, self.in_app_data)
