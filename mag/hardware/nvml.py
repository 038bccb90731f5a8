"""The one door to NVML. A missing driver is normal, and a query that fails is `None`."""

import functools
import importlib
from typing import Any

from mag.hardware.amdgpu import AmdGpus
from mag.hardware.usable import installed_torch


class Nvml:
    """A wrapper of NVML whose queries give `None` where they fail."""

    def __init__(self, library: Any | None) -> None:
        """`library` is the pynvml module, or something that answers as it does."""
        self._library, self.amd = library, isinstance(library, AmdGpus)
        if library is not None:
            try:
                library.nvmlInit()
            except library.NVMLError:
                self._library = None

    def ask(self, function: str, *arguments: Any) -> Any | None:
        """Call `nvml<function>`. Old drivers lack functions, and most cards lack some sensor."""
        call = getattr(self._library, f"nvml{function}", None)
        if self._library is None or call is None:
            return None
        try:
            answer = call(*arguments)
        except (self._library.NVMLError, UnicodeDecodeError):  # WSL drivers have garbled names
            return None
        return answer.decode(errors="replace") if isinstance(answer, bytes) else answer


def nvidia_nvml() -> Nvml:
    try:
        return Nvml(importlib.import_module("pynvml"))
    except ImportError:
        return Nvml(None)


@functools.cache
def system_nvml() -> Nvml:
    """It answers for AMD's GPUs where torch is built for them, or there is none of NVIDIA's."""
    amd = Nvml(AmdGpus())
    if installed_torch().rocm and amd.ask("SystemGetInstalledCount"):
        return amd
    nvml = nvidia_nvml()
    return nvml if nvml.ask("DeviceGetCount") else amd
