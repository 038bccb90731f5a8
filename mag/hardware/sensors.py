"""Live load, memory, heat and power. A sensor that is missing reads `None`, never zero."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from mag.hardware import limits, sysfs
from mag.hardware.gauge import CpuGauge, GpuGauge
from mag.hardware.gpu import Handles, visible_handles
from mag.hardware.nvml import Nvml, system_nvml
from mag.hardware.sysfs import ROOT
from mag.system.host import allowed_cpus


@dataclass(frozen=True)
class Reading:
    """One device's load, memory, heat and power at one moment."""

    busy: float | None = None  # 0 to 1
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    celsius: float | None = None
    watts: float | None = None


@dataclass(frozen=True)
class Readings:
    """A `Reading` of the CPU and of each GPU."""

    cpu: Reading = Reading()
    gpus: tuple[Reading, ...] = ()  # in the order of `Machine.gpus`


class Sensors:
    """A sampler of the CPU's and the GPUs' sensors.

    CPU load and power are averages since the last sample, so each reader keeps its own.
    """

    def __init__(
        self,
        root: Path = ROOT,
        nvml: Nvml | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._root, self._nvml = root, nvml or system_nvml()
        self._gpus = visible_handles(self._nvml)
        self._cpu = CpuGauge(root, clock)
        self._ticks = self._read_ticks()

    def sample(self) -> Readings:
        total = limits.memory_limit(self._root)
        cpu = Reading(
            busy=self._cpu_busy(),
            memory_used_bytes=max(0, total - limits.available_memory(self._root)),
            memory_total_bytes=total,
            celsius=self._cpu.celsius(),
            watts=self._cpu.watts(),
        )
        return Readings(cpu, tuple(self._gpu(handles, cpu) for handles in self._gpus))

    def _gpu(self, handles: Handles, host: Reading) -> Reading:
        ask, gauge = self._nvml.ask, GpuGauge(self._nvml, handles.card)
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
            celsius=gauge.celsius(),
            watts=gauge.own_watts(),
        )

    def _read_ticks(self) -> tuple[float, float]:
        """Idle and total time of the CPUs that this process may run on."""
        allowed = {f"cpu{n}" for n in allowed_cpus()}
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
