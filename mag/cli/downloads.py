"""`mag pull` and `mag rm`."""

import time
from typing import Annotated

from mag.cli.console import Meter, note
from mag.cli.options import model_argument
from mag.errors import MagError
from mag.tui import text

Name = Annotated[str, model_argument("A catalog id or a Hugging Face id, with or without :quant.")]


class _Report:
    """The rate counts only this attempt's bytes."""

    def __init__(self, name: str, meter: Meter) -> None:
        self._name, self._meter = name, meter
        self._first: tuple[int, float] | None = None

    def __call__(self, done: int, total: int) -> None:
        now, pace = time.monotonic(), ""
        self._first = before, began = self._first or (done, now)
        if done > before and now - began > 1:
            rate = (done - before) / (now - began)
            pace = text.joined(text.bandwidth(rate), f"{text.duration((total - done) / rate)} left")
        detail = text.joined(text.size_of(done, total), pace)
        self._meter.show(f"downloading {self._name}", done / max(total, 1), detail)


def pull(model: Name) -> None:
    """Download a model and the catalog's drafter for it, and print the model's path."""
    from mag import formats, library, models

    with Meter() as meter:
        local = library.resolve(model, progress=_Report(model, meter))
    checkpoint = formats.open_checkpoint(local.path)
    if not models.drafters.kind_of(checkpoint):
        models.trace(checkpoint)  # what cannot run is better known now
        _pull_drafter(local.id)
    note(f"{local.id} is ready")
    print(text.one_line(str(local.path)))


def _pull_drafter(model: str) -> None:
    from mag.library import catalog, resolve_drafter

    if not (entry := catalog.of_repository(model)) or not (drafter := entry.drafter):
        return
    try:
        with Meter() as meter:
            resolve_drafter(drafter, progress=_Report(drafter.file or drafter.repo, meter))
    except MagError as error:
        note(f"{model} can run without its drafter, which was not fetched: {error}")


def rm(model: Name) -> None:
    """Delete a model that mag downloaded. Other programs' files are never touched."""
    from mag import library

    removed, freed = library.remove(model)
    print(text.one_line(f"removed {removed}, which freed {text.size(freed)}"))
