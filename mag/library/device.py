"""The compute device, as far as an estimate needs it. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from mag.errors import MagError
from mag.hardware import Gpu, PassedOver, apple_silicon, bandwidth, memory_limit, usable_gpus
from mag.hardware.cpu import describe_cpu
from mag.hardware.gpu import describe_gpus, visible_handles
from mag.hardware.nvml import Nvml, system_nvml

_HOST_SHARE, _GPU_SHARE = 0.90, 0.97  # of the memory; the engine leaves the rest to others
_PROBE_BYTES = 192 << 20  # fresh memory is slow to get, and the answer must be quick
_NVML_MEMORY_CLOCK = 2
_LANE_BYTES = 0.08e9  # a second and PCIe lane, times 2 ** generation: an H100 gets 40 GB/s
_READ_SHARE = 0.9  # of the rated bandwidth: an H100 reads 3.03 of its 3.35 TB/s


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "gpu"]
    name: str  # as a stored benchmark gives it
    memory_bytes: int  # that mag may hold
    bandwidth: float | None  # bytes a second, reading
    bandwidth_source: Literal["measured", "estimated"]
    id: str = "cpu"  # as `--device` names it
    link: float | None = None  # bytes a second from RAM to a GPU
    unified: bool = False


class Surroundings(NamedTuple):
    """What the compute device can draw on for a model that it cannot hold."""

    gpus: tuple[Device, ...] = ()  # the further ones
    host: Device | None = None  # beside a GPU


def find_device(device: str, memory: int | None, nvml: Nvml | None = None) -> Device:
    """For `--device` and `--memory`. Memory that is in use counts too: it may be mag's own."""
    if device == "mlx" or (device == "auto" and apple_silicon()):
        return replace(_host(memory), id="mlx")
    return next(iter(_gpus(device, memory, nvml or system_nvml())), None) or _host(memory)


def find_surroundings(
    device: str, memory: int | None, ram: int | None, nvml: Nvml | None = None
) -> Surroundings:
    gpus = _gpus(device, memory, nvml or system_nvml())
    return Surroundings(tuple(gpus[1:]), _host(ram)) if gpus else Surroundings()


def _host(cap: int | None) -> Device:
    room = int(_HOST_SHARE * memory_limit())
    room = room if cap is None else min(room, cap)
    return Device("cpu", describe_cpu().title, room, bandwidth.of_ram(_PROBE_BYTES), "measured")


def _gpus(device: str, memory: int | None, nvml: Nvml) -> list[Device]:
    """Those that `--device` names, or else all that are usable, the largest first."""
    visible, found = describe_gpus(nvml), []
    named = [int(name[5:] or 0) for name in device.split(",") if name.startswith("cuda")]
    if device == "auto":
        named = [gpu.index for gpu in usable_gpus(visible)]
    for index in named:
        if index >= len(visible):
            raise MagError(
                f"there is no cuda:{index}: {len(visible)} GPUs are visible; see `mag hardware`"
            )
        gpu = visible[index]
        if card := PassedOver.of(gpu):
            raise MagError(str(card))
        room = int(_GPU_SHARE * (gpu.memory_bytes or 0) or _HOST_SHARE * memory_limit())
        link = _LANE_BYTES * (gpu.pcie_width or 0) * 2 ** (gpu.pcie_generation or 0)
        room, more = min(room, memory or room), (f"cuda:{index}", link or None, gpu.unified_memory)
        found.append(Device("gpu", gpu.name, room, _rated(nvml, gpu), "estimated", *more))
    return found


def _rated(nvml: Nvml, gpu: Gpu) -> float | None:
    """From the bus and the clock, since a measurement would have to start CUDA."""
    card = visible_handles(nvml)[gpu.index].card
    bits = nvml.ask("DeviceGetMemoryBusWidth", card)
    megahertz = nvml.ask("DeviceGetMaxClockInfo", card, _NVML_MEMORY_CLOCK)
    if gpu.mig or not bits or not megahertz:  # a slice has an unstated part of the bus
        return None
    return float(_READ_SHARE * bits / 8 * 2 * megahertz * 1e6)  # two transfers a cycle
