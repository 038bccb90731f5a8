"""The whole machine, as plain data."""

import platform
from dataclasses import dataclass
from pathlib import Path

from mag.hardware import limits
from mag.hardware.cpu import Cpu, describe_cpu
from mag.hardware.disk import Disk
from mag.hardware.gpu import Gpu, describe_gpus
from mag.hardware.nvml import Nvml, system_nvml
from mag.hardware.passed_over import PassedOver, passed_over
from mag.hardware.sysfs import ROOT


@dataclass(frozen=True)
class Machine:
    """The machine's system, processors, memory, GPUs and disks."""

    system: str
    cpu: Cpu
    memory_bytes: int  # installed
    memory_limit_bytes: int  # what the cgroup leaves of it
    gpus: tuple[Gpu, ...]
    gpu_driver: str | None
    disk: Disk | None = None  # the one with the models, where the caller has added it
    passed_over: tuple[PassedOver, ...] = ()

    def gpu_of(self, device: str) -> Gpu | None:
        """By a name such as `cuda`, `cuda:1` or `cuda:1#2`. Of a list, the first counts."""
        word, _, number = device.partition(",")[0].partition("#")[0].partition(":")
        name = f"{word}:{number.lstrip('0') or 0}"
        return next((gpu for gpu in self.gpus if gpu.device == name), None)


def describe(root: Path = ROOT, nvml: Nvml | None = None) -> Machine:
    nvml = nvml or system_nvml()
    gpus = describe_gpus(nvml, root)
    return Machine(
        system=f"{platform.system()} {platform.release()}",
        cpu=describe_cpu(root),
        memory_bytes=limits.host_memory(root)[0],
        memory_limit_bytes=limits.memory_limit(root),
        gpus=gpus,
        gpu_driver=nvml.ask("SystemGetDriverVersion"),
        passed_over=passed_over(gpus, nvml, root),
    )
