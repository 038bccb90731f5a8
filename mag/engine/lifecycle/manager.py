"""Which models are loaded: on demand, together if they fit, and never at a reply's cost."""

from __future__ import annotations

import logging
import math
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from mag.engine.cache.stats import MemoryStats
from mag.engine.errors import one_line
from mag.engine.lifecycle.context_length import settle_reach
from mag.engine.options import EngineOptions
from mag.engine.scheduling.sequence import Sequence
from mag.engine.spec import ModelSpec
from mag.engine.status.snapshot import ModelState, Progress
from mag.errors import FileChangedError, MagError, OutOfMemoryError
from mag.kernels.progress import TuningProgress

if TYPE_CHECKING:
    from mag.engine.execution.runner import ModelRunner
    from mag.engine.lifecycle.loader import ModelLoader
    from mag.kernels.tuner import Tuner

log = logging.getLogger(__name__)

SAVE_SECONDS = 8.0  # for writing live prefixes at an unload or a stop
_MOST_SCRATCH = 1 << 30


class _AbandonedError(Exception):
    """Breaks off a load that nobody wants any more."""


@dataclass(eq=False)
class ManagedModel:
    """A served model and its queue. Numbers are tickets, which say what was asked for first."""

    model: ModelSpec
    tuning: bool
    state: ModelState = "unloaded"
    progress: Progress | None = None
    error: str | None = None
    waiting: list[Sequence] = field(default_factory=list)
    runner: ModelRunner | None = None
    tuner: Tuner | None = None
    accounts: MemoryStats | None = None
    load_asked: float = math.inf
    unload_asked: float = math.inf
    loaded: list[Future[None]] = field(default_factory=list)  # of callers that wait for the load
    used: float = 0.0  # when it last had work
    footprint: int | None = None  # bytes with one empty session, as of its last load
    alone: bool = False  # its last load ran out of memory beside another model
    tuned: TuningProgress | None = None  # as of the tuner's last slice
    expert_hits: float | None = None  # the share that its cache of experts has served
    tuning_asked: bool = False
    tuning_seconds: float | None = None  # a fresh budget that the tuner has yet to get

    @property
    def ticket(self) -> float:
        """That of the earliest thing that waits for it."""
        seqs = (seq.number for seq in self.waiting if not (seq.paused or seq.prewarm))
        return min(self.load_asked, next(seqs, math.inf))

    def ask_load(self, ticket: int, loaded: Future[None]) -> None:
        self.loaded.append(loaded)
        self.unload_asked, self.used = math.inf, time.monotonic()
        if self.state != "ready":
            self.load_asked = min(self.load_asked, ticket)

    def ask_unload(self, ticket: int) -> None:
        self.load_asked, self.unload_asked = math.inf, min(self.unload_asked, ticket)


class ModelManager:
    def __init__(
        self, options: EngineOptions, wake: Callable[[], None], serve: Callable[[], bool]
    ) -> None:
        """`serve` gives the other models a turn during a load, and says if they had work."""
        self.models: dict[ModelSpec, ManagedModel] = {}
        self.device: ModelLoader | None = None
        self._retired: weakref.WeakSet[ModelSpec] = weakref.WeakSet()
        self.changed = False  # a model's state, since the last snapshot
        self.stopping = False
        self._options, self._wake, self._serve = options, wake, serve

    def of(self, model: ModelSpec) -> ManagedModel:
        if model not in self.models:
            self.models[model] = ManagedModel(model, self._options.tune)
        return self.models[model]

    def retire(self, model: ModelSpec, ticket: int) -> None:
        """Unload a model whose files have changed once it has served what came before, for good."""
        self._retired.add(model)
        self.of(model).ask_unload(ticket)

    def set_barriers(self) -> None:
        """Hold back the sequences that came after an unload, or after another model's claim to room."""
        claimant = self._claimant()
        for managed in self.models.values():
            if managed.runner and managed.state == "ready":
                admission, barrier = managed.runner.admission, managed.unload_asked
                if claimant and claimant is not managed:
                    barrier = min(barrier, claimant.ticket)
                if barrier != admission.barrier:
                    admission.barrier, admission.due = barrier, True

    def advance(self) -> bool:
        """Begin or finish one load or unload, if one is due."""
        now, models = time.monotonic(), self.models.values()
        for gone in [r for r in models if r.model in self._retired]:
            if not (gone.runner or gone.waiting or gone.loaded):
                del self.models[gone.model]
        if any(self._advance_unload(managed, now) for managed in models):
            return True
        if not (claimant := self._claimant()):
            return False
        others = [r for r in models if r.runner and r is not claimant]
        if claimant.runner is None and not (others and self._too_large(claimant)):
            self._load(claimant, beside_others=bool(others))
            return True
        if claimant.runner is None:
            self._set(claimant, "waiting")
        if not any(other.state == "unloading" for other in others):
            done = [other for other in others if _done_with(other, claimant.ticket)]
            if done:
                self._begin_unload(min(done, key=lambda other: other.used))
                return True
        return False

    def fail(self, managed: ManagedModel, error: BaseException) -> str:
        """End all of a model's sequences. Its memory goes at the next `advance`.

        Raises if the device is lost, as a CUDA context is after an illegal memory access.
        """
        if self.device:
            shards = managed.runner.executor.shards if managed.runner else ()
            for backend in (self.device.backend, *(shard.backend for shard in shards)):
                backend.fence().wait()
        message = managed.error = one_line(error)
        log.error(
            "%s failed: %s", managed.model.id, message, exc_info=not isinstance(error, MagError)
        )
        self._set(managed, "failed")
        for seq in [*(managed.runner.running if managed.runner else ()), *managed.waiting]:
            if seq.phase != "done":
                seq.finish("error", error if isinstance(error, FileChangedError) else message)
        managed.waiting.clear()
        managed.load_asked = math.inf
        return message

    def cap_memory(self, cap: int | None) -> None:
        self._options = replace(self._options, memory=cap)
        for model, managed in self.models.items():
            if not managed.runner:
                model.reach = None
        if self.device:
            self.device.budget.set_cap(cap)
        self.measure_reach()
        self.look_again()

    def measure_reach(self) -> None:
        """Set each loaded model's context to what memory holds of one session."""
        for model, managed in self.models.items():
            if managed.runner:
                fitting, cause = managed.runner.cache.longest_session(model.max_context)
                self.changed |= settle_reach(model, fitting, cause)

    def look_again(self) -> None:
        for managed in self.models.values():
            if managed.runner:
                managed.runner.admission.short_of_memory = False
                managed.runner.admission.due = True

    def close(self) -> None:
        """Save and unload everything. No sequence may be running."""
        loaded = [managed for managed in self.models.values() if managed.runner]
        for managed in loaded:
            if managed.state == "ready":
                self._begin_unload(managed)
        for managed in loaded:
            while managed.state == "unloading" and managed.runner and managed.runner.cache.settle():
                pass
            self._discard(managed)
        if self.device:
            self.device.close()

    def _claimant(self) -> ManagedModel | None:
        lacking = filter(_lacks_room, self.models.values())
        return min(lacking, key=lambda managed: managed.ticket, default=None)

    def _advance_unload(self, managed: ManagedModel, now: float) -> bool:
        runner = managed.runner
        if runner is None:
            managed.unload_asked = math.inf
            if managed.state == "waiting" and managed.ticket == math.inf:
                self._set(managed, "unloaded")
            return False
        if managed.state != "ready":
            if managed.state == "unloading" and not runner.idle:
                return False
            del runner
            self._discard(managed)
            return True
        if runner.running or managed.ticket < math.inf:
            managed.used = now
        expired = 0 < self._options.idle < now - managed.used
        if expired or _done_with(managed, managed.unload_asked):
            self._begin_unload(managed)
            return True
        return False

    def _begin_unload(self, managed: ManagedModel) -> None:
        assert managed.runner
        self._set(managed, "unloading")
        managed.runner.admission.barrier, managed.runner.admission.cramped = -math.inf, None
        for seq in [seq for seq in managed.waiting if seq.prewarm]:
            managed.waiting.remove(seq)
            seq.finish("cancelled")
        managed.runner.cache.tiers.save_all(SAVE_SECONDS)

    def _discard(self, managed: ManagedModel) -> None:
        """Free a model, or what a load that failed has left."""
        if self.device and managed.runner and managed.tuner:
            self.device.unload(managed.runner, managed.tuner)
        managed.runner = managed.tuner = managed.accounts = None
        managed.progress, managed.tuned, managed.unload_asked = None, None, math.inf
        if self.device:
            self.device.give_back()
        if managed.state == "unloading":
            self._set(managed, "unloaded")
        self.changed = True
        self.look_again()

    def _too_large(self, managed: ManagedModel) -> bool:
        """To load beside the others, with their cached prefixes evicted."""
        assert self.device
        weights = managed.model.weight_bytes
        need = managed.footprint or weights + min(_MOST_SCRATCH, weights)
        if managed.state == "waiting" and any(c.leases for c in self.device.budget.caches):
            return True  # asked at every step, and no less true than before
        return managed.alone or need > self.device.budget.unpinned()

    def _load(self, managed: ManagedModel, *, beside_others: bool) -> None:
        began = time.monotonic()

        def report(state: ModelState, done: int, total: int) -> bool:
            nonlocal began
            if state != managed.state:
                began = time.monotonic()
                self._set(managed, state)
            managed.progress = Progress(done, total, time.monotonic() - began)
            busy = self._serve()
            if self.stopping or managed.unload_asked < managed.ticket:
                raise _AbandonedError
            return busy

        managed.error = None
        try:
            report("loading", 0, managed.model.weight_bytes)
            if managed.model.changed():
                raise FileChangedError(f"the files of {managed.model.id} have changed: ask again")
            if self.device is None:
                from mag.engine.lifecycle.loader import ModelLoader

                self.device = ModelLoader(self._options, self._wake)
            self.device.budget.measure()
            managed.runner, managed.tuner = self.device.load(managed.model, managed.waiting, report)
            tuned = managed.tuner.progress
        except _AbandonedError:
            self._set(managed, "unloaded")
        except Exception as error:
            if beside_others and isinstance(error, OutOfMemoryError):
                managed.alone = True
                self._set(managed, "waiting")
            else:
                self.fail(managed, error)
        if managed.runner is None:
            self._discard(managed)
            return
        log.info("loaded %s", managed.model.id)
        cache = managed.runner.cache
        managed.footprint = cache.fixed_bytes + cache.bytes_for(0, 1)
        self.measure_reach()
        managed.accounts, managed.tuned, managed.alone = MemoryStats(cache), tuned, False
        managed.load_asked, managed.progress, managed.used = math.inf, None, time.monotonic()
        self._set(managed, "ready")

    def _set(self, managed: ManagedModel, state: ModelState) -> None:
        self.changed |= state != managed.state
        managed.state = state


def _lacks_room(managed: ManagedModel) -> bool:
    if managed.runner:
        cramped = managed.runner.admission.cramped
        return cramped is not None and cramped.phase == "queued" and not cramped.paused
    return managed.ticket < math.inf and managed.state not in ("loading", "compiling")


def _done_with(managed: ManagedModel, ticket: float) -> bool:
    """Whether a loaded model has served everything that came before a ticket."""
    return managed.runner is not None and not managed.runner.running and managed.ticket > ticket
