"""The Vulkan backend, before it is opened."""

from __future__ import annotations

import platform
import threading
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from mag.errors import MagError
from mag.kernels.backends.spec import BackendSpec

if TYPE_CHECKING:
    from mag.hardware import Obstacle, OfferedCard, PciGpu
    from mag.kernels.backends.vulkan.driver.adapters import Adapter
    from mag.kernels.runtime.backend import Activations, Backend

_DRIVERS = {  # by the system's family: the command, and Mesa's driver for AMD and for Intel
    "debian": ("apt install libvulkan1", "mesa-vulkan-drivers", "mesa-vulkan-drivers"),
    "fedora": ("dnf install vulkan-loader", "mesa-vulkan-drivers", "mesa-vulkan-drivers"),
    "arch": ("pacman -S vulkan-icd-loader", "vulkan-radeon", "vulkan-intel"),
    "suse": ("zypper install libvulkan1", "libvulkan_radeon", "libvulkan_intel"),
}
_ENUMERATING = threading.Lock()  # the server asks while the engine does, and one instance must do


class VulkanSpec(BackendSpec):
    """Any GPU with a Vulkan 1.3 driver."""

    device = "vulkan"
    numbered = splits = own_driver = True
    packages = ("vulkan", "slangtorch")

    def open(self, index: int, activations: Activations) -> Backend:
        from mag.hardware import PassedOver

        if index >= len(found := _adapters()):
            raise self.no_such_card(index, len(found))
        if obstacle := _obstacle(found[index]):
            raise MagError(str(PassedOver(f"{found[index].name} (vulkan:{index})", obstacle)))
        from mag.kernels.backends.vulkan.backend import VulkanBackend

        return VulkanBackend(found[index], index, activations)

    def cards(self) -> list[OfferedCard]:
        from mag.hardware import OfferedCard

        return [
            OfferedCard(
                f"{self.device}:{number}",
                each.name,
                each.pci_address,
                each.memory_bytes,
                each.unified,
                each.kind == "software",
                each.driver or None,
                _obstacle(each),
                _drawback(each),
            )
            for number, each in enumerate(visible())
        ]

    def unseen(self, gpu: PciGpu) -> Obstacle:
        from mag.hardware import Obstacle, pci

        if missing := _missing_wheels():
            return missing
        reason = "no Vulkan driver shows it"
        if gpu.vendor == pci.NVIDIA:  # for which it is often the card that is too old
            fix = "install all of NVIDIA's driver; a container needs NVIDIA_DRIVER_CAPABILITIES=all"
            return Obstacle(reason, fix, broken_setup=False)
        if known := next((_DRIVERS[name] for name in _system_names() if name in _DRIVERS), None):
            command, amd, intel = known
            return Obstacle(
                reason, f"run `sudo {command} {amd if gpu.vendor == pci.AMD else intel}`"
            )
        return Obstacle(reason, f"install Vulkan's loader, and Mesa's driver for {gpu.vendor}")


def visible() -> tuple[Adapter, ...]:
    """None, if there is no driver."""
    try:
        return _adapters()
    except MagError:
        return ()


def _adapters() -> tuple[Adapter, ...]:
    with _ENUMERATING:
        from mag.kernels.backends.vulkan.driver.adapters import adapters

        return adapters()


def _obstacle(adapter: Adapter) -> Obstacle | None:
    from mag.hardware import Obstacle

    if adapter.obstacle:  # which may be the card's own limit
        return Obstacle(adapter.obstacle, "update the driver, or use --device cpu", False)
    return _missing_wheels()


def _drawback(adapter: Adapter) -> str | None:
    if adapter.kind == "software":
        return "it is a program on the CPU"
    if adapter.kind == "integrated" and not adapter.fragment:
        return "it is integrated and offers no matrix units"
    return None


def _missing_wheels() -> Obstacle | None:
    from mag.hardware import Obstacle
    from mag.system.packages import install_command

    if missing := [name for name in VulkanSpec.packages if not find_spec(name)]:
        reason = f"Python lacks the package{'s' * (len(missing) > 1)} {' and '.join(missing)}"
        return Obstacle(reason, f"run `{install_command(*missing)}`")
    return None


def _system_names() -> list[str]:
    """The distribution's own, and then those that it derives from."""
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        return f"{release['ID']} {release.get('ID_LIKE', '')}".replace("ubuntu", "debian").split()
    return []


SPEC = VulkanSpec()
