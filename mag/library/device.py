"""This machine's devices, described without opening them. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from mag.errors import MagError
from mag.hardware import Gpu, PassedOver, bandwidth, memory_limit, usable_gpus
from mag.hardware.cpu import describe_cpu
from mag.hardware.gpu import describe_gpus, visible_handles
from mag.hardware.nvml import Nvml, system_nvml
from mag.kernels.backends import select
from mag.kernels.planning.cost import ModelCost
from mag.kernels.planning.device import DeviceProfile
from mag.kernels.planning.placement import DeviceLayout, solve

_HOST_SHARE, _GPU_SHARE = 0.90, 0.97  # of the memory; the engine leaves the rest to others
_PROBE_BYTES = 192 << 20  # fresh memory is slow to get, and the answer must be quick
_NVML_MEMORY_CLOCK = 2
_LANE_BYTES = 0.08e9  # a second and PCIe lane, times 2 ** generation: an H100 gets 40 GB/s
_READ_SHARE = 0.9  # of the rated bandwidth: an H100 reads 3.03 of its 3.35 TB/s
_NO_HOST = DeviceProfile("cpu", "", 0, None, "estimated", select.HOST)


class Surroundings(NamedTuple):
    """The other devices, for a model that the compute device cannot hold."""

    gpus: tuple[DeviceProfile, ...] = ()  # the further ones
    host: DeviceProfile | None = None  # beside a GPU

    def lay_out(self, cost: ModelCost, home: DeviceProfile, context: int) -> DeviceLayout | None:
        """As the placer would. `None` if the model fits nowhere."""
        if not select.spec_of(home.id).splits:
            return None
        if home.kind == "cpu":
            return solve(cost, [], home, context)
        return solve(cost, [home, *self.gpus], self.host or _NO_HOST, context)


def find_device(device: str, memory: int | None, nvml: Nvml | None = None) -> DeviceProfile:
    """For `--device` and `--memory`. Memory that is in use counts too: it may be mag's own."""
    if device == "auto":
        on_host = (name for spec in select.SPECS if not spec.numbered for name in spec.usable())
        device = next(on_host, device)
    if select.on_host(device):
        return replace(_host(memory), id=device)
    return next(iter(_gpus(device, memory, nvml or system_nvml())), None) or _host(memory)


def find_surroundings(
    device: str, memory: int | None, ram: int | None, nvml: Nvml | None = None
) -> Surroundings:
    gpus = _gpus(device, memory, nvml or system_nvml())
    return Surroundings(tuple(gpus[1:]), _host(ram)) if gpus else Surroundings()


def _host(cap: int | None) -> DeviceProfile:
    room = int(_HOST_SHARE * memory_limit())
    room = room if cap is None else min(room, cap)
    speed = bandwidth.of_ram(_PROBE_BYTES)
    return DeviceProfile("cpu", describe_cpu().title, room, speed, "measured", select.HOST)


def _gpus(device: str, memory: int | None, nvml: Nvml) -> list[DeviceProfile]:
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
        found.append(DeviceProfile("gpu", gpu.name, room, _rated(nvml, gpu), "estimated", *more))
    return found


def _rated(nvml: Nvml, gpu: Gpu) -> float | None:
    """From the bus and the clock, since a measurement would have to start CUDA."""
    card = visible_handles(nvml)[gpu.index].card
    bits = nvml.ask("DeviceGetMemoryBusWidth", card)
    megahertz = nvml.ask("DeviceGetMaxClockInfo", card, _NVML_MEMORY_CLOCK)
    if gpu.mig or not bits or not megahertz:  # a slice has an unstated part of the bus
        return None
    return float(_READ_SHARE * bits / 8 * 2 * megahertz * 1e6)  # two transfers a cycle
