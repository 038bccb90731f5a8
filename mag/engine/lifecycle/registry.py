"""The models that are served, and those on their way. Safe to use from any thread."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from mag.engine.errors import one_line
from mag.engine.options import EngineOptions
from mag.engine.spec import ModelSpec
from mag.engine.status.snapshot import ModelStatus, Progress
from mag.errors import MagError
from mag.settings.models import ModelTable, find_table

if TYPE_CHECKING:
    from mag.library import LocalModel
    from mag.library.repository import Progress as DownloadProgress

log = logging.getLogger(__name__)

_LONGEST_NAME = 1024  # that is tried against the patterns of aliases


class _AbandonedError(Exception):
    """Breaks off a download."""


class ModelRegistry:
    """The served models by name, and the downloads that will add to them."""

    def __init__(self, options: EngineOptions, wake: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self.models: tuple[ModelSpec, ...] = ()  # hosts: the default's first, pooling ones last
        self._preferred = ""  # the id of the default, which may be a variant
        self._fetches: dict[str, ModelStatus] = {}  # by the name asked for; failed ones stay
        self._fetchers: dict[str, threading.Thread] = {}
        self._options, self._wake = options, wake
        self._reopening = threading.Lock()

    @property
    def served(self) -> list[ModelSpec]:
        """With their variants. The default comes first."""
        every = [each for host in self.models for each in (host, *host.variants)]
        return sorted(every, key=lambda m: (m.pooling is not None, m.id != self._preferred))

    def find(self, name: str | None, *, patterns: bool = True) -> ModelSpec | None:
        """By any of its names; `None` finds the default. A name but the id may read the disk."""
        served = self.served
        if name is None or not served:
            return next((model for model in served if not model.pooling), None)
        from mag.library.matching import find_among  # slow to import

        tables, typed = [(m, m.table) for m in served if m.table], name.casefold()
        own = [model for model in served if model.id == name]
        own += [m for m, t in tables if typed in map(str.casefold, (t.name, *t.aliases))]
        if found := own[0] if own else find_among(name, self.models):
            return found
        if not patterns or len(name) > _LONGEST_NAME:
            return None
        fits = [(m, a) for m, t in tables for a in t.aliases if fnmatchcase(typed, a.casefold())]
        return max(fits, key=lambda fit: len(fit[1]))[0] if fits else None

    def by_id(self, id: str) -> ModelSpec | None:
        return next((model for model in self.served if model.id == id), None)

    def reopen(self, stale: ModelSpec) -> ModelSpec:
        """Serve the model as its files are now, in the place of `stale`."""
        from mag.engine.lifecycle.opening import open_model
        from mag.library import LocalModel

        with self._reopening:
            if (old := stale.host) in self.models:
                fresh = open_model(LocalModel(old.source, old.path), self._options, old.tables)
                log.info("the files of %s have changed, so it is read again", old.id)
                with self.lock:
                    self._keep(*(fresh if each is old else each for each in self.models))
            return self.by_id(stale.id) or stale

    def locate(self, name: str, progress: DownloadProgress | None = None) -> LocalModel:
        """The files of a table's model, or else of any. What is not here is downloaded."""
        from mag import library

        if not (table := find_table(name, self._options.models)):
            names = [each.name for each in self._options.models]
            return library.resolve(name, progress=progress, tables=names)
        try:
            return library.resolve(table.model, progress=progress)
        except MagError as error:
            raise MagError(f"[models.{table.name}]: {error}") from error

    def add(self, local: LocalModel, name: str | None = None, *, default: bool) -> ModelSpec:
        """`name` is what `locate` was given. A plain model gives way to itself with variants."""
        from mag.engine.lifecycle.opening import host_id, open_model

        table = find_table(name or "", self._options.models)
        tables = self._options.sharing_weights(table) if table else []
        id = host_id(local, tables)
        host = self._same(id, local, tables) or open_model(local, self._options, tables)
        with self.lock:
            host, old = self._same(id, local, tables) or host, self.by_id(id)
            if old is None:
                self._keep(*self.models, host)
            elif old.host is not host:
                self._keep(*(host if each is old.host else each for each in self.models))
            model = host.named(table.name) if table else host
            if default:
                self.prefer(model)
        return model

    def remove(self, host: ModelSpec) -> None:
        with self.lock:
            self._keep(*(other for other in self.models if other is not host))

    def prefer(self, model: ModelSpec) -> None:
        """Make it the default, or else the first of its task."""
        with self.lock:
            self._keep(model.host, *(other for other in self.models if other is not model.host))
            if not model.pooling:
                self._preferred = model.id

    def fetches(self) -> list[ModelStatus]:
        with self.lock:
            return list(self._fetches.values())

    def fetch(self, name: str, then: Callable[[LocalModel], None]) -> None:
        """Find or download a model on a thread of its own, and call `then` there."""
        with self.lock:
            if name in self._fetchers:
                return
            self._fetches = {n: s for n, s in self._fetches.items() if s.state != "failed"}
            self._fetches[name] = ModelStatus(name, "downloading")
            thread = threading.Thread(
                target=self._fetch, args=(name, then), name="mag-download", daemon=True
            )
            self._fetchers[name] = thread
            thread.start()

    def abandon(self, name: str | None) -> bool:
        """Give up one download, or all, and say whether there was any."""
        with self.lock:
            names = [other for other in self._fetches if name in (None, other)]
            for other in names:
                del self._fetches[other]
                self._fetchers.pop(other, None)
            return bool(names)

    def _fetch(self, name: str, then: Callable[[LocalModel], None]) -> None:
        began, thread, error = time.monotonic(), threading.current_thread(), None

        def progress(done: int, total: int) -> None:
            with self.lock:
                if self._fetchers.get(name) is not thread:
                    raise _AbandonedError
                shown = Progress(done, total, time.monotonic() - began)
                self._fetches[name] = replace(self._fetches[name], progress=shown)

        try:
            local = self.locate(name, progress)
            if self._fetchers.get(name) is thread:
                then(local)
        except _AbandonedError:
            pass
        except Exception as fault:  # the snapshot is the only place where it can show
            error, expected = one_line(fault), isinstance(fault, MagError)
            level = logging.WARNING if expected else logging.ERROR  # a mistyped name is no fault
            log.log(level, "a model could not be fetched: %s", error, exc_info=not expected)
        with self.lock:
            if self._fetchers.get(name) is thread:
                self.abandon(name)
                if error:
                    self._fetches[name] = ModelStatus(name, "failed", error=error)
        self._wake()

    def _keep(self, *models: ModelSpec) -> None:
        self.models = tuple(sorted(models, key=lambda model: model.pooling is not None))

    def _same(self, id: str, local: LocalModel, tables: list[ModelTable]) -> ModelSpec | None:
        for name in (id, *(table.name for table in tables)):
            model = self.by_id(name)
            if model and (model.host.id != id or model.path.resolve() != local.path.resolve()):
                raise MagError(f"{model.path} is already served as {name}: rename one of the two")
        model = self.by_id(id)
        return model if model and (not tables or model.tables == tuple(tables)) else None
