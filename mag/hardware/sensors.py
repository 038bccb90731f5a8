"""Live load, memory, heat and power. A sensor that is missing reads `None`, never zero."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from mag.hardware import limits, sysfs
from mag.hardware.gauge import CpuGauge, GpuGauge
from mag.hardware.gpu import Gpu, Handles, visible_handles
from mag.hardware.nvml import Nvml, system_nvml
from mag.hardware.sysfs import ROOT
from mag.hardware.vendors import locate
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
        gpus: Sequence[Gpu] = (),
    ) -> None:
        """`gpus` are a machine's, which may have more than `nvml` shows."""
        self._root, nvml = root, nvml or system_nvml()
        self._gpus = {n: _GpuSensors(nvml, each) for n, each in enumerate(visible_handles(nvml))}
        for gpu in gpus:
            if not gpu.through_torch:
                self._gpus[gpu.index] = _GpuSensors.of(gpu, root, clock)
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
        return Readings(cpu, tuple(gpu.read(cpu) for gpu in self._gpus.values()))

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


@dataclass(frozen=True)
class _GpuSensors:
    nvml: Nvml
    handles: Handles
    own_bytes: int | None = None  # for a card whose library does not tell
    in_package: bool = False  # its heat and power are the CPU's
    software: bool = False

    @classmethod
    def of(cls, gpu: Gpu, root: Path, clock: Callable[[], float]) -> "_GpuSensors":
        integrated = gpu.reach_bytes is not None
        found = locate(gpu.pci_address, gpu.name, root, integrated=integrated, clock=clock)
        in_package = not found.senses(gpu)
        return cls(found.library, found.handles, gpu.memory_bytes, in_package, gpu.software)

    def read(self, host: Reading) -> Reading:
        if self.software:
            return host
        ask, gauge = self.nvml.ask, GpuGauge(self.nvml, self.handles.card)
        memory = ask("DeviceGetMemoryInfo", self.handles.device)
        used: int | None = None
        total = self.own_bytes
        if memory is not None and memory.total:
            used, total = memory.used, memory.total
        elif not (self.handles.mig or total):
            used, total = host.memory_used_bytes, host.memory_total_bytes
        load = ask("DeviceGetUtilizationRates", self.handles.device)
        reading = Reading(None if load is None else load.gpu / 100, used, total)
        if self.in_package:
            return replace(reading, celsius=host.celsius, watts=host.watts)
        return replace(reading, celsius=gauge.celsius(), watts=gauge.own_watts())
