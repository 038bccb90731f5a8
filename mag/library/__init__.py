"""Models on this machine, and fetching those that are not."""

from __future__ import annotations

import os
from pathlib import Path

from mag.errors import MagError
from mag.formats.files import quoted
from mag.library import cache
from mag.library.download import NoRepositoryError, Progress, fetch
from mag.library.local import LocalModel, at_path, problem_with
from mag.library.names import HUB_NAME, nearest
from mag.library.removal import remove

__all__ = ["STARTER", "LocalModel", "installed", "remove", "resolve"]

STARTER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def resolve(name: str, *, download: bool = True, progress: Progress | None = None) -> LocalModel:
    """Find a file, a folder, `repo` or `repo:quant`. What is already here needs no network.

    `progress` gets the bytes done and the bytes in all, and may raise to give up.
    """
    path = os.path.expanduser(name)  # noqa: PTH111 (unlike Path's, these never raise)
    if name and os.path.exists(path):  # noqa: PTH110
        return at_path(Path(path).absolute())
    match = HUB_NAME.fullmatch(name)
    if not match or (name.endswith((".gguf", ".safetensors")) and not match[2]):
        mend = f"name a GGUF file, a folder, or a Hugging Face repository such as {STARTER}"
        raise MagError(f"there is no model {quoted(name)}: {_guess(name) or mend}")
    repo, quant = match.groups()
    if found := cache.find(repo, quant):
        return found
    if not download:
        raise MagError(f"{name} has not been downloaded: `mag pull {name}` fetches it")
    try:
        return fetch(repo, quant, progress or (lambda done, total: None))
    except NoRepositoryError as error:
        if guess := _guess(repo):
            raise MagError(f"Hugging Face has no repository {repo}: {guess}") from error
        raise


def _guess(name: str) -> str | None:
    found = nearest(name.partition(":")[0], [STARTER, *cache.repositories()])
    return found and f"did you mean {found}?"


def installed() -> list[LocalModel]:
    """What the Hugging Face cache holds whole, undamaged and of a supported family."""
    models = (model for repo in cache.repositories() for model in cache.models(repo))
    return [model for model in models if not problem_with(model.path)]
