"""The serving process's side of the Models screen: what is on disk, and what would fit."""

import contextlib
import logging
import os
import threading
import time
from pathlib import Path

from mag import library
from mag.engine import Engine
from mag.errors import MagError, cause_of
from mag.library import LocalModel
from mag.library.local import files_of
from mag.tui.estimates import estimate
from mag.tui.frame import Fits, Installed, Page

log = logging.getLogger(__name__)

_RESCAN_SECONDS = 30.0  # for what other processes have added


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
            self._fits = estimate(self._engine.options, served)
        except (MagError, OSError) as error:
            log.warning("no estimates for the Models screen: %s", cause_of(error))
            self._fits = Fits("no estimates: the log says why")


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
