"""Which of some models a name stands for. Nothing here uses the network.

A model goes by its id, its catalog id, its repository, its path and its file's name, in any case.
A link to its repository or its file will also do.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import Protocol, TypeVar

from mag.errors import MagError
from mag.formats.files import quoted
from mag.formats.gguf_checkpoint import model_name, named_quant, shard_paths
from mag.library import cache, catalog, resolve
from mag.library.elsewhere import found_elsewhere
from mag.library.local import at_path
from mag.library.names import HUB_NAME, HubName, hub_name, is_link, parse

_LONGEST_NAME = 4096
_RESCAN_SECONDS = 2  # agents name a cloud model in request after request


class Located(Protocol):
    """A model with its id and its file or folder."""

    @property
    def id(self) -> str: ...

    @property
    def path(self) -> Path: ...


M = TypeVar("M", bound=Located)


class AmbiguousNameError(MagError):
    """A name fits several models equally well."""


def find_among(name: str, models: Sequence[M]) -> M | None:
    """The model that `name` stands for, or `None`. The most exact kind of name decides."""
    if len(name) > _LONGEST_NAME:
        return None
    for matching in (_by_id, _by_path, _by_spelling, _by_link):
        if found := matching(name, models):
            if len(found) > 1 and (here := _downloaded(name)):
                found = [model for model in found if _same_file(model.path, here)] or found
            if len(found) > 1:
                ids = " or ".join(model.id for model in found)
                raise AmbiguousNameError(f"{quoted(name)} fits several models: name {ids}")
            return found[0]
    return None


def is_known(name: str, folders: Iterable[Path] = ()) -> bool:
    """Whether a name is that of a model in the catalog or on disk, also in one of `folders`."""
    if len(name) > _LONGEST_NAME:
        return False
    places = [os.path.expanduser(name), *(f"{folder}/{name}" for folder in folders)]  # noqa: PTH111
    if any(_holds_model(place + ending) for place in places for ending in ("", ".gguf")):
        return True
    known = _known_names(int(time.monotonic() / _RESCAN_SECONDS))
    stem = link.repo if (link := _link(name)) else name.partition(":")[0]
    return name.casefold() in known or stem.casefold() in known


def _by_id(name: str, models: Sequence[M]) -> list[M]:
    return [model for model in models if model.id == name]


def _by_path(name: str, models: Sequence[M]) -> list[M]:
    path = os.path.expanduser(name)  # noqa: PTH111 (unlike Path's, it never raises)
    if _holds_model(path):
        with contextlib.suppress(MagError, OSError):
            first = shard_paths(at_path(Path(path).absolute()).path)[0]
            return [model for model in models if _same_file(shard_paths(model.path)[0], first)]
    return []


def _by_spelling(name: str, models: Sequence[M]) -> list[M]:
    typed = {name.casefold(), hub_name(name).casefold()}
    parts = PurePath(os.path.expanduser(name).casefold()).parts  # noqa: PTH111
    if len(parts) > 1 and _holds_model(name):  # the path of another model
        return []

    def ends_so(path: Path) -> bool:
        return PurePath(str(path.absolute()).casefold()).parts[-len(parts) :] == parts

    return [
        model
        for model in models
        if typed & _spellings(model) or (parts and any(map(ends_so, shard_paths(model.path))))
    ]


def _by_link(name: str, models: Sequence[M]) -> list[M]:
    if not (link := _link(name)):
        return []
    found = [model for model in models if str(link).casefold() in _spellings(model)]
    if link.revision not in (None, "main"):
        snapshots = cache.snapshots(link.repo, link.revision)
        found = [model for model in found if any(map(model.path.is_relative_to, snapshots))]

    def holds(path: Path) -> bool:
        return f"/{link.path}/" in f"{path.absolute().as_posix()}/"

    return [model for model in found if not link.path or any(map(holds, shard_paths(model.path)))]


def _link(name: str) -> HubName | None:
    with contextlib.suppress(MagError):
        return parse(name) if is_link(name) else None
    return None


def _spellings(model: Located) -> set[str]:
    """In lower case. A repository stands for any of its variants, and may go without its owner."""
    names = {model.id, model.id.removesuffix(":latest"), model_name(model.path)}
    if source := _source(model):
        repo, quant = source
        endings = ["", f":{quant}", f":{quant.removeprefix('UD-')}"] if quant else [""]
        names |= {each + ending for each in (repo, repo.partition("/")[2]) for ending in endings}
    return {name.casefold() for name in names}


def _source(model: Located) -> tuple[str, str | None] | None:
    """Its repository and variant, by its id, its place in the hub's cache or its file's name."""
    if match := HUB_NAME.fullmatch(model.id):
        return match[1], match[2]
    quant = named_quant(model.path)
    for folder in model.path.parents:
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            return folder.parent.name.removeprefix("models--").replace("--", "/", 1), quant
    for entry in catalog.entries().values() if quant else ():
        if model.path.name == PurePath(entry.file_names(quant or "")[0]).name:
            return entry.repo, quant
    return None


def _downloaded(name: str) -> Path | None:
    """What the name would mean on the command line."""
    with contextlib.suppress(MagError):
        return resolve(name, download=False).path
    return None


def _same_file(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _holds_model(path: str) -> bool:
    """By names alone. The paths come from clients, so none may raise."""
    if os.path.isdir(path):  # noqa: PTH112
        with contextlib.suppress(OSError), os.scandir(path) as files:
            return any(file.name.endswith((".gguf", ".safetensors")) for file in files)
    return path.endswith((".gguf", ".safetensors")) and os.path.isfile(path)  # noqa: PTH113


@functools.lru_cache(maxsize=1)
def _known_names(period: int) -> frozenset[str]:
    names = set()
    for entry in catalog.entries().values():
        files = [PurePath(entry.file_names(quant)[0]).name for quant in entry.files]
        names |= {entry.id, entry.repo, entry.repo.partition("/")[2], *files}
    downloaded = (model for repo in cache.repositories() for model in cache.models(repo))
    for model in (*downloaded, *(model for _, model in found_elsewhere())):
        names |= {*_spellings(model), model.path.name}
    return frozenset(name.casefold() for name in names)
