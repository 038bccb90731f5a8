"""Finds a card's sensors by its PCI address, for a backend that numbers cards in its own way."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mag.hardware import nvml, pci
from mag.hardware.amdgpu import AmdGpus
from mag.hardware.gpu import Gpu, Handles, address_of, installed_cards
from mag.hardware.intel_gpu import IntelGpu
from mag.hardware.nvml import Nvml


class VendorCard(NamedTuple):
    """A card, and the library that answers for it. With no vendor, every answer is `None`."""

    vendor: str | None
    library: Nvml
    handles: Handles

    def senses(self, gpu: Gpu) -> bool:
        """Whether heat and power are its own. Intel's built-in graphics has only its package's."""
        return not (gpu.software or (gpu.reach_bytes is not None and self.vendor == pci.INTEL))


def locate(
    address: str | None,
    name: str,
    root: Path,
    *,
    integrated: bool = False,
    clock: Callable[[], float] = time.monotonic,
) -> VendorCard:
    """Where a driver gives no address, a name that only one NVIDIA card has will do."""
    on_bus = next((gpu for gpu in pci.gpus_on_the_bus(root) if gpu.address == address), None)
    if on_bus and on_bus.vendor == pci.INTEL:
        library = Nvml(IntelGpu(on_bus.folder, clock))
        return VendorCard(pci.INTEL, library, Handles(None, None, None))
    if on_bus and on_bus.vendor == pci.AMD:
        card = (amd := AmdGpus(root)).card_at(on_bus.folder, integrated=integrated)
        return VendorCard(pci.AMD, Nvml(amd), Handles(card, card, card.uuid))
    nvidia = nvml.nvidia_nvml()

    def same(handles: Handles) -> bool:
        if address and (own := address_of(nvidia, handles)):
            return own == address
        return nvidia.ask("DeviceGetName", handles.card) == name

    if len(found := list(filter(same, installed_cards(nvidia)))) == 1:
        return VendorCard(pci.NVIDIA, nvidia, found[0])
    return VendorCard(None, Nvml(None), Handles(None, None, None))
