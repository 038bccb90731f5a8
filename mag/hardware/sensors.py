"""Live load, memory, heat and power. A sensor that is missing reads `None`, never zero."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from mag.hardware import limits, sysfs
from mag.hardware.gpu import Handles, visible_handles, watts
from mag.hardware.nvml import Nvml, system_nvml
from mag.hardware.sysfs import ROOT

_CPU_THERMOMETERS = {"coretemp", "k10temp", "zenpower", "cpu_thermal"}
_GPU_CORE_SENSOR = 0  # NVML_TEMPERATURE_GPU


@dataclass(frozen=True)
class Reading:
    busy: float | None = None  # 0 to 1
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    celsius: float | None = None
    watts: float | None = None


@dataclass(frozen=True)
class Readings:
    cpu: Reading = Reading()
    gpus: tuple[Reading, ...] = ()  # in the order of `Machine.gpus`


class Sensors:
    """CPU load and power are averages since the last sample, so each reader keeps its own."""

    def __init__(
        self,
        root: Path = ROOT,
        nvml: Nvml | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._root, self._nvml, self._clock = root, nvml or system_nvml(), clock
        self._gpus = visible_handles(self._nvml)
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
        self._ticks = self._read_ticks()
        self._energy = self._read_energy()

    def sample(self) -> Readings:
        total = limits.memory_limit(self._root)
        heat = [value for path in self._thermometers if (value := sysfs.integer(path)) is not None]
        cpu = Reading(
            busy=self._cpu_busy(),
            memory_used_bytes=max(0, total - limits.available_memory(self._root)),
            memory_total_bytes=total,
            celsius=max(heat) / 1000 if heat else None,
            watts=self._cpu_watts(),
        )
        return Readings(cpu, tuple(self._gpu(handles, cpu) for handles in self._gpus))

    def _gpu(self, handles: Handles, host: Reading) -> Reading:
        ask = self._nvml.ask
        memory = ask("DeviceGetMemoryInfo", handles.device)
        used: int | None = None
        total: int | None = None
        if memory is not None and memory.total:
            used, total = memory.used, memory.total
        elif not handles.mig:
            used, total = host.memory_used_bytes, host.memory_total_bytes
        load = ask("DeviceGetUtilizationRates", handles.device)
        return Reading(
            busy=None if load is None else load.gpu / 100,
            memory_used_bytes=used,
            memory_total_bytes=total,
            celsius=ask("DeviceGetTemperature", handles.card, _GPU_CORE_SENSOR),
            watts=watts(ask("DeviceGetPowerUsage", handles.card)),
        )

    def _read_ticks(self) -> tuple[float, float]:
        """Idle and total time of the CPUs that this process may run on."""
        allowed = {f"cpu{n}" for n in limits.allowed_cpus()}
        lines = (line.split() for line in (sysfs.text(self._root / "proc/stat") or "").splitlines())
        rows = [[int(n) for n in words[1:9]] for words in lines if words and words[0] in allowed]
        if not rows:
            times = psutil.cpu_times()
            return times.idle, sum(times)
        return sum(sum(row[3:5]) for row in rows), sum(map(sum, rows))  # idle and iowait

    def _cpu_busy(self) -> float | None:
        (idle_before, before), (idle, total) = self._ticks, self._read_ticks()
        self._ticks = idle, total
        if total <= before:
            return None
        return min(1.0, max(0.0, 1 - (idle - idle_before) / (total - before)))

    def _read_energy(self) -> tuple[float, list[int | None]]:
        return self._clock(), [sysfs.integer(zone / "energy_uj") for zone in self._packages]

    def _cpu_watts(self) -> float | None:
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
