"""What a backend provides, and the addresses that it is given to do so."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import torch

from mag.hardware import available_memory, usable_threads
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops import CausalConv1d, Experts, KVCache, Op, Value
from mag.kernels.ir.weights import KvType, Weight
from mag.kernels.memory.pool import Arena
from mag.kernels.memory.slabs import Slabs
from mag.kernels.memory.tables import Tables

if TYPE_CHECKING:
    from mag.kernels.memory.expert_cache import ExpertCache

Activations = Literal["auto", "f16"]  # `auto` lets kernels round activations to 8 bits
Config = Mapping[str, int]  # one point of a kernel's search space
Program = Callable[[], None]  # queues a whole list of launches, with no Python for each
Launch = TypeVar("Launch")


class Ring(NamedTuple):
    """Pages of a windowed KV cache: a session's page p is at `p % pages` in its part."""

    address: int
    stride: int  # bytes from one session's part to the next
    pages: int
    page_bytes: int


@dataclass(frozen=True)
class StepFrame:
    """Where everything is, for steps of one shape. Addresses are multiples of 256."""

    shape: Shape
    kv: KvType
    tables: Tables
    values: Mapping[Value, int]  # dense [rows, width]; an op's outputs never overlap its inputs
    weights: Mapping[Weight, torch.Tensor]  # matrices as `pack` left them; the rest float32
    pages: Mapping[KVCache, int]  # its part of page 0, for a KV cache with no window
    page_bytes: int
    states: Mapping[
        CausalConv1d | Weight, int
    ]  # a convolution's part of slot 0's state, or by an op's `decay`
    state_bytes: int
    rings: Mapping[KVCache, Ring]  # of windowed KV caches, by slot
    # A step longer than RING_SPARE would overwrite what it must still read. The op that appends
    # then copies the window's pages to this longer ring (by row of the step), works there, and
    # copies the new window's pages back. All KV caches share its memory, which lasts for the step.
    staged_rings: Mapping[KVCache, Ring]
    temporary: Callable[[int], int]  # the address of so many bytes, for the current op alone


class Backend(ABC, Generic[Launch]):
    """Turns ops into launches, and lists of launches into programs."""

    name: str  # "triton" or "cpu"
    device: torch.device
    half: torch.dtype  # how a `half` value is held
    session_buckets: tuple[int, ...]  # sizes of decode steps, ascending
    token_buckets: tuple[int, ...]  # sizes of prefill steps, ascending
    verify_buckets: tuple[int, ...] = (2, 4, 8, 16)  # tokens in steps that verify drafts
    slow_builds = False  # whether making a step takes as long as running it many times
    unified = False  # whether it is a GPU whose memory is the host's
    slabs: Slabs | None = None  # takes the place of `arena`, on a device that has none

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Device, toolchain and kernel source: what tuning results are valid for."""

    @abstractmethod
    def arena(self, size: int) -> Arena: ...

    @abstractmethod
    def pack(self, weight: Weight) -> torch.Tensor:
        """A matrix, or a stack of them, rearranged without loss for this backend's kernels."""

    @abstractmethod
    def page_bytes(self, kv_cache: KVCache, kv: KvType) -> int:
        """The KV cache's part of one page."""

    @abstractmethod
    def candidates(self, op: Op, shape: Shape, kv: KvType) -> Sequence[Config]:
        """Ways to run the op: the default, then the others, most promising first."""

    @abstractmethod
    def lower(self, op: Op, frame: StepFrame, config: Config) -> list[Launch]: ...

    @abstractmethod
    def compile(self, launches: Iterable[Launch]) -> list[Future[Any]]:
        """Start compiling, off this thread, whatever these launches still need."""

    @abstractmethod
    def program(self, launches: Sequence[Launch]) -> Program:
        """Waits for compilation, and runs nothing."""

    def expert_cache(self, layers: Sequence[Experts], model: str) -> ExpertCache:
        """A home for experts that do not fit here. `model` identifies their weights."""
        from mag.kernels.backends.cpu.mapped_experts import MappedExperts

        return MappedExperts(self, layers, model)

    def rounds_to_8_bits(self, op: Op, kv: KvType) -> bool:
        """Whether it rounds the op's inputs or weights so, which a check must allow for."""
        return False

    def free_bytes(self) -> int:
        """What the device could still give, to mag or to another program."""
        return available_memory()

    def overhead_bytes(self) -> int:
        """What mag holds on the device beyond weights, tables and pools, such as a CUDA context."""
        return 0

    def seconds(self, program: Program) -> float:
        """Run a program once, with nothing of its own in the caches, and time it."""
        self._filler.max()
        start = time.perf_counter()
        program()
        return time.perf_counter() - start

    def bandwidth(self) -> float:
        """Bytes a second that the device reads from its memory."""
        parts = np.array_split(np.ones(1 << 25, np.uint64), usable_threads())
        with ThreadPoolExecutor(len(parts)) as threads:

            def read() -> None:
                list(threads.map(np.ndarray.max, parts))

            return (1 << 28) / min(self.seconds(read) for _ in range(3))

    @cached_property
    def _filler(self) -> Any:
        return np.ones(1 << 23, np.uint64)

    def fence(self) -> Fence:
        """A mark behind everything queued so far."""
        return Fence()

    def idle(self) -> None:
        """Let go of helpers, such as compiler processes, that the next use can start again."""
        vars(self).pop("_filler", None)

    def close(self) -> None:
        """Give back all threads and memory."""
        self.idle()


class Fence:
    """As it is, for a backend whose programs have finished when they return."""

    def passed(self) -> bool:
        return True

    def wait(self) -> None:
        """Returns once `passed`, without holding the GIL meanwhile."""
