"""An Intel GPU from the sysfs files of i915 and xe, behind the calls that `Nvml` makes."""

import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mag.hardware import sysfs
from mag.hardware.amdgpu import UnsupportedError
from mag.hardware.pci import link_generation

INTEGRATED_ADDRESS = "0000:00:02.0"
_DRIVERS = ("i915", "xe")  # i915 has further hwmon devices for single tiles, as i915_gt0
_ASLEEP = (  # milliseconds: xe's, i915's, and that of an older i915
    "tile0/gt0/gtidle/idle_residency_ms",
    "drm/card*/gt/gt0/rc6_residency_ms",
    "drm/card*/power/rc6_residency_ms",
)
_LEAST_SECONDS = 0.05  # between two readings of a counter, for their difference to mean something


class _Rate:
    """How fast a counter has grown since it was last read."""

    def __init__(self, read: Callable[[], int | None], clock: Callable[[], float]) -> None:
        self._read, self._clock = read, clock
        self._last = clock(), read()
        self._rate: float | None = None

    def __call__(self) -> float | None:
        (then, before), now = self._last, self._clock()
        if now - then >= _LEAST_SECONDS:
            self._last = now, (after := self._read())
            # A counter starts again when it wraps, and when the driver is reloaded.
            if before is None or after is None or after < before:
                self._rate = None
            else:
                self._rate = (after - before) / (now - then)
        return self._rate


class IntelGpu:
    """A stand-in for the pynvml module that answers for one card, whatever handle it is given.

    Load and power are means since the last call, so each reader keeps its own. Neither driver
    tells of the memory in use, and only a discrete card has heat and power sensors.
    """

    NVMLError = UnsupportedError

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        chips = (c for c in folder.glob("hwmon/*") if sysfs.text(c / "name") in _DRIVERS)
        self._chip = next(chips, folder / "hwmon")
        # In xe, channel 1 is the card and 2 its package. A card may have either alone.
        self._microwatts = _Rate(lambda: sysfs.first(self._chip, "energy[12]_input"), clock)
        self._asleep = _Rate(lambda: sysfs.first(folder, *_ASLEEP), clock)
        # An Arc card is a switch with the GPU behind it, whose inner links claim PCIe 1 x1.
        inner = sysfs.integer(folder / "max_link_width") == 1
        port = folder.resolve().parents[1] if inner else folder
        self._calls: dict[str, Any] = {
            "nvmlInit": lambda: None,
            "nvmlDeviceGetUtilizationRates": lambda _: self._load(),
            "nvmlDeviceGetTemperature": lambda *_: _milli(
                sysfs.first(self._chip, "temp[12]_input")
            ),
            "nvmlDeviceGetPowerUsage": lambda _: _milli(self._microwatts()),
            "nvmlDeviceGetEnforcedPowerLimit": lambda _: _milli(self._power_limit()),
            "nvmlDeviceGetMaxPcieLinkGeneration": lambda _: link_generation(port),
            "nvmlDeviceGetMaxPcieLinkWidth": lambda _: sysfs.integer(port / "max_link_width"),
        }

    def __getattr__(self, name: str) -> Any:
        return self._calls.get(name)

    def _load(self) -> SimpleNamespace | None:
        """The time that it was awake, which is a little more than it was busy."""
        asleep = self._asleep()
        return None if asleep is None else SimpleNamespace(gpu=max(0.0, 100 - asleep / 10))

    def _power_limit(self) -> int | None:
        """The sustained one, or else the rated one. A limit that is switched off reads 0."""
        names = (f"power{channel}_{kind}" for kind in ("max", "rated_max") for channel in (1, 2))
        return next(filter(None, (sysfs.integer(self._chip / name) for name in names)), None)


def _milli(value: float | None) -> float | None:
    return None if value is None else value / 1000
