"""Starts replicas as load calls for them or as many as were asked for, and stops idle ones."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakSet

from mag.engine import ModelSpec, Snapshot
from mag.engine.commands import Load
from mag.engine.status.snapshot import MemoryStatus
from mag.errors import cause_of
from mag.replicas.dispatch import Dispatcher
from mag.replicas.places import ReplicaPlace
from mag.replicas.process import ReplicaProcess
from mag.replicas.sharing import SharingEngine

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
CROWD = 2.0  # requests for each replica, on average, above which another starts
LOAD_SECONDS = 5.0  # over which that average is taken
IDLE_SECONDS = 120.0  # without a request, after which a replica gives its GPU back
_SILENT_TICKS = 480  # after which a process is taken to hang. A suspended server counts none
_STEADY_SECONDS = 60.0  # after which a replica's earlier failures are forgotten
_LONGEST_DELAY = 300.0
_SESSION_ROOM = 2 << 30  # bytes beside the model, or half of what the first GPU has for sessions
_ACTIVE = ("queued", "prefill", "decode")


@dataclass(eq=False)
class _Slot:
    """A place, and the replica that is there."""

    place: ReplicaPlace
    child: ReplicaProcess | None = None
    started: float = 0.0
    used: float = 0.0
    heard: int = 0
    silent_ticks: int = 0
    stopped: bool = False  # its end was asked for
    failures: int = 0  # in a row
    retry_at: float = 0.0


class Scaler:
    """Decides which replicas run. One thread at a time may use it."""

    def __init__(
        self,
        first: SharingEngine,
        dispatcher: Dispatcher,
        places: list[ReplicaPlace],
        spawn: Callable[[ReplicaPlace, ModelSpec], ReplicaProcess],
        *,
        fixed: bool,
    ) -> None:
        """`places` are those beside the first engine's. `fixed`: all are filled, at any load."""
        self._first, self._dispatcher, self._spawn, self._fixed = first, dispatcher, spawn, fixed
        self._slots = [_Slot(place) for place in places]
        self._loads: dict[ModelSpec, float] = {}
        self._unloading: WeakSet[ModelSpec] = WeakSet()

    @property
    def settled(self) -> bool:
        """Whether each of a fixed count of replicas is ready, or has failed."""
        if not (self._fixed and self._resident()):
            return True
        return all(slot.failures or (slot.child and slot.child.ready) for slot in self._slots)

    def unload(self, models: list[ModelSpec]) -> None:
        """Their replicas end with their replies, and none starts until they are asked for."""
        self._unloading.update(models)
        for slot in self._slots:
            if slot.child and slot.child.model in models:
                slot.child.draining = slot.stopped = True

    def wanted(self, model: ModelSpec) -> None:
        """Any thread may say so."""
        self._unloading.discard(model)

    def running(self) -> list[ReplicaProcess]:
        """With those that are still ending."""
        return [slot.child for slot in self._slots if slot.child]

    def tick(self, now: float) -> None:
        self._measure()
        for slot in self._slots:
            if slot.child:
                self._watch(slot, slot.child, now)
        resident = self._resident()
        for slot in self._vacant(now) if self._fixed and resident else ():
            self._start(slot, resident[0], now)
        for model in filter(self._crowded, self._loads):
            chat = (each for each in self._first.snapshot.models if each.task == "generate")
            if all(each.state == "unloaded" for each in chat):  # while another replica went on
                self._first.command(Load(model.id, default=False))
            elif model in resident and (roomy := self._roomy(now)):
                self._start(roomy, model, now)

    def needs_all_devices(self) -> bool:
        """Whether a served model is, or will be, too large for the first device."""
        snapshot = self._first.snapshot
        room = _first_device(snapshot).limit or math.inf
        whole = {child.model.id for child in self.running()}
        whole.update(status.id for status in snapshot.models if status.state == "ready")
        return not self._fixed and any(
            status.layout or (status.id not in whole and status.weight_bytes + _SESSION_ROOM > room)
            for status in snapshot.models
        )

    def _resident(self) -> list[ModelSpec]:
        """The chat models that the first engine has whole on its device, the default first."""
        snapshot = self._first.snapshot
        hosts = dict.fromkeys(model.host for model in self._first.models("generate"))
        return [
            model
            for model in hosts
            if (status := snapshot.model(model.id))
            and status.state == "ready"
            and not (status.layout or model in self._unloading)
        ]

    def _measure(self) -> None:
        snapshots = [self._first.snapshot, *(child.snapshot for child in self._dispatcher.children)]
        active = [
            s.model for snapshot in snapshots for s in snapshot.sessions if s.state in _ACTIVE
        ]
        loads = {}
        for model in {model.host for model in self._first.models("generate")}:
            count = sum(active.count(each.id) for each in (model, *model.variants))
            before = self._loads.get(model, 0.0)
            loads[model] = before + (count - before) * TICK_SECONDS / LOAD_SECONDS
        self._loads = loads

    def _crowded(self, model: ModelSpec) -> bool:
        children = sum(c.model is model and not c.draining for c in self._dispatcher.children)
        count = children + (model in self._resident())
        return count > 0 and self._loads[model] > CROWD * count and model not in self._unloading

    def _vacant(self, now: float) -> list[_Slot]:
        return [slot for slot in self._slots if not slot.child and now >= slot.retry_at]

    def _roomy(self, now: float) -> _Slot | None:
        """Where the driver does not tell what is free, the load itself finds out."""
        if self.needs_all_devices():
            return None
        memory = _first_device(self._first.snapshot)
        fixed = memory.weights + memory.scratch + memory.overhead
        need = fixed + min(_SESSION_ROOM, max(0, memory.limit - fixed) // 2)
        for slot in self._vacant(now):
            if (free := slot.place.free_bytes()) is None or free >= need:
                return slot
        return None

    def _start(self, slot: _Slot, model: ModelSpec, now: float) -> None:
        log.info("a replica of %s starts on %s", model.id, slot.place.label)
        slot.started = slot.used = now
        slot.silent_ticks, slot.stopped = 0, False
        try:
            slot.child = self._spawn(slot.place, model)
        except OSError as error:
            self._failed(slot, cause_of(error), now)

    def _watch(self, slot: _Slot, child: ReplicaProcess, now: float) -> None:
        if child.exited.is_set():
            slot.child = None
            if not slot.stopped:
                if child.snapshot.totals.requests and now - slot.started > _STEADY_SECONDS:
                    slot.failures = 0
                self._failed(slot, child.fault or "its process has ended", now)
            return
        slot.silent_ticks = slot.silent_ticks + 1 if child.heard == slot.heard else 0
        slot.heard = child.heard
        if slot.silent_ticks > _SILENT_TICKS:
            child.kill()
        if child.fault:
            child.draining = True
        elif not child.draining and self._unwanted(slot, child, now):
            log.info("the replica of %s on %s stops", child.model.id, slot.place.label)
            child.draining = slot.stopped = True
        if self._dispatcher.busy(child):
            slot.used = now
        elif child.draining:
            child.stop()
        elif not child.ready or any(s.state == "paused" for s in child.snapshot.sessions):
            slot.used = now

    def _unwanted(self, slot: _Slot, child: ReplicaProcess, now: float) -> bool:
        model, idle = child.model, now - slot.used
        if model not in self._loads or self.needs_all_devices():  # no longer served, as it was
            return True
        if not self._fixed:
            return idle > min(IDLE_SECONDS, model.options.idle or math.inf)
        followed = self._resident()[:1]
        if followed and followed != [model]:
            return idle > IDLE_SECONDS
        return not followed and idle > (model.options.idle or IDLE_SECONDS)

    def _failed(self, slot: _Slot, cause: str, now: float) -> None:
        slot.failures += 1
        delay = min(4.0 ** min(slot.failures - 1, 8), _LONGEST_DELAY)
        slot.retry_at = now + delay
        label = slot.place.label
        log.warning("the replica on %s has failed (%s): next try in %d s", label, cause, delay)


def _first_device(snapshot: Snapshot) -> MemoryStatus:
    return snapshot.devices[0].memory if snapshot.devices else snapshot.memory
