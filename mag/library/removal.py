"""Taking out of the Hugging Face cache what mag put there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from mag.errors import MagError
from mag.formats.files import quoted
from mag.formats.mmproj import is_mmproj
from mag.library import cache, catalog
from mag.library.ledger import Ledger
from mag.library.names import HubName, hub_name, nearest, parse
from mag.library.variants import Variant


def downloaded() -> Iterator[str]:
    """The ids of mag's own downloads, finished or not."""
    for repo in cache.repositories():
        with contextlib.suppress(MagError, OSError):
            yield from Ledger(cache.folder_of(repo)).models


def remove(name: str, before: Callable[[str], None] = lambda id: None) -> tuple[str, int]:
    """Returns the model's id and the bytes freed. A bare `repo` must mean one download.

    `before` gets that id, and may raise to keep the model.
    """
    asked = parse(name)
    if not asked or not (folder := cache.folder_of(asked.repo)).is_dir():
        raise _not_downloaded(name)
    repo, within = asked.repo, _snapshot_of(asked)

    def busy() -> None:
        raise MagError(f"{repo} is being downloaded: stop that first")

    with Ledger.held(folder, busy) as ledger:
        meant = _meant(asked, ledger, within)
        if len(meant) > 1:
            raise MagError(f"mag downloaded several of {repo}: name one of {', '.join(meant)}")
        if meant:
            before(meant[0])
            return meant[0], ledger.remove(meant[0], within)
    if cache.find(asked):
        raise MagError(f"mag did not download {name}, so it stays: `hf cache rm` can remove it")
    raise _not_downloaded(name)


def _snapshot_of(name: HubName) -> str:
    """How the ledger's paths start, for the revision that a link names."""
    if name.revision in (None, "main"):
        return "snapshots/"
    found = cache.snapshots(name.repo, name.revision)
    return f"snapshots/{found[0].name if found else name.revision}/"


def _meant(name: HubName, ledger: Ledger, within: str) -> list[str]:
    own = {}
    for model, files in sorted(ledger.models.items()):
        if inside := tuple(file.split("/", 2)[-1] for file in files if file.startswith(within)):
            own[Variant(model.partition(":")[2], inside)] = model
    if name.quant:
        found = name.pick(list(own))
        return [own[found]] if found else []
    if is_mmproj(name.path):  # it goes only with its models
        return []
    fits = [model for each, model in own.items() if any(map(name.covers, each.files))]
    return [name.repo] if name.repo in fits else fits


def _not_downloaded(name: str) -> MagError:
    own = list(downloaded())
    short = [entry.id for entry in map(catalog.of_repository, own) if entry]
    guess = nearest(hub_name(name), [*own, *short])
    fix = f"did you mean {guess}?" if guess else "it removes only its own downloads"
    return MagError(f"mag has not downloaded {quoted(name)}: {fix}")
