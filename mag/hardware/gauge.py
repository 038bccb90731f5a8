"""Heat and power of one compute device, cheap enough to read several times a second."""

import ctypes
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mag.hardware import sysfs
from mag.hardware.gpu import Gpu, visible_handles, watts
from mag.hardware.nvml import Nvml, system_nvml
from mag.hardware.sysfs import ROOT
from mag.hardware.vendors import locate
from mag.system import host

_CPU_THERMOMETERS = {"coretemp", "k10temp", "zenpower", "cpu_thermal"}
_PRESSURE = b"com.apple.system.thermalpressurelevel"
_GPU_CORE_SENSOR = 0  # NVML_TEMPERATURE_GPU

Clock = Callable[[], float]


class Gauge:
    """A device's heat and power sensors. This base has none."""

    with_cpu = False  # whether it is a GPU whose draw includes the CPU's

    def celsius(self) -> float | None:
        return None

    def watts(self) -> float | None:
        """The mean since the last call, where the device counts energy."""
        return None

    def pressure(self) -> int | None:
        """Where there are no degrees: 0 if the device is cool, and up to 4 as it overheats."""
        return None


class MacGauge(Gauge):
    """The thermal pressure that macOS announces, which needs no root."""

    def __init__(self, system: Any = None) -> None:
        self._system, self._token = system or ctypes.CDLL(None), ctypes.c_int()
        self._failed = self._system.notify_register_check(_PRESSURE, ctypes.pointer(self._token))

    def pressure(self) -> int | None:
        state = ctypes.c_uint64()
        failed = self._failed or self._system.notify_get_state(self._token, ctypes.pointer(state))
        return None if failed else state.value


class CpuGauge(Gauge):
    """The `Gauge` of a CPU on Linux, through hwmon and RAPL."""

    def __init__(self, root: Path = ROOT, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._thermometers = [
            sensor
            for chip in (root / "sys/class/hwmon").glob("hwmon*")
            if sysfs.text(chip / "name") in _CPU_THERMOMETERS
            for sensor in chip.glob("temp*_input")
        ]
        self._packages = [  # subzones and the platform zone would count the same joules again
            zone
            for zone in sysfs.numbered(root / "sys/class/powercap", "intel-rapl:").values()
            if (sysfs.text(zone / "name") or "").startswith("package")
        ]
        self._energy = self._read_energy()

    def celsius(self) -> float | None:
        heat = [value for path in self._thermometers if (value := sysfs.integer(path)) is not None]
        return max(heat) / 1000 if heat else None

    def watts(self) -> float | None:
        (then, before), (now, after) = self._energy, self._read_energy()
        self._energy = now, after
        if not after or now <= then:
            return None
        microjoules = 0
        for zone, old, new in zip(self._packages, before, after, strict=True):
            if old is None or new is None:  # most kernels show these counters to root alone
                return None
            wrap = sysfs.integer(zone / "max_energy_range_uj") or 0
            microjoules += max(0, new - old + (wrap if new < old else 0))
        return microjoules / 1e6 / (now - then)

    def _read_energy(self) -> tuple[float, list[int | None]]:
        return self._clock(), [sysfs.integer(zone / "energy_uj") for zone in self._packages]


class GpuGauge(Gauge):
    """The `Gauge` of a GPU, through NVML."""

    def __init__(self, nvml: Nvml, card: object, clock: Clock = time.monotonic) -> None:
        self._nvml, self._card, self._clock = nvml, card, clock
        self._energy: tuple[float, int | None] = 0.0, None

    def celsius(self) -> float | None:
        reading: int | None = self._nvml.ask("DeviceGetTemperature", self._card, _GPU_CORE_SENSOR)
        return reading

    def watts(self) -> float | None:
        """The card's own figure is a mean over the last second, so the counter is preferred."""
        millijoules: int | None = self._nvml.ask("DeviceGetTotalEnergyConsumption", self._card)
        (then, before), now = self._energy, self._clock()
        self._energy = now, millijoules
        if before is None or millijoules is None or millijoules <= before or now <= then:
            return self.own_watts()
        return (millijoules - before) / 1000 / (now - then)

    def own_watts(self) -> float | None:
        return watts(self._nvml.ask("DeviceGetPowerUsage", self._card))


def host_gauge(root: Path = ROOT, clock: Clock = time.monotonic) -> Gauge:
    return MacGauge() if host.MACOS else CpuGauge(root, clock)


def gauge_of(
    gpu: Gpu, root: Path = ROOT, nvml: Nvml | None = None, clock: Clock = time.monotonic
) -> Gauge:
    if gpu.through_torch:
        nvml = nvml or system_nvml()
        cards = visible_handles(nvml)
        return GpuGauge(nvml, cards[gpu.index].card, clock) if gpu.index < len(cards) else Gauge()
    found = locate(gpu.pci_address, gpu.name, root, clock=clock)
    if found.senses(gpu):
        gauge: Gauge = GpuGauge(found.library, found.handles.card, clock)
    else:
        gauge = host_gauge(root, clock)
    gauge.with_cpu = gpu.reach_bytes is not None
    return gauge
