"""What the engine does between steps and in idle time: watching memory, building, and tuning."""

from __future__ import annotations

import logging
import math
import time

from mag.engine.cache.budget import MemoryBudget
from mag.engine.commands import Tune
from mag.engine.errors import one_line
from mag.engine.lifecycle.manager import ManagedModel, ModelManager
from mag.engine.reporting.publisher import StatusPublisher
from mag.errors import FileChangedError

log = logging.getLogger(__name__)

TUNING_SECONDS = 60.0
_IDLE_ROOM = {False: 1 << 30, True: 256 << 20}  # bytes that trials take, on a GPU and on the host
_MEASURE_SECONDS = 1.0
_QUIET_SECONDS = 0.5  # before idle work, since an agent's next request often follows at once
_REST_SECONDS = 10.0  # without work, after which helpers such as compiler processes go
_STALE_SECONDS = 600.0  # after which an unused prefix leaves the device, if it has a place to go


class IdleTasks:
    def __init__(self, manager: ModelManager, publisher: StatusPublisher) -> None:
        self._manager, self._publisher = manager, publisher
        self._measured = self._worked = 0.0
        self._rest_at = math.inf

    def advance(self) -> bool:
        """True if it has more to do at once."""
        now = time.monotonic()
        runners = [r.runner for r in self._manager.models.values() if r.runner]
        idle = all(runner.idle for runner in runners)
        if now - self._measured >= _MEASURE_SECONDS and self._manager.device:
            self._measured = now
            self._watch_memory(now, idle=idle)
        if not idle or any(r.ticket < math.inf for r in self._manager.models.values()):
            self._worked, self._rest_at = now, now + _REST_SECONDS
            self._pause_tuning()
            return False
        for runner in runners:
            self._manager.changed |= runner.cache.trim()
        if any(self._prepare(managed, now) for managed in self._manager.models.values()):
            self._rest_at = now + _REST_SECONDS
            return False  # it mostly waits for the compiler
        if any(self._tune(managed, now) for managed in self._manager.models.values()):
            self._rest_at = now + _REST_SECONDS
            return True
        if now >= self._rest_at and self._manager.device:  # drafting compiles long after a load
            self._rest_at = math.inf
            self._pause_tuning()
            self._manager.device.rest()
        return False

    def release(self) -> None:
        for managed in self._manager.models.values():
            if managed.runner:
                managed.runner.cache.evict_unused_since(math.inf)

    def steer_tuning(self, managed: ManagedModel, command: Tune) -> None:
        managed.tuning = command.action != "stop"
        if managed.tuning:
            managed.tuning_asked = True
            if command.action == "redo" or command.seconds is not None:
                managed.tuning_seconds = command.seconds or TUNING_SECONDS
        elif managed.tuner:
            managed.tuner.pause()

    def _pause_tuning(self) -> None:
        for managed in self._manager.models.values():
            if managed.tuner:
                managed.tuner.pause()

    def _watch_memory(self, now: float, *, idle: bool) -> None:
        assert self._manager.device
        budget = self._manager.device.budget
        budget.measure(overhead=idle)
        runners = [r.runner for r in self._manager.models.values() if r.runner]
        self._manager.measure_reach()
        self._manager.look_again()
        if not budget.make_room():
            self._preempt(budget)
        for runner in runners:
            cache = runner.cache
            cache.tiers.trim_ram()
            if not any(seq.phase == "prefill" for seq in runner.running):  # these take a while
                if cache.tiers.has_lower and not runner.running:
                    cache.evict_unused_since(now - _STALE_SECONDS)
                cache.trim()
                cache.tree.sweep()
        budget.spend_spare()
        for managed in self._manager.models.values():
            shards = managed.runner.executor.shards if managed.runner else ()
            counts = [shard.spill.counts() for shard in shards if shard.spill]
            asked = sum(map(sum, counts))
            managed.expert_hits = sum(hits for hits, _ in counts) / asked if asked else None

    def _preempt(self, budget: MemoryBudget) -> None:
        """Pause one session to free the reserve, and as many as it takes to keep the limit.

        A model's last session is paused only where the unload of another can make room for it.
        """
        for spared in (1, 0) if len(budget.caches) > 1 else (1,):
            for managed in self._manager.models.values():
                runner = managed.runner
                while managed.state == "ready" and runner and runner.running[spared:]:
                    if not spared and budget.held <= budget.limit:
                        return
                    try:
                        runner.preempt()
                    except Exception as error:  # it waits for queued steps, and meets their faults
                        self._publisher.error = self._manager.fail(managed, error)
                    budget.make_room()
                    if budget.held <= budget.limit:
                        return

    def _quiet(self, now: float) -> bool:
        return not self._publisher.tuning_holds and now - self._worked >= _QUIET_SECONDS

    def _prepare(self, managed: ManagedModel, now: float) -> bool:
        """Make drafting's steps where that would hold up a reply. Asked-for tuning goes first."""
        runner, device = managed.runner, self._manager.device
        if not (runner and device and device.backend.slow_builds and managed.state == "ready"):
            return False
        if managed.tuning_asked and _has_to_tune(managed):
            return False
        try:
            return self._quiet(now) and _roomy(device.budget) and runner.speculator.prepare()
        except Exception as error:
            self._publisher.error = self._manager.fail(managed, error)
        return False

    def _tune(self, managed: ManagedModel, now: float) -> bool:
        tuner, device = managed.tuner, self._manager.device
        if not (tuner and device and managed.state == "ready"):
            return False
        if not (_has_to_tune(managed) and self._quiet(now)):
            return False
        if managed.tuning_asked:
            managed.used = now  # it must not unload in the middle
        elif not _roomy(device.budget):
            return False
        try:
            if managed.tuning_seconds is not None:
                tuner.restart(managed.tuning_seconds)
            going = tuner.step()
            managed.tuned, managed.tuning_seconds = tuner.progress, None
            if going:
                return True
        except FileChangedError as error:  # trials read weights for their reference
            log.warning("tuning %s waits for its next load: %s", managed.model.id, error)
            managed.tuning = False
        except Exception as error:  # the default kernels still serve
            log.exception("tuning %s failed", managed.model.id)
            self._publisher.error = f"tuning {managed.model.id} failed: {one_line(error)}"
            managed.tuning = False
        self._manager.changed = True
        device.backend.idle()
        return False


def _has_to_tune(managed: ManagedModel) -> bool:
    done = managed.tuning_seconds is None and managed.tuned and managed.tuned.state == "done"
    return managed.tuning and not done


def _roomy(budget: MemoryBudget) -> bool:
    return budget.limit - budget.held >= _IDLE_ROOM[budget.on_host]
