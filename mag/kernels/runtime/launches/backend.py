"""What a backend adds to `Backend` if its ops are launches at fixed addresses."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import torch

from mag.kernels.ir.control import FIRST_SLOTS
from mag.kernels.ir.graph import Graph
from mag.kernels.ir.ops import Experts, KVCache, Op
from mag.kernels.ir.ops.ngram_embedding import NgramEmbedding
from mag.kernels.ir.weights import KvType
from mag.kernels.memory.expert_cache import ExpertCache
from mag.kernels.memory.frame import PinnedTable, StepFrame
from mag.kernels.memory.pool import Arena
from mag.kernels.memory.slabs import Slabs
from mag.kernels.runtime.backend import Backend
from mag.kernels.runtime.step import Config, Program, SampledTokens

Launch = TypeVar("Launch")


class LaunchBackend(Backend, Generic[Launch]):
    """Turns ops into launches, and lists of launches into programs. It can be a `Guest`."""

    slabs: Slabs | None = None  # takes the place of `arena`, on a device that has none
    lists_states = False  # whether its kernels find a state in slabs by `StepFrame.slot_offsets`
    least_saving = 1  # tokens of KV that reading common prefixes together must save, to pay

    @abstractmethod
    def arena(self, size: int) -> Arena: ...

    @abstractmethod
    def page_bytes(self, kv_cache: KVCache, kv: KvType) -> int:
        """The KV cache's part of one page."""

    @abstractmethod
    def lower(self, op: Op, frame: StepFrame, config: Config) -> list[Launch]: ...

    @abstractmethod
    def program(self, launches: Sequence[Launch]) -> Program:
        """Waits for compilation, and runs nothing."""

    @abstractmethod
    def expert_cache(self, layers: Sequence[Experts], model: str) -> ExpertCache:
        """A home for experts that do not fit here. `model` identifies their weights."""

    def read_back(self, tokens: torch.Tensor) -> SampledTokens:
        """As they are after the programs queued so far. It waits for none."""
        on_host = tokens.to("cpu", non_blocking=True, copy=True)
        return SampledTokens(self.fence(), on_host)

    def pinned_table(self, op: NgramEmbedding, pause: Callable[[], None]) -> PinnedTable:
        """For an op that has `pinned_table_bytes`. It calls `pause` now and then."""
        raise TypeError(f"{self.device_name} leaves n-grams to the host")

    def offload_fault(self, layers: Sequence[Experts]) -> str:
        """Why `expert_cache` could not hold these, though the level below has room; else empty."""
        return ""

    def compile(self, launches: Iterable[Launch]) -> list[Future[Any]]:
        """Start compiling, off this thread, whatever these launches still need."""
        return []

    def most_sessions(self, graph: Graph) -> int:
        """Where one slab has the recurrent state of every slot, there are few of those."""
        in_one = self.slabs and graph.recurrent and not self.lists_states
        return FIRST_SLOTS if in_one else super().most_sessions(graph)

    def remarks(self) -> Mapping[str, str]:
        if not self.slabs:
            return {}
        return {"memory": f"held in slabs, which takes more of it: {self.slabs.reason}"}


def launching(backend: Backend) -> LaunchBackend[Any]:
    """A backend that is to run part of a model, as its spec's `splits` has promised."""
    if not isinstance(backend, LaunchBackend):
        raise TypeError(f"{backend.device_name} cannot run part of a model")
    return backend
