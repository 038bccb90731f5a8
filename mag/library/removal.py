"""Taking out of the Hugging Face cache what mag put there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from mag.errors import MagError
from mag.formats.files import quoted
from mag.library import cache, catalog
from mag.library.ledger import Ledger
from mag.library.names import HUB_NAME, hub_name, nearest
from mag.library.variants import Variant, choose


def downloaded() -> Iterator[str]:
    """The ids of mag's own downloads, finished or not."""
    for repo in cache.repositories():
        with contextlib.suppress(MagError, OSError):
            yield from Ledger(cache.folder_of(repo)).models


def remove(name: str, before: Callable[[str], None] = lambda id: None) -> tuple[str, int]:
    """Returns the model's id and the bytes freed. A bare `repo` must mean one download.

    `before` gets that id, and may raise to keep the model.
    """
    match = HUB_NAME.fullmatch(hub_name(name))
    if not match or not (folder := cache.folder_of(match[1])).is_dir():
        raise _not_downloaded(name)
    repo, quant = match.groups()

    def busy() -> None:
        raise MagError(f"{repo} is being downloaded: stop that first")

    with Ledger.held(folder, busy) as ledger:
        if quant:
            found = choose([Variant(m.partition(":")[2], (m,)) for m in ledger.models], quant)
            meant = list(found.files) if found else []
        else:
            meant = [repo] if repo in ledger.models else sorted(ledger.models)
        if len(meant) > 1:
            raise MagError(f"mag downloaded several of {repo}: name one of {', '.join(meant)}")
        if meant:
            before(meant[0])
            return meant[0], ledger.remove(meant[0])
    if cache.find(repo, quant):
        raise MagError(f"mag did not download {name}, so it stays: `hf cache rm` can remove it")
    raise _not_downloaded(name)


def _not_downloaded(name: str) -> MagError:
    own = list(downloaded())
    short = [entry.id for entry in map(catalog.of_repository, own) if entry]
    guess = nearest(hub_name(name), [*own, *short])
    fix = f"did you mean {guess}?" if guess else "it removes only its own downloads"
    return MagError(f"mag has not downloaded {quoted(name)}: {fix}")
