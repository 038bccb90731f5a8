"""`mag pull` and `mag rm`."""

from functools import partial
from typing import Annotated

from mag.cli.console import note
from mag.cli.meter import Meter
from mag.cli.options import model_argument
from mag.errors import MagError
from mag.tui import text

Name = Annotated[str, model_argument("A catalog id or a Hugging Face id, with or without :quant.")]


def pull(model: Name) -> None:
    """Download a model with its vision encoder and the catalog's drafter, and print its path."""
    from mag import formats, library, models
    from mag.models.vision import expects_mmproj

    with Meter() as meter:
        local = library.resolve(model, progress=partial(meter.downloading, model))
    checkpoint = formats.open_checkpoint(local.path)
    if not models.drafters.kind_of(checkpoint):
        models.trace(checkpoint)  # what cannot run is better known now
        _pull_drafter(local.id)
    if expects_mmproj(checkpoint):
        try:
            with Meter() as meter:
                library.complete(local, partial(meter.downloading, "its vision encoder"))
        except MagError as error:
            note(f"{local.id} can run without its vision encoder, which was not fetched: {error}")
    note(f"{local.id} is ready")
    print(text.one_line(str(local.path)))


def _pull_drafter(model: str) -> None:
    from mag.library import catalog, resolve_drafter

    if not (entry := catalog.of_repository(model)) or not (drafter := entry.drafter):
        return
    try:
        with Meter() as meter:
            name = drafter.file or drafter.repo
            resolve_drafter(drafter, progress=partial(meter.downloading, name))
    except MagError as error:
        note(f"{model} can run without its drafter, which was not fetched: {error}")


def rm(model: Name) -> None:
    """Delete a model that mag downloaded. Other programs' files are never touched."""
    from mag import library

    removed, freed = library.remove(model)
    print(text.one_line(f"removed {removed}, which freed {text.size(freed)}"))
