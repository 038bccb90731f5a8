"""Ties limits, sensors, loops and pacer together. Sensors are read on a thread of their own."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mag.engine.governor.device import SHOWN_SMOOTHING, GovernedDevice
from mag.engine.governor.limits import LimitTable, recall, remember
from mag.engine.governor.loops import SensorSample, smoothed
from mag.engine.governor.pacer import Pacer
from mag.engine.status.governor import LIMIT_UNITS, EnergyReading, GovernorStatus, Limits
from mag.engine.status.merge import combined, total
from mag.engine.status.snapshot import Snapshot
from mag.hardware.gauge import Gauge
from mag.kernels.backends.select import HOST, open_gauge, unlabelled

log = logging.getLogger(__name__)

_LOOP_SECONDS, _WATCH_SECONDS = 0.25, 1.0  # between readings, with a target and without
_STOP_SECONDS = 5.0


def _with_unit(name: str, value: float | None) -> str:
    if value is None:
        return "off"
    if name == "memory":
        return f"{value / (1 << 20):,.0f} MiB"
    return f"{value:g}{LIMIT_UNITS[name]}"


class Governor:
    """Keeps the limits, and sets the share of the time that the engine may work.

    A step passes through all of a model's devices, so the strictest of them paces the engine.
    """

    def __init__(self, memory: int | None, file: Path | None) -> None:
        """`file` remembers the limits. `memory`, if given, comes before the remembered cap."""
        self.table = recall(file) if file else LimitTable()
        if memory is not None:
            self.table = self.table.within(memory)
        self.pacer = Pacer(time.monotonic())
        self.energy: EnergyReading | None = None  # None while there is no power sensor to read
        self._file = file
        self._devices: dict[str, GovernedDevice] = {}  # by label; replaced, and never changed
        self._lock, self._setting = threading.Lock(), threading.Lock()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._held_at = -_WATCH_SECONDS  # when the engine was last seen to have rested
        self._rested = 0.0
        self._token_rate: float | None = None
        self._steer()

    @property
    def limits(self) -> Limits:
        """The common ones."""
        return self.table.of()

    def set(self, changes: Mapping[str, Any], device: str | None = None) -> None:
        """From any thread. `changes` come from `limits.parse`."""
        with self._setting:  # the engine's thread takes the other lock, and waits for no disk
            with self._lock:
                self.table = self.table.changed(changes, device)
                self._steer()
            for name, value in changes.items():
                whose = f" of {device}" if device else ""
                log.info("the %s limit%s is %s", name, whose, _with_unit(name, value))
            if self._file:
                try:
                    remember(self._file, changes, device)
                except OSError as error:
                    log.warning("the limits hold, but cannot be remembered: %s", error)

    def follow(self, labels: Sequence[str]) -> None:
        """Govern these devices from now on."""
        if list(labels) != list(self._devices):
            with self._lock:
                self._devices = {n: self._devices.get(n) or GovernedDevice() for n in labels}
                self._steer()

    def status(self) -> tuple[GovernorStatus, dict[str, GovernorStatus]]:
        """That of the engine, and that of each device. Under the registry's lock."""
        pacer, now = self.pacer, time.monotonic()
        if pacer.rested > self._rested:
            self._rested, self._held_at = pacer.rested, now
        held = pacer.resting or now - self._held_at < _WATCH_SECONDS
        with self._lock:
            each = {
                label: device.status(self.table.of(label), pacer.share if held else None)
                for label, device in self._devices.items()
            }
        return (combined(each.items()) if each else GovernorStatus(pacer.share)), each

    def start(self, snapshot: Callable[[], Snapshot]) -> None:
        self._thread = threading.Thread(None, self._watch, "mag-gauge", [snapshot], daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Waits for a reading that is under way, unless the sensor hangs."""
        self._stopped.set()
        if self._thread:
            self._thread.join(_STOP_SECONDS)

    def _steer(self) -> None:
        shares = (d.controller.least(self.table.of(n))[1] for n, d in self._devices.items())
        self.pacer.share = min(shares, default=self.limits.compute / 100)

    def _watch(self, snapshot: Callable[[], Snapshot]) -> None:
        gauges: dict[str, Gauge] = {}  # logical devices share that of their hardware
        then, wanted = time.monotonic(), 0.0
        while not self._stopped.wait(_LOOP_SECONDS):
            seen, now, devices = snapshot(), time.monotonic(), self._devices
            closed = any(each.power or each.temperature for each in map(self.table.of, devices))
            if not devices or not (closed or now - then >= _WATCH_SECONDS):
                continue
            names = dict.fromkeys(map(unlabelled, devices))
            gauges = {name: gauges.get(name) or open_gauge(name) for name in names}
            before, wanted = wanted, self.pacer.worked + self.pacer.rested
            seconds, then = now - then, now
            demand = min(1.0, (wanted - before) / seconds)
            samples = {
                name: SensorSample(seconds, g.celsius(), g.watts(), demand, g.pressure())
                for name, g in gauges.items()
            }
            draws = {name: sample.watts for name, sample in samples.items()}
            if any(g.with_cpu and draws[name] is not None for name, g in gauges.items()):
                draws.pop(HOST, None)
            self._count_energy(total(draws.values()), seconds, now)
            rate = seen.tokens_per_second
            self._token_rate = (
                smoothed(self._token_rate, rate, seconds, SHOWN_SMOOTHING) if rate else None
            )
            with self._lock:
                for label, device in devices.items():
                    sample, counted = samples[name := unlabelled(label)], name in draws
                    device.update(self.table.of(label), sample, self._token_rate, counted)
                self._steer()

    def _count_energy(self, watts: float | None, seconds: float, now: float) -> None:
        if watts is None:
            self.energy = None
        else:
            joules = self.energy.joules + watts * seconds if self.energy else 0.0
            self.energy = EnergyReading(now, joules)
