"""The serving process's side of the Models screen: what is on disk, and what would fit."""

import contextlib
import logging
import multiprocessing
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mag import library
from mag.engine import Engine, EngineOptions
from mag.engine.errors import one_line
from mag.errors import MagError
from mag.library import LocalModel
from mag.library.local import files_of
from mag.tui import fit
from mag.tui.frame import Fit, Fits, Installed, Page

if TYPE_CHECKING:
    from mag.library.survey import Listing

log = logging.getLogger(__name__)

_RESCAN_SECONDS = 30.0  # for what other processes have added
_PATIENCE_SECONDS = 300.0


class Shelf:
    """It answers at once. Estimates are made meanwhile, and again only if their inputs change."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.Lock()
        self._installed: tuple[Installed, ...] = ()
        self._fits: Fits | None = None
        self._scanned: object = None  # this and the next: what the last result is valid for
        self._assessed: object = None
        self._assessing: threading.Thread | None = None

    def page(self, runs: object, *, quiet: bool) -> Page:
        """`runs` changes with the stored benchmarks. `quiet` puts estimating off, as for one."""
        with self._lock:
            served = self._named()
            if self._scanned != (valid := (served, time.monotonic() // _RESCAN_SECONDS)):
                self._scanned, self._installed = valid, _scan(served)
            inputs = self._installed, self._engine.options, runs
            busy = quiet or (self._assessing and self._assessing.is_alive())
            if self._assessed != inputs and not busy:
                self._assessed = inputs
                self._assessing = threading.Thread(target=self._assess, args=[served], daemon=True)
                self._assessing.start()
            return Page(models=self._installed, fits=self._fits)

    def _named(self) -> tuple[LocalModel, ...]:
        """Those that are served, and the tables of config.toml whose files are here."""
        named = {model.id: model.path for model in self._engine.models()}
        for table in self._engine.options.models:
            with contextlib.suppress(MagError, OSError):
                if table.name not in named:
                    named[table.name] = library.resolve(table.model, download=False).path
        return tuple(LocalModel(*each) for each in named.items())

    def _assess(self, served: tuple[LocalModel, ...]) -> None:
        try:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                work = pool.apply_async(_estimate, (self._engine.options, served))
                self._fits = work.get(_PATIENCE_SECONDS)
        except Exception as error:  # the screen is the only place where it can show
            expected = isinstance(error, MagError)
            log.warning("no estimates: %s", one_line(error), exc_info=not expected)
            self._fits = Fits("no estimates: the log says why")


def _estimate(options: EngineOptions, served: tuple[LocalModel, ...]) -> Fits:
    """In a process of its own: it traces every model, and would take the GIL from the engine."""
    _, plan, found = fit.assess(options, further=served)
    models: dict[str, Fit] = {}
    # A bare id means a variant that is here, or else the first.
    for listing in sorted(found.listings, key=lambda listing: not listing.path):
        cells = Fit(fit.fits(listing, plan), fit.memory(listing), fit.speed(listing))
        for name in _names(listing, served):
            models.setdefault(name, cells)
    return Fits(f"for {fit.premise(plan)}", models)


def _names(listing: "Listing", served: tuple[LocalModel, ...]) -> Iterator[str]:
    """All that the screen may call it."""
    bare, colon, variant = listing.name.partition(":")
    yield listing.model
    if listing.in_catalog:
        yield from (bare, f"{listing.repository}{colon}{variant.upper()}")
    if listing.path:
        yield from (m.id for m in served if _real(m.path) == _real(listing.path))


def _scan(served: tuple[LocalModel, ...]) -> tuple[Installed, ...]:
    from mag.library.survey import on_disk

    paths = {_real(model.path) for model in served}
    others = (Installed(m.name, m.file_bytes) for m in on_disk() if _real(m.path) not in paths)
    return (*(Installed(model.id, _file_bytes(model.path)) for model in served), *others)


def _real(path: Path | str) -> str:
    return os.path.realpath(path)


def _file_bytes(model: Path) -> int:
    try:
        return sum(file.stat().st_size for file in files_of(model))
    except (MagError, OSError):
        return 0
