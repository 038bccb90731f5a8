"""The GPUs of this machine that mag does not use, those that it cannot even see included."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mag.hardware import pci
from mag.hardware.amdgpu import AmdGpus
from mag.hardware.gpu import Gpu, describe_gpus
from mag.hardware.nvml import Nvml
from mag.hardware.usable import Obstacle, installed_torch


@dataclass(frozen=True)
class PassedOver:
    """A GPU that is not used, or not at its best. As a string, it is what users read."""

    name: str
    obstacle: Obstacle
    pci_addresses: tuple[str, ...] = ()  # where they are known; it may stand for several cards
    runs_as: str | None = None  # the device through which mag uses it all the same

    @classmethod
    def of(cls, gpu: Gpu) -> "PassedOver | None":
        if gpu.obstacle is None:
            return None
        return cls(f"{gpu.name} ({gpu.device})", gpu.obstacle, _addresses(gpu))

    @property
    def cause(self) -> str:
        state = self.runs_as and f"runs as {self.runs_as}, without its fastest kernels"
        return f"{self.name} {state or 'is not used'}, since {self.obstacle.reason}"

    def __str__(self) -> str:
        return f"{self.cause}: {self.obstacle.fix}"


def passed_over(gpus: Sequence[Gpu], nvml: Nvml, root: Path) -> tuple[PassedOver, ...]:
    """`gpus` are those that `nvml` shows."""
    found = [card for gpu in gpus if (card := PassedOver.of(gpu))]
    if not gpus:
        found += _hidden(nvml)
    if nvml.amd or not nvml.ask("DeviceGetCount"):
        found += _nvidia_on_the_bus(root)
    if not nvml.amd:
        on_a_gpu = any(gpu.obstacle is None for gpu in gpus)
        found += [
            PassedOver(gpu.name, gpu.obstacle, _addresses(gpu))
            for gpu in describe_gpus(Nvml(AmdGpus(root)), root)
            if gpu.obstacle and not (on_a_gpu and gpu.unified_memory)  # which only drives a screen
        ]
    return tuple(found)


def _hidden(nvml: Nvml) -> Iterator[PassedOver]:
    """To hide some cards is an everyday choice. To hide them all is worth a word."""
    count = nvml.ask("SystemGetInstalledCount" if nvml.amd else "DeviceGetCount")
    names = (f"{kit}_VISIBLE_DEVICES" for kit in ("ROCR", "HIP", "CUDA")[0 if nvml.amd else 2 :])
    settings = " ".join(f"{name}={os.environ[name]!r}" for name in names if name in os.environ)
    if count and settings:
        obstacle = Obstacle(f"{settings} hides it", "unset that, or name a GPU there", False)
        yield PassedOver(_some("AMD" if nvml.amd else "NVIDIA", count), obstacle)


def _nvidia_on_the_bus(root: Path) -> Iterator[PassedOver]:
    cards = tuple(gpu.address for gpu in pci.gpus_on_the_bus(root) if gpu.vendor == pci.NVIDIA)
    if not cards:
        return
    torch = installed_torch()
    if torch.rocm:
        obstacle = torch.lacks("CUDA")
    elif not (root / "sys/module/nvidia").exists():
        obstacle = Obstacle("NVIDIA's driver is not loaded", "install it, and restart the machine")
    elif not (root / "dev/nvidiactl").exists():
        obstacle = Obstacle("/dev/nvidiactl is missing", "in a container, pass --gpus all", False)
    else:
        fix = "see what nvidia-smi says; after an update of the driver, restart the machine"
        obstacle = Obstacle("NVIDIA's driver does not answer", fix)
    if obstacle:
        yield PassedOver(_some("NVIDIA", len(cards)), obstacle, cards)


def _addresses(gpu: Gpu) -> tuple[str, ...]:
    return (gpu.pci_address,) if gpu.pci_address else ()


def _some(vendor: str, count: int) -> str:
    return f"the {vendor} GPU" if count == 1 else f"each of {count} {vendor} GPUs"
