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

from mag.engine.accounts import Accounts
from mag.engine.errors import one_line
from mag.engine.job import Job
from mag.engine.options import EngineOptions
from mag.engine.reach import settle_reach
from mag.engine.served import ServedModel
from mag.engine.snapshot import ModelState, Progress
from mag.errors import FileChangedError, MagError, OutOfMemoryError
from mag.kernels.progress import TuningProgress

if TYPE_CHECKING:
    from mag.engine.loading import Device
    from mag.engine.runner import Runner
    from mag.kernels.tuner import Tuner

log = logging.getLogger(__name__)

SAVE_SECONDS = 8.0  # for writing live prefixes at an unload or a stop
_MOST_SCRATCH = 1 << 30


class _AbandonedError(Exception):
    """Breaks off a load that nobody wants any more."""


@dataclass(eq=False)
class Resident:
    """A served model and its queue. Numbers are tickets, which say what was asked for first."""

    model: ServedModel
    tuning: bool
    state: ModelState = "unloaded"
    progress: Progress | None = None
    error: str | None = None
    waiting: list[Job] = field(default_factory=list)
    runner: Runner | None = None
    tuner: Tuner | None = None
    accounts: Accounts | None = None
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
        jobs = (job.number for job in self.waiting if not (job.paused or job.prewarm))
        return min(self.load_asked, next(jobs, math.inf))

    def ask_load(self, ticket: int, loaded: Future[None]) -> None:
        self.loaded.append(loaded)
        self.unload_asked, self.used = math.inf, time.monotonic()
        if self.state != "ready":
            self.load_asked = min(self.load_asked, ticket)

    def ask_unload(self, ticket: int) -> None:
        self.load_asked, self.unload_asked = math.inf, min(self.unload_asked, ticket)


class Residency:
    def __init__(
        self, options: EngineOptions, wake: Callable[[], None], serve: Callable[[], bool]
    ) -> None:
        """`serve` gives the other models a turn during a load, and says if they had work."""
        self.residents: dict[ServedModel, Resident] = {}
        self.device: Device | None = None
        self._retired: weakref.WeakSet[ServedModel] = weakref.WeakSet()
        self.changed = False  # a model's state, since the last snapshot
        self.stopping = False
        self._options, self._wake, self._serve = options, wake, serve

    def of(self, model: ServedModel) -> Resident:
        if model not in self.residents:
            self.residents[model] = Resident(model, self._options.tune)
        return self.residents[model]

    def retire(self, model: ServedModel, ticket: int) -> None:
        """Unload a model whose files have changed once it has served what came before, for good."""
        self._retired.add(model)
        self.of(model).ask_unload(ticket)

    def set_barriers(self) -> None:
        """Hold back the jobs that came after an unload, or after another model's claim to room."""
        claimant = self._claimant()
        for resident in self.residents.values():
            if resident.runner and resident.state == "ready":
                admission, barrier = resident.runner.admission, resident.unload_asked
                if claimant and claimant is not resident:
                    barrier = min(barrier, claimant.ticket)
                if barrier != admission.barrier:
                    admission.barrier, admission.due = barrier, True

    def advance(self) -> bool:
        """Begin or finish one load or unload, if one is due."""
        now, residents = time.monotonic(), self.residents.values()
        for gone in [r for r in residents if r.model in self._retired]:
            if not (gone.runner or gone.waiting or gone.loaded):
                del self.residents[gone.model]
        if any(self._advance_unload(resident, now) for resident in residents):
            return True
        if not (claimant := self._claimant()):
            return False
        others = [r for r in residents if r.runner and r is not claimant]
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

    def fail(self, resident: Resident, error: BaseException) -> str:
        """End all of a model's jobs. Its memory goes at the next `advance`.

        Raises if the device is lost, as a CUDA context is after an illegal memory access.
        """
        if self.device:
            shards = resident.runner.executor.shards if resident.runner else ()
            for backend in (self.device.backend, *(shard.backend for shard in shards)):
                backend.fence().wait()
        message = resident.error = one_line(error)
        log.error(
            "%s failed: %s", resident.model.id, message, exc_info=not isinstance(error, MagError)
        )
        self._set(resident, "failed")
        for job in [*(resident.runner.running if resident.runner else ()), *resident.waiting]:
            if job.phase != "done":
                job.finish("error", error if isinstance(error, FileChangedError) else message)
        resident.waiting.clear()
        resident.load_asked = math.inf
        return message

    def cap_memory(self, cap: int | None) -> None:
        self._options = replace(self._options, memory=cap)
        for model, resident in self.residents.items():
            if not resident.runner:
                model.reach = None
        if self.device:
            self.device.budget.set_cap(cap)
        self.measure_reach()
        self.look_again()

    def measure_reach(self) -> None:
        """Set each loaded model's context to what memory holds of one session."""
        for model, resident in self.residents.items():
            if resident.runner:
                fitting, cause = resident.runner.cache.longest_session(model.max_context)
                self.changed |= settle_reach(model, fitting, cause)

    def look_again(self) -> None:
        for resident in self.residents.values():
            if resident.runner:
                resident.runner.admission.short_of_memory = False
                resident.runner.admission.due = True

    def close(self) -> None:
        """Save and unload everything. No job may be running."""
        loaded = [resident for resident in self.residents.values() if resident.runner]
        for resident in loaded:
            if resident.state == "ready":
                self._begin_unload(resident)
        for resident in loaded:
            while (
                resident.state == "unloading" and resident.runner and resident.runner.cache.settle()
            ):
                pass
            self._discard(resident)
        if self.device:
            self.device.close()

    def _claimant(self) -> Resident | None:
        lacking = filter(_lacks_room, self.residents.values())
        return min(lacking, key=lambda resident: resident.ticket, default=None)

    def _advance_unload(self, resident: Resident, now: float) -> bool:
        runner = resident.runner
        if runner is None:
            resident.unload_asked = math.inf
            if resident.state == "waiting" and resident.ticket == math.inf:
                self._set(resident, "unloaded")
            return False
        if resident.state != "ready":
            if resident.state == "unloading" and not runner.idle:
                return False
            del runner
            self._discard(resident)
            return True
        if runner.running or resident.ticket < math.inf:
            resident.used = now
        expired = 0 < self._options.idle < now - resident.used
        if expired or _done_with(resident, resident.unload_asked):
            self._begin_unload(resident)
            return True
        return False

    def _begin_unload(self, resident: Resident) -> None:
        assert resident.runner
        self._set(resident, "unloading")
        resident.runner.admission.barrier, resident.runner.admission.cramped = -math.inf, None
        for job in [job for job in resident.waiting if job.prewarm]:
            resident.waiting.remove(job)
            job.finish("cancelled")
        resident.runner.cache.tiers.save_all(SAVE_SECONDS)

    def _discard(self, resident: Resident) -> None:
        """Free a model, or what a load that failed has left."""
        if self.device and resident.runner and resident.tuner:
            self.device.unload(resident.runner, resident.tuner)
        resident.runner = resident.tuner = resident.accounts = None
        resident.progress, resident.tuned, resident.unload_asked = None, None, math.inf
        if self.device:
            self.device.give_back()
        if resident.state == "unloading":
            self._set(resident, "unloaded")
        self.changed = True
        self.look_again()

    def _too_large(self, resident: Resident) -> bool:
        """To load beside the others, with their cached prefixes evicted."""
        assert self.device
        weights = resident.model.weight_bytes
        need = resident.footprint or weights + min(_MOST_SCRATCH, weights)
        if resident.state == "waiting" and any(c.leases for c in self.device.budget.caches):
            return True  # asked at every step, and no less true than before
        return resident.alone or need > self.device.budget.unpinned()

    def _load(self, resident: Resident, *, beside_others: bool) -> None:
        began = time.monotonic()

        def report(state: ModelState, done: int, total: int) -> bool:
            nonlocal began
            if state != resident.state:
                began = time.monotonic()
                self._set(resident, state)
            resident.progress = Progress(done, total, time.monotonic() - began)
            busy = self._serve()
            if self.stopping or resident.unload_asked < resident.ticket:
                raise _AbandonedError
            return busy

        resident.error = None
        try:
            report("loading", 0, resident.model.weight_bytes)
            if resident.model.changed():
                raise FileChangedError(f"the files of {resident.model.id} have changed: ask again")
            if self.device is None:
                from mag.engine.loading import Device

                self.device = Device(self._options, self._wake)
            self.device.budget.measure()
            resident.runner, resident.tuner = self.device.load(
                resident.model, resident.waiting, report
            )
            tuned = resident.tuner.progress
        except _AbandonedError:
            self._set(resident, "unloaded")
        except Exception as error:
            if beside_others and isinstance(error, OutOfMemoryError):
                resident.alone = True
                self._set(resident, "waiting")
            else:
                self.fail(resident, error)
        if resident.runner is None:
            self._discard(resident)
            return
        log.info("loaded %s", resident.model.id)
        cache = resident.runner.cache
        resident.footprint = cache.fixed_bytes + cache.bytes_for(0, 1)
        self.measure_reach()
        resident.accounts, resident.tuned, resident.alone = Accounts(cache), tuned, False
        resident.load_asked, resident.progress, resident.used = math.inf, None, time.monotonic()
        self._set(resident, "ready")

    def _set(self, resident: Resident, state: ModelState) -> None:
        self.changed |= state != resident.state
        resident.state = state


def _lacks_room(resident: Resident) -> bool:
    if resident.runner:
        cramped = resident.runner.admission.cramped
        return cramped is not None and cramped.phase == "queued" and not cramped.paused
    return resident.ticket < math.inf and resident.state not in ("loading", "compiling")


def _done_with(resident: Resident, ticket: float) -> bool:
    """Whether a loaded model has served everything that came before a ticket."""
    return resident.runner is not None and not resident.runner.running and resident.ticket > ticket
