"""The compute device, as far as an estimate needs it. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mag.errors import MagError
from mag.hardware import Gpu, bandwidth, describe
from mag.hardware.gpu import visible_handles
from mag.hardware.nvml import Nvml, system_nvml

_HOST_SHARE, _GPU_SHARE = 0.90, 0.97  # of the memory; the engine leaves the rest to others
_PROBE_BYTES = 192 << 20  # fresh memory is slow to get, and the answer must be quick
_NVML_MEMORY_CLOCK = 2
_READ_SHARE = 0.9  # of the rated bandwidth: an H100 reads 3.03 of its 3.35 TB/s


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "gpu"]
    name: str  # as a stored benchmark gives it
    memory_bytes: int  # that mag may hold
    bandwidth: float | None  # bytes a second, reading
    bandwidth_source: Literal["measured", "estimated"]


def find_device(device: str, memory: int | None, nvml: Nvml | None = None) -> Device:
    """For `--device` and `--memory`. Memory that is in use counts too: it may be mag's own."""
    nvml = nvml or system_nvml()
    machine = describe(nvml=nvml)
    room = int(_HOST_SHARE * machine.memory_limit_bytes)
    if device == "cpu" or (device == "auto" and not machine.gpus):
        name = f"{machine.cpu.name}, {machine.cpu.usable_threads} threads"
        return Device(
            "cpu", name, min(room, memory or room), bandwidth.of_ram(_PROBE_BYTES), "measured"
        )
    index = int(device.partition(":")[2] or 0)
    if index >= len(machine.gpus):
        visible = f"{len(machine.gpus)} GPUs are visible"
        raise MagError(f"there is no {device}: {visible}; see `mag hardware`")
    gpu = machine.gpus[index]
    if gpu.memory_bytes:
        room = int(_GPU_SHARE * gpu.memory_bytes)
    return Device("gpu", gpu.name, min(room, memory or room), _rated(nvml, gpu), "estimated")


def _rated(nvml: Nvml, gpu: Gpu) -> float | None:
    """From the bus and the clock, since a measurement would have to start CUDA."""
    card = visible_handles(nvml)[gpu.index].card
    bits = nvml.ask("DeviceGetMemoryBusWidth", card)
    megahertz = nvml.ask("DeviceGetMaxClockInfo", card, _NVML_MEMORY_CLOCK)
    if gpu.mig or not bits or not megahertz:  # a slice has an unstated part of the bus
        return None
    return float(_READ_SHARE * bits / 8 * 2 * megahertz * 1e6)  # two transfers a cycle
