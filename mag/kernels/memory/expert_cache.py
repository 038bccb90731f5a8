"""Routed experts that do not fit on their device: they live a level below it, behind a cache."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mag.kernels.ir import ops
from mag.kernels.ir.weights import Weight

if TYPE_CHECKING:
    import torch

    from mag.kernels.memory.expert_worker import ExpertWorker
    from mag.kernels.memory.frame import StepFrame


class ExpertCache(ABC):
    """Each layer keeps its least recently used experts out. All have the same number of slots.

    A cache shared by the layers would evict, on every token, just what the next layers want.
    """

    weights: dict[Weight, torch.Tensor]  # stand-ins until `load`
    slot_bytes: int  # of one slot in every layer
    least_bytes: int  # that it holds on the device with no cache
    least_slots = 0  # that fit in those
    slots = 0
    takes_worker = False  # whether `share_with` does anything
    cpu_speedup = 0.0  # of serving misses with the CPU, as `load` measured it; 0 if it takes none

    def __init__(self, layers: Sequence[ops.Experts]) -> None:
        self._layers = {op.up: number for number, op in enumerate(layers)}
        self.most_slots = max(op.count for op in layers)

    @property
    def cache_bytes(self) -> int:
        """What it could give back."""
        return max(self.slots - self.least_slots, 0) * self.slot_bytes

    def holds(self, op: ops.Experts) -> bool:
        return op.up in self._layers

    def resize(self, size: float) -> bool:
        """Aim at so many `cache_bytes`, and say whether anything changed."""
        slots = min(self.least_slots + int(max(size, 0) // self.slot_bytes), self.most_slots)
        before = self.slots
        if slots != before:
            self.keep(slots)
        return self.slots != before

    def share_with(self, worker: ExpertWorker, missed: float) -> None:  # noqa: B027
        """Before `load`: offer it the CPU for misses, expected to be that share of the experts."""

    def look_ahead(self, steps: Sequence[ops.Op], missed: float) -> None:  # noqa: B027
        """Show it the routers, among unfused ops, so that it may fetch experts early."""

    def fetched_ahead(self) -> int:
        """Of the misses so far, those that it had asked for a layer early."""
        return 0

    def cpu_counts(self) -> tuple[int, int]:
        """Of the misses so far, those that the CPU computed, and those that it was late with."""
        return 0, 0

    @abstractmethod
    def load(self, progress: Callable[[int], None]) -> None:
        """`progress` gets the bytes done, and may raise to give up."""

    @abstractmethod
    def keep(self, slots: int) -> None:
        """Set `slots`, in order with queued steps. It may stay lower for want of memory."""

    @abstractmethod
    def lower(self, op: ops.Experts, frame: StepFrame, config: Mapping[str, int]) -> list[Any]:
        """The backend's launches, among which plain functions are calls on the host."""

    @abstractmethod
    def counts(self) -> tuple[int, int]:
        """Hits and misses so far, in steps that decode."""

    @abstractmethod
    def close(self) -> None: ...
