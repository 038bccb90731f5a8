"""What a GPU is, and those that CUDA or ROCm see, as they number them in this process."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mag.hardware import sysfs
from mag.hardware.nvml import Nvml
from mag.hardware.sysfs import ROOT
from mag.hardware.usable import Obstacle, obstacle

_NVLINK_PORTS = 18


@dataclass(frozen=True)
class NvLink:
    """An NVLink connection from a card."""

    peer: str  # the PCI address of the card or switch at the far end
    lanes: int


@dataclass(frozen=True)
class Gpu:
    """A GPU, or a MIG slice of one."""

    index: int  # in `Machine.gpus`, and the N of cuda:N
    name: str
    uuid: str | None
    pci_address: str | None
    capability: str | None  # sm_90, or gfx942
    memory_bytes: int | None  # `None` where memory is unified: the host's RAM is all there is
    unified_memory: bool
    mig: bool
    power_limit_watts: float | None
    pcie_generation: int | None
    pcie_width: int | None
    nvlinks: tuple[NvLink, ...]
    numa_node: int | None
    obstacle: Obstacle | None = None  # why mag cannot use it
    device: str = ""  # as `--device` names it; cuda:N unless it is given
    driver: str | None = None  # where that is not the machine's `gpu_driver`
    software: bool = False  # a program on the CPU
    drawback: str | None = None  # why `auto` leaves it, though it works
    reach_bytes: int | None = None  # what an integrated GPU can address, where its driver says
    set_aside_bytes: int = 0  # of that, what the firmware keeps for it, unseen by the system

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", self.device or f"cuda:{self.index}")

    @property
    def through_torch(self) -> bool:
        return self.device == f"cuda:{self.index}"

    def same_card(self, other: "Gpu") -> bool:
        if self.pci_address and other.pci_address:
            return self.pci_address == other.pci_address
        return self.uuid is not None and self.uuid == other.uuid


@dataclass(frozen=True)
class Handles:
    """A GPU's NVML handles. A MIG slice has its own memory, and its card's heat and power."""

    device: Any
    card: Any
    uuid: str | None
    mig: bool = False


def number_gpus_by_bus() -> None:
    """Make CUDA number cards as NVML and nvidia-smi do. Call it before CUDA starts."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def installed_cards(nvml: Nvml) -> list[Handles]:
    """Each card that this process may open, once."""
    cards: dict[str | int, Handles] = {}
    for index in range(nvml.ask("DeviceGetCount") or 0):
        if (handle := nvml.ask("DeviceGetHandleByIndex", index)) is not None:
            uuid = nvml.ask("DeviceGetUUID", handle)
            cards.setdefault(uuid or index, Handles(handle, handle, uuid))
    return list(cards.values())


def _slices(nvml: Nvml, card: Handles) -> list[Handles]:
    count = nvml.ask("DeviceGetMaxMigDeviceCount", card.card) or 0
    handles = (nvml.ask("DeviceGetMigDeviceHandleByIndex", card.card, n) for n in range(count))
    return [
        Handles(handle, card.card, nvml.ask("DeviceGetUUID", handle), mig=True)
        for handle in handles
        if handle is not None
    ]


def visible_handles(nvml: Nvml) -> list[Handles]:
    """NVML ignores CUDA_VISIBLE_DEVICES, so CUDA's rules are applied here.

    An entry is an index or the start of a UUID, and the list ends at the first that names nothing.
    """
    chosen = cards = installed_cards(nvml)
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is not None and not (nvml.amd and os.environ.get("HIP_VISIBLE_DEVICES")):
        known = cards + [part for card in cards for part in _slices(nvml, card)]
        chosen = []
        for entry in (entry.strip() for entry in setting.split(",")):
            if entry.isdecimal():
                matches = cards[int(entry) : int(entry) + 1]
            else:
                matches = [h for h in known if entry and (h.uuid or "").startswith(entry)]
            if len(matches) != 1:
                break
            if any(matches[0] is earlier for earlier in chosen):
                return []  # CUDA refuses a list that repeats a device
            chosen.append(matches[0])
    # On a partitioned card, a process gets the first slice.
    return [h if h.mig else next(iter(_slices(nvml, h)), h) for h in chosen]


def _address(info: Any | None) -> str | None:
    """NVML's 00000000:3B:00.0, spelled as sysfs spells it."""
    if info is None:
        return None
    bus_id = info.busId.decode() if isinstance(info.busId, bytes) else str(info.busId)
    domain, _, rest = bus_id.lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}"


def address_of(nvml: Nvml, handles: Handles) -> str | None:
    return _address(nvml.ask("DeviceGetPciInfo", handles.card))


def _nvlinks(nvml: Nvml, card: Any) -> tuple[NvLink, ...]:
    peers = Counter(
        _address(nvml.ask("DeviceGetNvLinkRemotePciInfo", card, port)) or "unknown"
        for port in range(_NVLINK_PORTS)
        if nvml.ask("DeviceGetNvLinkState", card, port)
    )
    return tuple(NvLink(peer, lanes) for peer, lanes in sorted(peers.items()))


def watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def describe_gpu(nvml: Nvml, index: int, handles: Handles, root: Path) -> Gpu:
    card = handles.card
    memory = nvml.ask("DeviceGetMemoryInfo", handles.device)
    total = None if memory is None else memory.total or None
    version = nvml.ask("DeviceGetCudaComputeCapability", card)
    capability = "sm_{}{}".format(*version) if version else nvml.ask("DeviceGetGfxTarget", card)
    address = address_of(nvml, handles)
    node = sysfs.integer(root / f"sys/bus/pci/devices/{address}/numa_node")
    return Gpu(
        index=index,
        name=nvml.ask("DeviceGetName", handles.device) or "NVIDIA GPU",
        uuid=handles.uuid,
        pci_address=address,
        capability=capability,
        memory_bytes=total,
        unified_memory=total is None and not handles.mig,
        mig=handles.mig,
        power_limit_watts=watts(nvml.ask("DeviceGetEnforcedPowerLimit", card)),
        # The most that card and slot allow: an idle card drops to a slower link.
        pcie_generation=nvml.ask("DeviceGetMaxPcieLinkGeneration", card),
        pcie_width=nvml.ask("DeviceGetMaxPcieLinkWidth", card),
        nvlinks=_nvlinks(nvml, card),
        numa_node=node if node is not None and node >= 0 else None,
        # Unlike the first version, this call asks the library that CUDA will load.
        obstacle=obstacle(capability, nvml.ask("SystemGetCudaDriverVersion_v2"), root),
    )


def describe_gpus(nvml: Nvml, root: Path = ROOT) -> tuple[Gpu, ...]:
    return tuple(describe_gpu(nvml, n, h, root) for n, h in enumerate(visible_handles(nvml)))


def usable_gpus(gpus: Iterable[Gpu]) -> list[Gpu]:
    """Those that `--device auto` takes, in its order: the largest first."""
    usable = (gpu for gpu in gpus if not (gpu.obstacle or gpu.drawback))
    return sorted(usable, key=lambda gpu: -(gpu.memory_bytes or 0))
