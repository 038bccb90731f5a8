"""What the engine does between steps and in idle time: watching memory, building, and tuning."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable

from mag.engine.cache.budget import DeviceBudget
from mag.engine.commands import Tune
from mag.engine.errors import one_line
from mag.engine.lifecycle.managed_model import ManagedModel
from mag.engine.lifecycle.manager import ModelManager
from mag.engine.lifecycle.pressure import watch_memory
from mag.errors import FileChangedError

log = logging.getLogger(__name__)

TUNING_SECONDS = 60.0
_IDLE_ROOM = {False: 1 << 30, True: 256 << 20}  # bytes that trials take, on a GPU and on the host
_MEASURE_SECONDS = 1.0
_QUIET_SECONDS = 0.5  # before idle work, since an agent's next request often follows at once
_REST_SECONDS = 10.0  # without work, after which helpers such as compiler processes go


class IdleTasks:
    """Work that no request waits for, done in slices on the engine's thread."""

    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._measured = self._worked = 0.0
        self._rest_at = math.inf

    def advance(self) -> bool:
        """True if it has more to do at once."""
        now, manager = time.monotonic(), self._manager
        models, idle = manager.models.values(), all(each.runner.idle for each in manager.loaded)
        if now - self._measured >= _MEASURE_SECONDS and manager.loader:
            self._measured = now
            watch_memory(manager, manager.loader.budget, now, idle=idle)
        if not idle or any(managed.ticket < math.inf for managed in models):
            self._worked, self._rest_at = now, now + _REST_SECONDS
            self._pause_tuning()
            return False
        for loaded in manager.loaded:
            manager.changed |= loaded.cache.evictor.trim()
        if any(self._prepare(managed, now) for managed in models):
            self._rest_at = now + _REST_SECONDS
            return False  # it mostly waits for the compiler
        if any(self._tune(managed, now) for managed in models):
            self._rest_at = now + _REST_SECONDS
            return True
        if now >= self._rest_at and manager.loader:  # drafting compiles long after a load
            self._rest_at = math.inf
            self._pause_tuning()
            manager.loader.rest()
        return False

    def release(self) -> None:
        for loaded in self._manager.loaded:
            loaded.evict_unused_since(math.inf)

    def steer_tuning(self, managed: ManagedModel, command: Tune) -> None:
        tuning = managed.tuning
        tuning.enabled = command.action != "stop"
        if tuning.enabled:
            tuning.asked = True
            if command.action == "redo" or command.seconds is not None:
                tuning.seconds = command.seconds or TUNING_SECONDS
        elif managed.loaded:
            managed.loaded.tuner.pause()

    def _pause_tuning(self) -> None:
        for loaded in self._manager.loaded:
            loaded.tuner.pause()

    def _quiet(self, now: float) -> bool:
        return not self._manager.tuning_holds and now - self._worked >= _QUIET_SECONDS

    def _prepare(self, managed: ManagedModel, now: float) -> bool:
        """Make the steps that would later hold up a reply. Asked-for tuning goes first."""
        loaded = managed.loaded
        if not (loaded and managed.state == "ready"):
            return False
        if managed.tuning.asked and managed.tuning.due:
            return False
        if not (self._quiet(now) and _roomy(loaded.shares)):
            return False
        return bool(self._manager.guarded(managed, loaded.runner.prepare))

    def _tune(self, managed: ManagedModel, now: float) -> bool:
        loaded, tuning = managed.loaded, managed.tuning
        if not (loaded and managed.state == "ready" and tuning.due and self._quiet(now)):
            return False
        if tuning.asked:
            managed.used = now  # it must not unload in the middle
        elif not _roomy(loaded.shares):
            return False
        try:
            if tuning.seconds is not None:
                loaded.tuner.restart(tuning.seconds)
            going = loaded.tuner.step()
            tuning.progress, tuning.seconds = loaded.tuner.progress, None
            if going:
                return True
        except FileChangedError as error:  # trials read weights for their reference
            log.warning("tuning %s waits for its next load: %s", managed.model.id, error)
            tuning.enabled = False
        except Exception as error:  # the default kernels still serve
            log.exception("tuning %s failed", managed.model.id)
            self._manager.fault = f"tuning {managed.model.id} failed: {one_line(error)}"
            tuning.enabled = False
        self._manager.changed = True
        for backend, _ in loaded.executor.stages:
            backend.idle()
        return False


def _roomy(devices: Iterable[DeviceBudget]) -> bool:
    return all(each.unused >= _IDLE_ROOM[each.on_host] for each in devices)
