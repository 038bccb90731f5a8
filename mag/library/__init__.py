"""Models on this machine, and fetching those that are not."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mag.errors import MagError
from mag.formats.files import quoted
from mag.formats.mmproj import is_mmproj
from mag.library import cache, catalog
from mag.library.download import fetch, fetch_drafter, fetch_mmproj
from mag.library.elsewhere import find_elsewhere, found_elsewhere
from mag.library.local import LocalModel, at_path, problem_with
from mag.library.names import is_link, nearest, parse
from mag.library.removal import remove
from mag.library.repository import NoRepositoryError, NoRevisionError, Progress, Repository

__all__ = ["STARTER", "LocalModel", "complete", "installed", "remove", "resolve", "resolve_drafter"]

STARTER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def resolve(
    name: str,
    *,
    download: bool = True,
    progress: Progress | None = None,
    tables: Iterable[str] = (),
) -> LocalModel:
    """Find a file, a folder, a catalog id, `repo[:quant]`, a link, or another program's model.

    What is here needs no network. `progress` gets the bytes done and the bytes in all, and may
    raise to give up. `tables` has the names of config.toml, which a typo may have meant.
    """
    path = os.path.expanduser(name)  # noqa: PTH111 (unlike Path's, these never raise)
    if name and os.path.exists(path):  # noqa: PTH110
        return at_path(Path(path).absolute())
    if not (asked := parse(name)):
        if kept := find_elsewhere(name):
            return kept
        fix = "name a GGUF file, a folder, a Hugging Face repository or an id from `mag models`"
        raise MagError(f"there is no model {quoted(name)}: {_guess(name, tables) or fix}")
    listed = catalog.lookup(name)
    quants = [*listed[0].quants, None] if listed and not asked.quant else [asked.quant]
    wanted = [replace(asked, quant=quant) for quant in quants]
    if found := next(filter(None, map(cache.find, wanted)), None):
        return found
    if is_link(name) and (kept := find_elsewhere(name)):  # as Ollama names a model from the hub
        return kept
    if not download:
        raise MagError(f"{name} has not been downloaded: `mag pull {name}` fetches it")
    pinned = replace(wanted[0], revision=listed[0].revision) if listed else asked
    try:
        return fetch(pinned, progress or (lambda done, total: None))
    except NoRepositoryError as error:
        if not listed and (guess := _guess(asked.repo)):
            raise MagError(f"Hugging Face has no repository {asked.repo}: {guess}") from error
        raise
    except NoRevisionError as error:
        if listed:
            raise _vanished(asked.repo, str(pinned), name) from error
        raise


def resolve_drafter(
    drafter: catalog.CatalogDrafter, *, download: bool = True, progress: Progress | None = None
) -> Path | None:
    """Its GGUF file or its folder. `None` if it is not here and may not be downloaded."""
    found = cache.find_drafter(drafter)
    if found or not download:
        return found
    try:
        return fetch_drafter(drafter, progress or (lambda done, total: None))
    except NoRevisionError as error:
        now = f"hf.co/{drafter.repo}/blob/main/{drafter.file}" if drafter.file else drafter.repo
        raise _vanished(drafter.repo, now, "`--draft auto`") from error


def _vanished(repo: str, now: str, user: str) -> MagError:
    """The main branch is not taken unasked: a repository made anew by anyone would look so too."""
    return MagError(
        f"{repo} no longer has the revision that mag's catalog pins, and its files may have "
        f"changed: `mag pull {now}` fetches them as they are now, and {user} then uses those"
    )


def complete(local: LocalModel, progress: Progress) -> None:
    """Fetch the vision encoder of a downloaded GGUF model that lacks it, from the same revision."""
    repo = local.id.partition(":")[0]
    snapshots = cache.folder_of(repo) / "snapshots"
    if local.path.suffix == ".gguf" and local.path.is_relative_to(snapshots):
        revision = local.path.relative_to(snapshots).parts[0]
        if not any(is_mmproj(path.name) for path in (snapshots / revision).iterdir()):
            fetch_mmproj(Repository(repo, revision), local, progress)


def _guess(name: str, tables: Iterable[str] = ()) -> str | None:
    listed = (known for entry in catalog.entries().values() for known in (entry.repo, entry.id))
    known = [*cache.repositories(), *listed, *(model.id for _, model in found_elsewhere())]
    found = nearest(name, tables) or nearest(name.partition(":")[0], known)
    return found and f"did you mean {found}?"


def installed() -> list[LocalModel]:
    """What the Hugging Face cache holds whole, undamaged and of a supported family."""
    models = (model for repo in cache.repositories() for model in cache.models(repo))
    return [model for model in models if not problem_with(model.path)]
