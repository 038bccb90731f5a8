"""What is known of a backend before it is opened.

Settings and `mag --help` read it, so a backend's `spec.py` imports all that is slow in its methods.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mag.kernels.ir.weights import Layout
    from mag.kernels.memory.expert_worker import ExpertWorker
    from mag.kernels.runtime.backend import Activations, Backend


class BackendSpec(ABC):
    """A backend's devices and abilities. Each backend's `spec.py` has one, as `SPEC`."""

    device: str  # its word for `--device`
    numbered = False  # whether it takes `WORD:N`: cards with their own memory, not the host's
    splits = False  # whether it can run part of a model, and offload experts
    packages: tuple[str, ...] = ()  # whose versions belong in a report

    @abstractmethod
    def open(self, index: int, activations: Activations) -> Backend:
        """Start on a device, or raise a `MagError` that says what to do."""

    def usable(self) -> list[str]:
        """Its devices that `auto` may take on this machine, the best first."""
        return []

    def undetected(self) -> list[str]:
        """Devices that work although `mag.hardware` does not see them. It may import torch."""
        return []

    def bits_per_weight(self, layout: Layout) -> float | None:
        """Of a file's matrix once it is loaded; `None` if that is as in the file."""
        return None

    def expert_worker(self) -> ExpertWorker | None:
        """The host's help with a GPU's offloaded experts. It may raise a `MagError`."""
        return None

    def checks(self) -> Mapping[str, Callable[[], str]]:
        """For `mag doctor`, by subject. Each says what it found, or raises."""
        return {}
