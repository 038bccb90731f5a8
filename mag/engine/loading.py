"""Puts a model on the device, and takes it off again. This is where torch comes in."""

from __future__ import annotations

import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import mag
from mag import paths
from mag.engine.budget import Budget, size_text
from mag.engine.cache.prefixes import PrefixCache
from mag.engine.cache.store import Store
from mag.engine.cache.tiers import Tiers
from mag.engine.cache.tree import pages_for
from mag.engine.job import Job
from mag.engine.options import EngineOptions
from mag.engine.runner import Runner
from mag.engine.served import ServedModel
from mag.engine.snapshot import ModelState
from mag.errors import OutOfMemoryError
from mag.formats.files import release_mapped_pages
from mag.kernels import select
from mag.kernels.backend import Backend
from mag.kernels.executor import Executor, load_weights, stand_ins
from mag.kernels.tuner import Tuner

Report = Callable[[ModelState, int, int], bool]  # may raise; True if it has other work to do
_LEAST_PAGES, _CHECKPOINTS = 16384, 256  # addresses for the cache; memory comes only with use


@functools.cache
def _freeze_imports() -> None:
    """A full collection that had to visit all of torch's objects would stall a reply."""
    gc.freeze()


class Device:
    """The backend, with the budget and the store that all its models share."""

    def __init__(self, options: EngineOptions, wake: Callable[[], None]) -> None:
        self._options, self._wake = options, wake
        self._activations = "f16" if options.quantize == "none" else options.activations
        self.backend: Backend[Any] = select.open_backend(options.device, self._activations)
        _freeze_imports()
        self.budget = Budget(self.backend, options)
        folder = options.store or paths.cache_dir() / "prefixes"
        self.store = Store(folder, options.disk) if options.disk else None

    def load(self, model: ServedModel, waiting: list[Job], report: Report) -> tuple[Runner, Tuner]:
        """Every size of step is built before this returns, so that no request waits for one."""
        options, budget, total = self._options, self.budget, model.weight_bytes
        budget.make_room(total)
        if budget.held + total > budget.limit:
            raise self._too_large(model, total)

        def progress(done: int) -> None:
            budget.loading = done
            report("loading", done, total)

        try:
            progress(0)
            executor = Executor(
                self.backend,
                model.graph,
                stand_ins(model.graph),
                kv=options.kv,
                context=model.context,
                slots=options.sessions,
                pages=max(_LEAST_PAGES, options.sessions * pages_for(model.context)),
                checkpoints=_CHECKPOINTS,
            )
            tuner = Tuner(executor, afresh=options.untuned)
            futures = {future for shape in executor.shapes for future in executor.compile(shape)}
            executor.weights = load_weights(self.backend, model.graph, progress)
            self._build(executor, futures, report)
        finally:
            budget.loading = 0
        facts = model.checkpoint.identity, options.kv, self._activations, self.backend.fingerprint
        key = Store.model_key(mag.__version__, *facts)
        cache = PrefixCache(executor, Tiers(executor, budget, self.store, key, self._wake), budget)
        runner = Runner(executor, cache, budget, waiting)
        budget.caches.append(cache)
        self._trim()
        budget.make_room()
        if budget.held > budget.limit:
            self.unload(runner, tuner)
            raise self._too_large(model, cache.fixed_bytes)
        return runner, tuner

    def unload(self, runner: Runner, tuner: Tuner) -> None:
        """Call `give_back` once the last reference to either has gone."""
        self.budget.caches.remove(runner.cache)
        runner.cache.tiers.close()
        tuner.close()
        runner.executor.close()

    def give_back(self) -> None:
        """Free what is left of an unloaded model, or of a load that failed."""
        gc.collect()
        self._trim()

    def _trim(self) -> None:
        """Return what the backend, the model's files and the C library keep for later."""
        release_mapped_pages()
        self.backend.idle()
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
        self.budget.measure(overhead=True)

    def _build(self, executor: Executor, futures: set[Future[Any]], report: Report) -> None:
        shapes = executor.shapes
        total, pending = len(futures) + len(shapes), futures
        while pending:
            busy = report("compiling", len(futures) - len(pending), total)
            pending = wait(pending, timeout=0 if busy else 0.05).not_done
        for built, shape in enumerate(shapes):
            report("compiling", len(futures) + built, total)
            executor.build(shape)

    def _too_large(self, model: ServedModel, size: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"out of memory: {model.id} needs {size_text(size)}, but {self.budget.figures()}; "
            "choose a smaller model or quantisation, or allow more memory"
        )
