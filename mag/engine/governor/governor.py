"""Ties limits, sensors, loops and pacer together. Sensors are read on a thread of their own."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mag.engine.governor.limits import recall, remember
from mag.engine.governor.loops import LEAST_SHARE, Controller, SensorSample, smoothed
from mag.engine.governor.pacer import Pacer
from mag.engine.status.governor import EnergyReading, GovernorStatus, Limits, Name
from mag.engine.status.snapshot import Snapshot
from mag.hardware.gauge import Gauge, open_gauge

log = logging.getLogger(__name__)

_LOOP_SECONDS, _WATCH_SECONDS = 0.25, 1.0  # between readings, with a target and without
_SHOWN_SMOOTHING = 1.5  # seconds
_STOP_SECONDS = 5.0


class Governor:
    """Keeps the limits, and sets the share of the time that the engine may work."""

    def __init__(self, memory: int | None, file: Path | None) -> None:
        """`file` remembers the limits. `memory`, if given, comes before the remembered cap."""
        self.limits = Limits(**recall(file)) if file else Limits()
        if memory is not None:
            self.limits = replace(self.limits, memory=memory)
        self.pacer = Pacer(time.monotonic())
        self.energy: EnergyReading | None = None  # None while there is no power sensor to read
        self._file, self._controller = file, Controller()
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._measured = GovernorStatus()
        self._sensed: set[Name] | None = None  # None until there is a device
        self._held_at = -_WATCH_SECONDS  # when the engine was last seen to have rested
        self._rested = 0.0
        self._token_rate: float | None = None
        self._steer()

    def set(self, changes: Mapping[str, Any]) -> None:
        """From any thread. `changes` come from `limits.parse`."""
        with self._lock:
            self.limits = replace(self.limits, **changes)
            self._steer()
            for name, value in changes.items():
                log.info("the %s limit is %s", name, "off" if value is None else f"{value:.15g}")
            if self._file:
                try:
                    remember(self._file, changes)
                except OSError as error:
                    log.warning("the limits hold, but cannot be remembered: %s", error)

    def status(self) -> GovernorStatus:
        """Under the board's lock."""
        limits, now = self.limits, time.monotonic()
        name, share = self._controller.least(limits)
        if self.pacer.rested > self._rested:
            self._rested, self._held_at = self.pacer.rested, now
        held = share < 1 and (self.pacer.resting or now - self._held_at < _WATCH_SECONDS)
        targets: tuple[Name, ...] = () if self._sensed is None else ("temperature", "power")
        return replace(
            self._measured,
            share=share,
            holding=name if held else None,
            unreachable=held and name != "compute" and share <= LEAST_SHARE,
            blind=tuple(n for n in targets if getattr(limits, n) and n not in (self._sensed or ())),
        )

    def start(self, snapshot: Callable[[], Snapshot]) -> None:
        self._thread = threading.Thread(None, self._watch, "mag-gauge", [snapshot], daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Waits for a reading that is under way, unless the sensor hangs."""
        self._stopped.set()
        if self._thread:
            self._thread.join(_STOP_SECONDS)

    def _steer(self) -> None:
        self.pacer.share = self._controller.least(self.limits)[1]

    def _watch(self, snapshot: Callable[[], Snapshot]) -> None:
        gauge: Gauge | None = None
        then, wanted = time.monotonic(), 0.0
        while not self._stopped.wait(_LOOP_SECONDS):
            seen, now, limits = snapshot(), time.monotonic(), self.limits
            closed = limits.power or limits.temperature
            if not seen.device or not (closed or now - then >= _WATCH_SECONDS):
                continue
            gauge = gauge or open_gauge(seen.device)
            before, wanted = wanted, self.pacer.worked + self.pacer.rested
            demand = min(1.0, (wanted - before) / (now - then))
            sample = SensorSample(
                now - then, gauge.celsius(), gauge.watts(), demand, gauge.pressure()
            )
            then = now
            self._count_energy(sample, now)
            with self._lock:
                self._controller.update(self.limits, sample)
                self._steer()
            self._record(sample, seen.tokens_per_second)

    def _count_energy(self, sample: SensorSample, now: float) -> None:
        if sample.watts is None:
            self.energy = None
        else:
            joules = self.energy.joules + sample.watts * sample.seconds if self.energy else 0.0
            self.energy = EnergyReading(now, joules)

    def _record(self, sample: SensorSample, token_rate: float) -> None:
        readings: dict[Name, float | None] = {"temperature": sample.heat(0), "power": sample.watts}
        self._sensed = {name for name, reading in readings.items() if reading is not None}
        watts = joules = None
        if sample.watts is not None:
            watts = smoothed(self._measured.watts, sample.watts, sample.seconds, _SHOWN_SMOOTHING)
        rate = self._token_rate = (
            smoothed(self._token_rate, token_rate, sample.seconds, _SHOWN_SMOOTHING)
            if token_rate
            else None
        )
        if watts is not None and rate:
            joules = watts / rate
        self._measured = GovernorStatus(
            celsius=sample.celsius, watts=watts, joules_per_token=joules
        )
