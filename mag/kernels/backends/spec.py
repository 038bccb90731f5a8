"""What is known of a backend before it is opened.

Settings and `mag --help` read it, so a backend's `spec.py` imports all that is slow in its methods.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from mag.errors import MagError

if TYPE_CHECKING:
    from mag.hardware import Machine, Obstacle, OfferedCard, PciGpu
    from mag.kernels.ir.weights import Layout
    from mag.kernels.memory.expert_worker import ExpertWorker
    from mag.kernels.runtime.backend import Activations, Backend


class BackendSpec(ABC):
    """A backend's devices and abilities. Each backend's `spec.py` has one, as `SPEC`."""

    device: str  # its word for `--device`
    numbered = False  # whether it takes `WORD:N`: cards with their own memory, not the host's
    splits = False  # whether it can run part of a model, and offload experts
    own_driver = False  # whether its cards are those of `cards`, and not those that torch numbers
    packages: tuple[str, ...] = ()  # whose versions belong in a report

    @abstractmethod
    def open(self, index: int, activations: Activations) -> Backend:
        """Start on a device, or raise a `MagError` that says what to do."""

    def usable(self) -> list[str]:
        """Its devices that `auto` may take on this machine, the best first."""
        if not self.own_driver:
            return []
        from mag.hardware import describe, usable_gpus

        gpus = usable_gpus(self.added_to(describe()).gpus)
        return [gpu.device for gpu in gpus if gpu.device.partition(":")[0] == self.device]

    def cards(self) -> Sequence[OfferedCard]:
        """What its own driver shows, in the order of their numbers. It may start that driver."""
        return []

    def unseen(self, gpu: PciGpu) -> Obstacle | None:
        """Why a GPU that is on the bus is not among `cards`."""
        return None

    def added_to(self, machine: Machine, named: Collection[str] = ()) -> Machine:
        """`named` is what `--device` lists, if its cards are among that. Else it is `auto`."""
        from mag.hardware import pci, sysfs, with_cards

        if not (named or pci.may_have_a_gpu(sysfs.ROOT)):
            return machine
        return with_cards(machine, self.cards(), self.unseen, sysfs.ROOT, named)

    def no_such_card(self, index: int, count: int) -> MagError:
        listing = "mag hardware" + f" --device {self.device}" * self.own_driver
        return MagError(
            f"there is no {self.device}:{index}: {count} GPUs are visible; see `{listing}`"
        )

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
