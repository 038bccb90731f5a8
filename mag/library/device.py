"""This machine's devices, described without opening them. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from mag import hardware
from mag.errors import MagError
from mag.hardware import Gpu, PassedOver, bandwidth, memory_limit, sysfs, usable_gpus
from mag.hardware.cpu import describe_cpu
from mag.hardware.gpu import visible_handles
from mag.hardware.nvml import Nvml, system_nvml
from mag.hardware.vendors import locate
from mag.kernels.backends import select
from mag.kernels.planning.cost import ModelCost
from mag.kernels.planning.device import DeviceProfile
from mag.kernels.planning.placement import DeviceLayout, solve
from mag.library.ratings import rated_bandwidth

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
    return next(iter(_gpus(device, memory, nvml)), None) or _host(memory)


def find_surroundings(
    device: str, memory: int | None, ram: int | None, nvml: Nvml | None = None
) -> Surroundings:
    gpus = _gpus(device, memory, nvml)
    return Surroundings(tuple(gpus[1:]), _host(ram)) if gpus else Surroundings()


def _host(cap: int | None) -> DeviceProfile:
    room = int(_HOST_SHARE * memory_limit())
    room = room if cap is None else min(room, cap)
    speed = bandwidth.of_ram(_PROBE_BYTES)
    return DeviceProfile("cpu", describe_cpu().title, room, speed, "measured", select.HOST)


def _gpus(device: str, memory: int | None, nvml: Nvml | None) -> list[DeviceProfile]:
    """Those that `--device` names, or else all that are usable, the largest first."""
    names = [name for name in device.split(",") if not select.on_host(name)]
    if not names:
        return []
    select.require_distinct(names)
    machine = select.machine_for(device, hardware.describe(nvml=nvml) if nvml else None)
    gpus = usable_gpus(machine.gpus) if device == "auto" else [_named(machine, n) for n in names]
    found = []
    for gpu in gpus:
        room, speed = _room(gpu), _rated(nvml or system_nvml(), gpu)
        link = _LANE_BYTES * (gpu.pcie_width or 0) * 2 ** (gpu.pcie_generation or 0)
        unified = gpu.unified_memory or gpu.reach_bytes is not None
        room, more = min(room, memory or room), (gpu.device, link or None, unified)
        found.append(DeviceProfile("gpu", gpu.name, room, speed, "estimated", *more))
    return found


def _named(machine: hardware.Machine, name: str) -> Gpu:
    if (gpu := machine.gpu_of(name)) is None:
        spec = select.spec_of(name)
        count = sum(each.device.startswith(f"{spec.device}:") for each in machine.gpus)
        raise spec.no_such_card(int(name.partition(":")[2] or 0), count)
    if card := PassedOver.of(gpu):
        raise MagError(str(card))
    return gpu


def _room(gpu: Gpu) -> int:
    """An integrated GPU has the RAM and what the firmware set aside, as far as it reaches."""
    ram = _HOST_SHARE * memory_limit()
    if gpu.reach_bytes is None:
        return int(_GPU_SHARE * (gpu.memory_bytes or 0) or ram)
    return int(min(_GPU_SHARE * gpu.reach_bytes, ram + _GPU_SHARE * gpu.set_aside_bytes))


def _rated(nvml: Nvml, gpu: Gpu) -> float | None:
    """From the bus and the clock, or a table, since a measurement would have to open the GPU."""
    if gpu.through_torch:
        card = visible_handles(nvml)[gpu.index].card
    else:
        found = locate(gpu.pci_address, gpu.name, sysfs.ROOT)
        nvml, card = found.library, found.handles.card
    bits = nvml.ask("DeviceGetMemoryBusWidth", card)
    megahertz = nvml.ask("DeviceGetMaxClockInfo", card, _NVML_MEMORY_CLOCK)
    if bits and megahertz and not gpu.mig:  # a slice has an unstated part of the bus
        return float(_READ_SHARE * bits / 8 * 2 * megahertz * 1e6)  # two transfers a cycle
    if rated := rated_bandwidth(gpu.name, gpu.capability):
        return _READ_SHARE * rated
    return None if gpu.reach_bytes is None else bandwidth.of_ram(_PROBE_BYTES)
