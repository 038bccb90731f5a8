"""The models that are served, and those on their way. Safe to use from any thread."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mag.engine.errors import one_line
from mag.engine.options import EngineOptions
from mag.engine.spec import ModelSpec
from mag.engine.status.snapshot import ModelStatus, Progress
from mag.errors import MagError

if TYPE_CHECKING:
    from mag.library import LocalModel

log = logging.getLogger(__name__)


class _AbandonedError(Exception):
    """Breaks off a download."""


class ModelRegistry:
    """The served models by name, and the downloads that will add to them."""

    def __init__(self, options: EngineOptions, wake: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self.models: tuple[ModelSpec, ...] = ()  # the default first, and pooling models last
        self._fetches: dict[str, ModelStatus] = {}  # by the name asked for; failed ones stay
        self._fetchers: dict[str, threading.Thread] = {}
        self._options, self._wake = options, wake
        self._reopening = threading.Lock()

    def find(self, name: str | None) -> ModelSpec | None:
        """By any of its names; `None` finds the default. A name but the id may read the disk."""
        models = self.models
        if name is None or not models:
            return next((model for model in models if not model.pooling), None)
        from mag.library.matching import find_among  # slow to import

        return find_among(name, models)

    def by_id(self, id: str) -> ModelSpec | None:
        return next((model for model in self.models if model.id == id), None)

    def reopen(self, stale: ModelSpec) -> ModelSpec:
        """Serve the model as its files are now, in the place of `stale`."""
        with self._reopening:
            if stale in self.models:
                fresh = self._open(stale.id, stale.path)
                log.info("the files of %s have changed, so it is read again", stale.id)
                with self.lock:
                    self._keep(*(fresh if each is stale else each for each in self.models))
            return self.by_id(stale.id) or stale

    def add(self, local: LocalModel, *, default: bool) -> ModelSpec:
        model = self._same(local) or self._open(local.id, local.path)
        with self.lock:
            model = self._same(local) or model
            if model not in self.models:
                self._keep(*self.models, model)
            if default:
                self.prefer(model)
        return model

    def prefer(self, model: ModelSpec) -> None:
        """Make it the default, or else the first of its task."""
        with self.lock:
            self._keep(model, *(other for other in self.models if other is not model))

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
        from mag import library

        began, thread, error = time.monotonic(), threading.current_thread(), None

        def progress(done: int, total: int) -> None:
            with self.lock:
                if self._fetchers.get(name) is not thread:
                    raise _AbandonedError
                shown = Progress(done, total, time.monotonic() - began)
                self._fetches[name] = replace(self._fetches[name], progress=shown)

        try:
            local = library.resolve(name, progress=progress)
            if self._fetchers.get(name) is thread:
                then(local)
        except _AbandonedError:
            pass
        except Exception as fault:  # the snapshot is the only place where it can show
            error, expected = one_line(fault), isinstance(fault, MagError)
            log.error("a model could not be fetched: %s", error, exc_info=not expected)
        with self.lock:
            if self._fetchers.get(name) is thread:
                self.abandon(name)
                if error:
                    self._fetches[name] = ModelStatus(name, "failed", error=error)
        self._wake()

    def _keep(self, *models: ModelSpec) -> None:
        self.models = tuple(sorted(models, key=lambda model: model.pooling is not None))

    def _same(self, local: LocalModel) -> ModelSpec | None:
        model = self.by_id(local.id)
        if model and model.path.resolve() != local.path.resolve():
            raise MagError(f"{model.path} is already served as {local.id}: rename one of the two")
        return model

    def _open(self, id: str, path: Path) -> ModelSpec:
        from mag.engine.lifecycle.drafter_choice import choose
        from mag.formats import open_checkpoint
        from mag.models import trace

        checkpoint = open_checkpoint(path, self._options.quantize)
        traced = trace(checkpoint)
        context = min(self._options.context or traced.context, traced.context)
        if context < (self._options.context or 0) and not traced.pooling:
            asked = f"--context {self._options.context}"
            log.warning("%s is cut to %d, the length that %s was trained for", asked, context, id)
        model = ModelSpec(id, path, context, traced.family, traced.quant, checkpoint, traced.graph)
        if traced.pooling:
            return replace(model, pooling=traced.pooling)
        return replace(model, drafter=choose(model, self._options))
