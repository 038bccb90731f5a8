"""What the engine does between steps and in idle time: watching memory, building, and tuning."""

from __future__ import annotations

import logging
import math
import time

from mag.engine.board import Board
from mag.engine.budget import Budget
from mag.engine.commands import Tune
from mag.engine.errors import one_line
from mag.engine.residency import Residency, Resident
from mag.errors import FileChangedError

log = logging.getLogger(__name__)

TUNING_SECONDS = 60.0
_IDLE_ROOM = {False: 1 << 30, True: 256 << 20}  # bytes that trials take, on a GPU and on the host
_MEASURE_SECONDS = 1.0
_QUIET_SECONDS = 0.5  # before idle work, since an agent's next request often follows at once
_REST_SECONDS = 10.0  # without work, after which helpers such as compiler processes go
_STALE_SECONDS = 600.0  # after which an unused prefix leaves the device, if it has a place to go


class Upkeep:
    def __init__(self, residency: Residency, board: Board) -> None:
        self._residency, self._board = residency, board
        self._measured = self._worked = 0.0
        self._rest_at = math.inf

    def advance(self) -> bool:
        """True if it has more to do at once."""
        now = time.monotonic()
        runners = [r.runner for r in self._residency.residents.values() if r.runner]
        idle = all(runner.idle for runner in runners)
        if now - self._measured >= _MEASURE_SECONDS and self._residency.device:
            self._measured = now
            self._watch_memory(now, idle=idle)
        if not idle or any(r.ticket < math.inf for r in self._residency.residents.values()):
            self._worked, self._rest_at = now, now + _REST_SECONDS
            self._pause_tuning()
            return False
        for runner in runners:
            self._residency.changed |= runner.cache.trim()
        if any(self._prepare(resident, now) for resident in self._residency.residents.values()):
            self._rest_at = now + _REST_SECONDS
            return False  # it mostly waits for the compiler
        if any(self._tune(resident, now) for resident in self._residency.residents.values()):
            self._rest_at = now + _REST_SECONDS
            return True
        if now >= self._rest_at and self._residency.device:  # drafting compiles long after a load
            self._rest_at = math.inf
            self._pause_tuning()
            self._residency.device.rest()
        return False

    def release(self) -> None:
        for resident in self._residency.residents.values():
            if resident.runner:
                resident.runner.cache.evict_unused_since(math.inf)

    def steer_tuning(self, resident: Resident, command: Tune) -> None:
        resident.tuning = command.action != "stop"
        if resident.tuning:
            resident.tuning_asked = True
            if command.action == "redo" or command.seconds is not None:
                resident.tuning_seconds = command.seconds or TUNING_SECONDS
        elif resident.tuner:
            resident.tuner.pause()

    def _pause_tuning(self) -> None:
        for resident in self._residency.residents.values():
            if resident.tuner:
                resident.tuner.pause()

    def _watch_memory(self, now: float, *, idle: bool) -> None:
        assert self._residency.device
        budget = self._residency.device.budget
        budget.measure(overhead=idle)
        runners = [r.runner for r in self._residency.residents.values() if r.runner]
        self._residency.measure_reach()
        self._residency.look_again()
        if not budget.make_room():
            self._shed(budget)
        for runner in runners:
            cache = runner.cache
            cache.tiers.trim_ram()
            if not any(job.phase == "prefill" for job in runner.running):  # these take a while
                if cache.tiers.has_lower and not runner.running:
                    cache.evict_unused_since(now - _STALE_SECONDS)
                cache.trim()
                cache.tree.sweep()
        budget.spend_spare()
        for resident in self._residency.residents.values():
            shards = resident.runner.executor.shards if resident.runner else ()
            counts = [shard.spill.counts() for shard in shards if shard.spill]
            asked = sum(map(sum, counts))
            resident.expert_hits = sum(hits for hits, _ in counts) / asked if asked else None

    def _shed(self, budget: Budget) -> None:
        """Pause one session to free the reserve, and as many as it takes to keep the limit.

        A model's last session is paused only where the unload of another can make room for it.
        """
        for spared in (1, 0) if len(budget.caches) > 1 else (1,):
            for resident in self._residency.residents.values():
                runner = resident.runner
                while resident.state == "ready" and runner and runner.running[spared:]:
                    if not spared and budget.held <= budget.limit:
                        return
                    try:
                        runner.shed()
                    except Exception as error:  # it waits for queued steps, and meets their faults
                        self._board.error = self._residency.fail(resident, error)
                    budget.make_room()
                    if budget.held <= budget.limit:
                        return

    def _quiet(self, now: float) -> bool:
        return not self._board.tuning_holds and now - self._worked >= _QUIET_SECONDS

    def _prepare(self, resident: Resident, now: float) -> bool:
        """Make drafting's steps where that would hold up a reply. Asked-for tuning goes first."""
        runner, device = resident.runner, self._residency.device
        if not (runner and device and device.backend.slow_builds and resident.state == "ready"):
            return False
        if resident.tuning_asked and _has_to_tune(resident):
            return False
        try:
            return self._quiet(now) and _roomy(device.budget) and runner.speculator.prepare()
        except Exception as error:
            self._board.error = self._residency.fail(resident, error)
        return False

    def _tune(self, resident: Resident, now: float) -> bool:
        tuner, device = resident.tuner, self._residency.device
        if not (tuner and device and resident.state == "ready"):
            return False
        if not (_has_to_tune(resident) and self._quiet(now)):
            return False
        if resident.tuning_asked:
            resident.used = now  # it must not unload in the middle
        elif not _roomy(device.budget):
            return False
        try:
            if resident.tuning_seconds is not None:
                tuner.restart(resident.tuning_seconds)
            going = tuner.step()
            resident.tuned, resident.tuning_seconds = tuner.progress, None
            if going:
                return True
        except FileChangedError as error:  # trials read weights for their reference
            log.warning("tuning %s waits for its next load: %s", resident.model.id, error)
            resident.tuning = False
        except Exception as error:  # the default kernels still serve
            log.exception("tuning %s failed", resident.model.id)
            self._board.error = f"tuning {resident.model.id} failed: {one_line(error)}"
            resident.tuning = False
        self._residency.changed = True
        device.backend.idle()
        return False


def _has_to_tune(resident: Resident) -> bool:
    done = resident.tuning_seconds is None and resident.tuned and resident.tuned.state == "done"
    return resident.tuning and not done


def _roomy(budget: Budget) -> bool:
    return budget.limit - budget.held >= _IDLE_ROOM[budget.on_host]
