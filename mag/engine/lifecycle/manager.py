"""Which models are loaded: on demand, together if they fit, and never at a reply's cost."""

from __future__ import annotations

import gc
import logging
import math
import os
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from mag.engine.errors import ModelFaultError, one_line
from mag.engine.governor.limits import LimitTable
from mag.engine.lifecycle.context_length import settle_reach
from mag.engine.lifecycle.managed_model import ManagedModel, TuningState
from mag.engine.options import EngineOptions
from mag.engine.spec import ModelSpec
from mag.engine.status.snapshot import ModelState, Progress
from mag.errors import FileChangedError, MagError, OutOfMemoryError

if TYPE_CHECKING:  # they import torch
    from mag.engine.lifecycle.loaded_model import LoadedModel
    from mag.engine.lifecycle.loader import ModelLoader
    from mag.engine.pooling.runner import PoolingRunner

log = logging.getLogger(__name__)

SAVE_SECONDS = 8.0  # for writing live prefixes at an unload or a stop
_MOST_SCRATCH = 1 << 30
_WAIT_POLICY = "OMP_WAIT_POLICY"


class _AbandonedError(Exception):
    """Breaks off a load that nobody wants any more, or that must be laid out again."""


class ModelManager:
    """Loads and unloads models, and contains the fault of one. It lives on the engine's thread."""

    def __init__(
        self, options: EngineOptions, wake: Callable[[], None], serve: Callable[[], bool]
    ) -> None:
        """`serve` gives the other models a turn during a load, and says if they had work."""
        self.models: dict[ModelSpec, ManagedModel] = {}
        self.loader: ModelLoader | None = None
        self._retired: weakref.WeakSet[ModelSpec] = weakref.WeakSet()
        self.changed = False  # a model's state, since the last snapshot
        self.stopping = False
        self.tuning_holds = 0  # changed under the registry's lock
        self.fault: str | None = None  # the latest that the engine has outlived
        self._options, self._wake, self._serve = options, wake, serve
        self._limits = LimitTable()

    @property
    def loaded(self) -> list[LoadedModel]:
        return [managed.loaded for managed in self.models.values() if managed.loaded]

    @property
    def poolers(self) -> list[PoolingRunner]:
        return [managed.pooler for managed in self.models.values() if managed.pooler]

    def of(self, model: ModelSpec) -> ManagedModel:
        if model not in self.models:
            tuning = TuningState(model.options.tune and not model.pooling)
            self.models[model] = ManagedModel(model, tuning)
        return self.models[model]

    def retire(self, model: ModelSpec, ticket: int) -> None:
        """Unload a model whose files have changed once it has served what came before, for good."""
        self._retired.add(model)
        self.of(model).ask_unload(ticket)

    def set_barriers(self) -> None:
        """Hold back sequences that came after an unload, or after another model's claim to room."""
        claimant = self._claimant()
        for managed in self.models.values():
            barrier = managed.unload_asked
            if claimant and claimant is not managed:
                barrier = min(barrier, claimant.ticket)
            managed.queue.barrier = barrier
            alone = not any(other.may_yield for other in self._beside(managed))
            if managed.pooler:
                managed.pooler.alone = alone
            elif managed.runner and managed.state == "ready":
                admission = managed.runner.admission
                admission.alone = alone
                if barrier != admission.barrier:
                    admission.barrier, admission.due = barrier, True

    def advance(self) -> bool:
        """Begin or finish one load or unload, if one is due."""
        now, models = time.monotonic(), self.models.values()
        for gone in [r for r in models if r.model in self._retired]:
            if not (gone.resident or gone.waiting or gone.queue.requests or gone.load_waiters):
                del self.models[gone.model]
        if any(self._advance_unload(managed, now) for managed in models):
            return True
        if not (claimant := self._claimant()):
            return False
        others = self._beside(claimant)
        may_yield = any(other.may_yield for other in others)
        if not claimant.resident and not (may_yield and self._too_large(claimant)):
            self._load(claimant, beside_others=may_yield)
            return True
        if not claimant.resident:
            self._set(claimant, "waiting")
        return self._unload_one(others, claimant.ticket)

    def shed(self) -> None:
        """Unload an idle model, when those that are loaded no longer fit together."""
        self._unload_one([m for m in self.models.values() if m.resident], sys.float_info.max)

    def decoding_cost(self) -> float:
        """Of a decode step of each model that has running sequences."""
        return sum(loaded.decode_cost for loaded in self.loaded if loaded.busy)

    def guarded(self, managed: ManagedModel, work: Callable[[], bool | None]) -> bool | None:
        """A fault costs the model's requests and its cache. The next request loads it anew."""
        try:
            return work()
        except Exception as error:
            self.fault = self.fail(managed, error)
        return True

    def fail(self, managed: ManagedModel, error: BaseException) -> str:
        """End all of a model's sequences. Its memory goes at the next `advance`.

        Raises if the device is lost, as a CUDA context is after an illegal memory access.
        """
        if self.loader:
            guests = managed.runner.executor.split.guests if managed.runner else ()
            for backend in (self.loader.backend, *(guest.backend for guest in guests)):
                backend.fence().wait()
        message = managed.error = one_line(error)
        log.error(
            "%s failed: %s", managed.model.id, message, exc_info=not isinstance(error, MagError)
        )
        self._set(managed, "failed")
        refusal: MagError | None = error if isinstance(error, FileChangedError) else None
        if isinstance(error, OutOfMemoryError):
            refusal = OutOfMemoryError(message)  # without the traceback, which holds weights
        for seq in [*(managed.runner.running if managed.runner else ()), *managed.waiting]:
            if seq.phase != "done":
                seq.finish("error", refusal or message)
        managed.waiting.clear()
        managed.queue.fail(refusal or ModelFaultError(message))
        managed.load_asked = math.inf
        return message

    def cap_memory(self, limits: LimitTable) -> None:
        self._limits = limits
        for model, managed in self.models.items():
            if not managed.runner:
                model.reach = None
        if self.loader:
            self.loader.budget.set_caps(limits)
        self.measure_reach()
        self.look_again()

    def measure_reach(self) -> None:
        """Set each loaded model's context to what memory holds of one session."""
        for model, managed in self.models.items():
            if managed.loaded:
                fitting, cause = managed.loaded.longest_sequence(
                    model.max_context, self._kept(managed)
                )
                self.changed |= settle_reach(model, fitting, cause)

    def look_again(self) -> None:
        for managed in self.models.values():
            if managed.runner:
                managed.runner.admission.short_of_memory = False
                managed.runner.admission.due = True

    def close(self) -> None:
        """Save and unload everything. No sequence may be running."""
        loaded = [managed for managed in self.models.values() if managed.resident]
        for managed in loaded:
            if managed.state == "ready":
                self._begin_unload(managed)
        for managed in loaded:
            while (
                managed.state == "unloading"
                and managed.runner
                and managed.runner.cache.evictor.settle()
            ):
                pass
            self._discard(managed)
        if self.loader:
            self.loader.close()

    def _beside(self, managed: ManagedModel) -> list[ManagedModel]:
        return [other for other in self.models.values() if other.resident and other is not managed]

    def _kept(self, managed: ManagedModel) -> Counter[str]:
        """The bytes that other models keep on each device, however much this one needs them."""
        assert self.loader
        kept = Counter[str]()
        for other in self._beside(managed):
            if other.model.pinned and other.pooler:
                kept[self.loader.budget.label] += other.pooler.fixed_bytes
            elif other.model.pinned and other.loaded:
                kept.update({b.label: own.fixed_bytes for b, own in other.loaded.shares.items()})
        return kept

    def _claimant(self) -> ManagedModel | None:
        lacking = (managed for managed in self.models.values() if managed.lacks_room)
        return min(lacking, key=lambda managed: managed.ticket, default=None)

    def _advance_unload(self, managed: ManagedModel, now: float) -> bool:
        runner = managed.runner
        if not managed.resident:
            managed.unload_asked = math.inf
            if managed.state == "waiting" and managed.ticket == math.inf:
                self._set(managed, "unloaded")
            return False
        if managed.state != "ready":
            if managed.state == "unloading" and runner and not runner.idle:
                return False
            del runner
            self._discard(managed)
            return True
        if (runner and runner.running) or managed.ticket < math.inf:
            managed.used = now
        expired = managed.idle_seconds < now - managed.used
        if expired or managed.done_with(managed.unload_asked):
            why = f", after {managed.idle_seconds:g} s without a request" if expired else ""
            log.info("unloading %s%s", managed.model.id, why)
            self._begin_unload(managed)
            return True
        return False

    def _unload_one(self, among: list[ManagedModel], ticket: float) -> bool:
        """The one used longest ago that has served all before a ticket, unless one is unloading."""
        done = [each for each in among if each.done_with(ticket) and not each.model.pinned]
        if not done or any(each.state == "unloading" for each in among):
            return False
        oldest = min(done, key=lambda each: each.used)
        log.info("unloading %s, to make room", oldest.model.id)
        self._begin_unload(oldest)
        return True

    def _begin_unload(self, managed: ManagedModel) -> None:
        self._set(managed, "unloading")
        if not managed.runner:
            return
        managed.runner.admission.barrier, managed.runner.admission.cramped = -math.inf, None
        for seq in [seq for seq in managed.waiting if seq.prewarm]:
            managed.waiting.remove(seq)
            seq.finish("cancelled")
        managed.runner.cache.tiers.save_all(SAVE_SECONDS)

    def _discard(self, managed: ManagedModel) -> None:
        """Free a model, or what a load that failed has left."""
        if managed.loaded:
            managed.loaded.close()
        if managed.pooler:
            managed.pooler.close()
        managed.loaded = managed.pooler = managed.keep_alive = None
        managed.progress, managed.tuning.progress, managed.unload_asked = None, None, math.inf
        if self.loader:
            self.loader.give_back()
        if managed.state == "unloading":
            self._set(managed, "unloaded")
        self.changed = True
        self.look_again()

    def _too_large(self, managed: ManagedModel) -> bool:
        """To load beside the others, with their cached prefixes evicted."""
        assert self.loader
        weights = managed.model.weight_bytes
        need = managed.footprint or weights + min(_MOST_SCRATCH, weights)
        if managed.state == "waiting" and any(loaded.busy for loaded in self.loaded):
            return True  # asked at every step, and no less true than before
        return managed.alone or need > self.loader.budget.unpinned()

    def _load(self, managed: ManagedModel, *, beside_others: bool) -> None:
        began, limits = time.monotonic(), self._limits

        def report(state: ModelState, done: int, total: int) -> bool:
            nonlocal began
            if state != managed.state:
                began = time.monotonic()
                self._set(managed, state)
            managed.progress = Progress(done, total, time.monotonic() - began)
            busy = self._serve()
            if self.stopping or managed.unload_asked < managed.ticket:
                raise _AbandonedError
            if self._cap_lowered_from(limits):
                raise _AbandonedError  # whoever asked for it still waits, so it begins again
            return busy

        managed.error = None
        try:
            report("loading", 0, managed.model.weight_bytes)
            if managed.model.changed():
                raise FileChangedError(f"the files of {managed.model.id} have changed: ask again")
            if self.loader is None:
                self.loader = self._new_loader()
            self.loader.budget.measure()
            if managed.model.pooling:
                managed.pooler = self.loader.load_pooling(managed.model, managed.queue, report)
                managed.footprint = managed.pooler.fixed_bytes
            else:
                loaded = managed.loaded = self.loader.load(
                    managed.model, managed.waiting, report, self._kept(managed)
                )
                managed.tuning.progress = loaded.tuner.progress
                managed.footprint = loaded.fixed_bytes + loaded.cache.bytes_for(0, 1)
        except _AbandonedError:
            self._set(managed, "unloaded")
        except Exception as error:
            if beside_others and isinstance(error, OutOfMemoryError):
                managed.alone = True
                self._set(managed, "waiting")
            elif isinstance(error, OutOfMemoryError) and (others := self._beside(managed)):
                pinned = ", ".join(other.model.id for other in others)
                self.fail(managed, OutOfMemoryError(f"{error}, or unload the pinned {pinned}"))
            else:
                self.fail(managed, error)
        if not managed.resident:
            self._discard(managed)
            return
        log.info("loaded %s", managed.model.id)
        managed.alone = False
        self.measure_reach()
        managed.load_asked, managed.progress, managed.used = math.inf, None, time.monotonic()
        self._set(managed, "ready")

    def _cap_lowered_from(self, limits: LimitTable) -> bool:
        changed = limits is not self._limits
        return bool(changed and self.loader and self.loader.budget.caps_below(limits))

    def _new_loader(self) -> ModelLoader:
        """It imports torch, which makes no garbage. Looking for some would add a fifth.

        OpenMP's threads spin by default, which makes a load five times as slow on a busy machine.
        """
        collecting, chosen = gc.isenabled(), _WAIT_POLICY in os.environ
        gc.disable()
        os.environ.setdefault(_WAIT_POLICY, "PASSIVE")  # read once, at the import
        try:
            from mag.engine.lifecycle.loader import ModelLoader

            return ModelLoader(self._options, self._wake, self._limits)
        finally:
            if not chosen:
                os.environ.pop(_WAIT_POLICY, None)
            if collecting:
                gc.enable()

    def _set(self, managed: ManagedModel, state: ModelState) -> None:
        self.changed |= state != managed.state
        managed.state = state
