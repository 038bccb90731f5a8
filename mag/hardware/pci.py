"""GPUs as the PCI bus shows them, whether or not a driver does."""

import os
from dataclasses import dataclass
from pathlib import Path

from mag.hardware import sysfs
from mag.hardware.usable import RENDER_GROUP, Obstacle
from mag.system.host import LINUX

NVIDIA, AMD, INTEL = "NVIDIA", "AMD", "Intel"
_VENDORS = {"0x10de": NVIDIA, "0x1002": AMD, "0x8086": INTEL}
_DISPLAY = "0x03"  # the start of a PCI class
_NOT_OURS = ("vfio-pci", "radeon")  # kept for a virtual machine, or from before compute queues
_DEVICE_FILES = ("dev/dri/renderD*", "dev/nvidiactl", "dev/dxg")
_GENERATIONS = {"2.5": 1, "5.0": 2, "8.0": 3, "16.0": 4, "32.0": 5, "64.0": 6}  # by GT/s


@dataclass(frozen=True)
class PciGpu:
    """A display controller of NVIDIA, AMD or Intel."""

    vendor: str
    folder: Path

    @property
    def address(self) -> str:
        return self.folder.name

    def out_of_reach(self, root: Path) -> Obstacle | None:
        """What keeps any library from an AMD or Intel GPU."""
        if not (node := next(self.folder.glob("drm/renderD*"), None)):
            fix = "update the kernel and its firmware, and restart the machine"
            return Obstacle("the kernel has no driver loaded for it", fix, False)
        file = f"dev/dri/{node.name}"
        if not (root / file).exists():
            return Obstacle(f"/{file} is missing", "in a container, pass --device /dev/dri", False)
        if not os.access(root / file, os.R_OK | os.W_OK):
            return Obstacle(f"this account cannot open /{file}", RENDER_GROUP)
        return None


def gpus_on_the_bus(root: Path) -> list[PciGpu]:
    return [
        PciGpu(vendor, folder)
        for folder in sorted((root / "sys/bus/pci/devices").glob("*"))
        if (sysfs.text(folder / "class") or "").startswith(_DISPLAY)
        and (vendor := _VENDORS.get(sysfs.text(folder / "vendor") or ""))
        and (folder / "driver").resolve().name not in _NOT_OURS
    ]


def may_have_a_gpu(root: Path) -> bool:
    """False where it is certain that no driver would find one."""
    if not LINUX:
        return True
    return any(any(root.glob(files)) for files in _DEVICE_FILES) or bool(gpus_on_the_bus(root))


def link_generation(folder: Path) -> int | None:
    return _GENERATIONS.get((sysfs.text(folder / "max_link_speed") or "").split(" ")[0])
