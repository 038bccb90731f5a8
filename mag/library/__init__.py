"""Models on this machine, and fetching those that are not."""

from __future__ import annotations

import os
from pathlib import Path

from mag.errors import MagError
from mag.formats.files import quoted
from mag.formats.mmproj import is_mmproj
from mag.library import cache, catalog
from mag.library.download import fetch, fetch_drafter, fetch_mmproj
from mag.library.elsewhere import found_elsewhere
from mag.library.local import LocalModel, at_path, problem_with
from mag.library.names import HUB_NAME, hub_name, nearest
from mag.library.removal import remove
from mag.library.repository import NoRepositoryError, Progress, Repository

__all__ = ["STARTER", "LocalModel", "complete", "installed", "remove", "resolve", "resolve_drafter"]

STARTER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def resolve(name: str, *, download: bool = True, progress: Progress | None = None) -> LocalModel:
    """Find a file, a folder, a catalog id, `repo[:quant]`, or another program's model by its name.

    What is here needs no network. `progress` gets the bytes done and the bytes in all, and may
    raise to give up.
    """
    path = os.path.expanduser(name)  # noqa: PTH111 (unlike Path's, these never raise)
    if name and os.path.exists(path):  # noqa: PTH110
        return at_path(Path(path).absolute())
    match = HUB_NAME.fullmatch(hub_name(name))
    if not match or (name.endswith((".gguf", ".safetensors")) and not match[2]):
        if kept := next((model for _, model in found_elsewhere() if model.id == name), None):
            return kept
        fix = "name a GGUF file, a folder, a Hugging Face repository or an id from `mag models`"
        raise MagError(f"there is no model {quoted(name)}: {_guess(name) or fix}")
    repo, quant = match.groups()
    listed = catalog.lookup(name)
    wanted = [*listed[0].quants, None] if listed and not quant else [quant]
    if found := next(filter(None, (cache.find(repo, one) for one in wanted)), None):
        return found
    if not download:
        raise MagError(f"{name} has not been downloaded: `mag pull {name}` fetches it")
    revision = listed[0].revision if listed else None
    try:
        return fetch(repo, wanted[0], progress or (lambda done, total: None), revision)
    except NoRepositoryError as error:
        if not listed and (guess := _guess(repo)):
            raise MagError(f"Hugging Face has no repository {repo}: {guess}") from error
        raise


def resolve_drafter(
    drafter: catalog.CatalogDrafter, *, download: bool = True, progress: Progress | None = None
) -> Path | None:
    """Its GGUF file or its folder. `None` if it is not here and may not be downloaded."""
    found = cache.find_drafter(drafter)
    if found or not download:
        return found
    return fetch_drafter(drafter, progress or (lambda done, total: None))


def complete(local: LocalModel, progress: Progress) -> None:
    """Fetch the vision encoder of a downloaded GGUF model that lacks it, from the same revision."""
    repo = local.id.partition(":")[0]
    snapshots = cache.folder_of(repo) / "snapshots"
    if local.path.suffix == ".gguf" and local.path.is_relative_to(snapshots):
        revision = local.path.relative_to(snapshots).parts[0]
        if not any(is_mmproj(path.name) for path in (snapshots / revision).iterdir()):
            fetch_mmproj(Repository(repo, revision), local, progress)


def _guess(name: str) -> str | None:
    listed = (known for entry in catalog.entries().values() for known in (entry.repo, entry.id))
    known = [*cache.repositories(), *listed, *(model.id for _, model in found_elsewhere())]
    found = nearest(name.partition(":")[0], known)
    return found and f"did you mean {found}?"


def installed() -> list[LocalModel]:
    """What the Hugging Face cache holds whole, undamaged and of a supported family."""
    models = (model for repo in cache.repositories() for model in cache.models(repo))
    return [model for model in models if not problem_with(model.path)]
