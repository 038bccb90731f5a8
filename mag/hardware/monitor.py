"""The machine and its latest readings, for any number of readers."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mag.hardware import sysfs
from mag.hardware.disk import describe_disk
from mag.hardware.machine import Machine, describe
from mag.hardware.sensors import Readings, Sensors

_SENSOR_SECONDS, _DISK_SECONDS = 0.9, 10.0  # a reader at 2 Hz gets a new sample every second
_OLD_SECONDS, _MOMENT_SECONDS = 20.0, 0.1


class Monitor:
    """The machine and its latest readings. It touches nothing until the first `read`."""

    def __init__(self, machine: Callable[[], Machine] = describe, *, fresh: bool = False) -> None:
        """`fresh` spends a moment on a new mean of load and power, where the last is old."""
        self._describe, self._fresh = machine, fresh
        self._lock = threading.Lock()
        self._known: tuple[Machine, Sensors] | None = None
        self._readings = Readings()
        self._sampled = self._surveyed = -float("inf")
        self._models: Path | None = None

    def read(self, models: Path | None) -> tuple[Machine, Readings]:
        """`models` is a folder on the disk to describe."""
        with self._lock:
            machine = self._known[0] if self._known else self._describe()
            sensors = self._known[1] if self._known else Sensors(sysfs.ROOT, gpus=machine.gpus)
            if self._fresh and time.monotonic() - self._sampled >= _OLD_SECONDS:
                sensors.sample()
                time.sleep(_MOMENT_SECONDS)
            now = time.monotonic()
            if now - self._sampled >= _SENSOR_SECONDS:
                self._readings, self._sampled = sensors.sample(), now
            if models and (models != self._models or now - self._surveyed >= _DISK_SECONDS):
                machine = replace(machine, disk=describe_disk(models))
                self._models, self._surveyed = models, now
            self._known = machine, sensors
            return machine, self._readings
