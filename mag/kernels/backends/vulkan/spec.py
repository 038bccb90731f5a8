"""The Vulkan backend, before it is opened."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mag.errors import MagError
from mag.kernels.backends.spec import BackendSpec

if TYPE_CHECKING:
    from mag.kernels.backends.vulkan.driver.adapters import Adapter
    from mag.kernels.runtime.backend import Activations, Backend


class VulkanSpec(BackendSpec):
    """Any GPU with a Vulkan 1.3 driver."""

    device = "vulkan"
    numbered = splits = True
    packages = ("vulkan", "slangtorch")

    def open(self, index: int, activations: Activations) -> Backend:
        from mag.kernels.backends.vulkan.driver.adapters import adapters
        from mag.kernels.backends.vulkan.driver.compiler import slangc

        if index >= len(found := adapters()):
            raise MagError(
                f"there is no vulkan:{index}: {len(found)} devices are visible; see `mag hardware`"
            )
        if obstacle := found[index].obstacle:
            raise MagError(
                f"{found[index].name} (vulkan:{index}) cannot be used: {obstacle}; "
                "update the driver, or use --device cpu"
            )
        slangc()
        from mag.kernels.backends.vulkan.backend import VulkanBackend

        return VulkanBackend(found[index], index, activations)

    def usable(self) -> list[str]:
        """Discrete GPUs, or else integrated ones with matrix units, which a CPU cannot match."""
        working = [(n, each) for n, each in enumerate(visible()) if not each.obstacle]
        discrete = [n for n, each in working if each.kind == "discrete"]
        integrated = [n for n, each in working if each.kind == "integrated" and each.fragment]
        return [f"{self.device}:{number}" for number in discrete or integrated[:1]]


def visible() -> tuple[Adapter, ...]:
    """None, if there is no driver."""
    try:
        from mag.kernels.backends.vulkan.driver.adapters import adapters

        return adapters()
    except MagError:
        return ()


SPEC = VulkanSpec()
