"""What every backend provides.

A backend that turns ops into kernel launches subclasses `LaunchBackend`, and has `LaunchRuntime`
for its `GraphRuntime`. Any other writes its own, with a `DeviceStep` and a `Probe`.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch

from mag.hardware import available_memory, usable_threads
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops import Case, KVCache, Op, Value
from mag.kernels.ir.ops.ngram_embedding import NgramEmbedding
from mag.kernels.ir.weights import KvType, Weight
from mag.kernels.memory.expert_cache import ExpertCache
from mag.kernels.memory.pool import Pool
from mag.kernels.memory.tables import Tables
from mag.kernels.planning.device import DeviceKind
from mag.kernels.runtime.step import Config, DeviceStep, Fence, Probe, Program, StepPlan

Activations = Literal["auto", "f16"]  # `auto` lets kernels round activations to 8 bits
Weights = Mapping[Weight, torch.Tensor]  # matrices as `pack` left them; the rest float32
Where = Mapping[Weight | KVCache, int]  # a stage's number, for what is on one stage only

_LEAST_PROBED = 16 << 20


@dataclass(frozen=True)
class Saving:
    """Leave to keep a graph's packed weights on disk."""

    identity: str  # differs whenever the weights may
    disk_bytes: int  # for those of all models


class Backend(ABC):
    """One device: its kernels, its memory and its clock."""

    name: str  # for reports
    device: torch.device  # where torch computes for it; as a rule, also where its tensors are
    half: torch.dtype  # how a `half` value is held
    session_buckets: tuple[int, ...]  # sizes of decode steps, ascending
    token_buckets: tuple[int, ...]  # sizes of prefill steps, ascending
    verify_buckets: tuple[int, ...] = (2, 4, 8, 16)  # tokens in steps that verify drafts
    slow_builds = False  # whether making a step takes as long as running it many times
    unified = False  # whether it is a GPU whose memory is the host's
    unproven = False  # whether its driver must pass `checks.spot_check` before it serves
    fused = True  # whether it takes the ops that `planning.fusion` makes
    kind: DeviceKind = "gpu"  # what computes, for the cost model
    usual_depth = 32768  # tokens in KV over all sessions, at which kernels are tuned
    unused: Callable[[], int] | None = None  # set by its budget: the bytes free within the cap

    @property
    def device_name(self) -> str:
        """As `--device` names it."""
        return str(self.device)

    @cached_property
    def in_ram(self) -> bool:
        """Whether what it holds takes the host's memory, and is budgeted so."""
        return self.device.type == "cpu"

    @cached_property
    def label(self) -> str:
        """As status and limits name it. Whoever opens a device twice sets it."""
        return self.device_name

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Device, toolchain and kernel source: what tuning results are valid for."""

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A tensor that its kernels can read and write."""
        return torch.zeros(tuple(shape), dtype=dtype, device=self.device)

    def held(self, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous copy that its kernels can read."""
        return self.zeros(tensor.shape, tensor.dtype).copy_(tensor)

    @abstractmethod
    def pack(self, weight: Weight) -> torch.Tensor:
        """A matrix, or a stack of them, rearranged for this backend's kernels."""

    def pack_all(
        self, matrices: Sequence[Weight], graph: Graph, saving: Saving | None
    ) -> Generator[torch.Tensor, None, None]:
        """`pack` for each in turn. It may read ahead, or save its results for the next load."""
        yield from map(self.pack, matrices)

    @abstractmethod
    def candidates(self, op: Op, shape: Shape, kv: KvType) -> Sequence[Config]:
        """Ways to run the op: the default, then the others, most promising first."""

    def fused_further(self, steps: Sequence[Op], shape: Shape) -> Sequence[Op]:
        """An unsplit model's fused ops, with some as ops of its own that it has kernels for."""
        return steps

    def own_cases(self) -> Mapping[str, Case]:
        """Of those ops, for `mag doctor`."""
        return {}

    @abstractmethod
    def runtime(self, setup: GraphSetup, weights: Weights) -> GraphRuntime:
        """Set a graph up here. Its pools take memory only as items are held."""

    def most_sessions(self, graph: Graph) -> int:
        """That may run together here, as far as memory lets them."""
        return self.session_buckets[-1]

    def pinned_table_bytes(self, op: NgramEmbedding) -> int:
        """The RAM in which its own kernels could look the op's rows up; 0 if they cannot."""
        return 0

    def share(self, count: int) -> None:  # noqa: B027
        """Before its first use: it is one of so many that work at once on the same hardware."""

    def rivals(self, op: Op, shape: Shape, kv: KvType) -> Mapping[str, Config]:
        """Candidates that `mag doctor` checks beside the default, by what it calls them."""
        return {}

    def checked_past(self, op: Op, shape: Shape, kv: KvType) -> int:
        """The tokens that must be in KV before a check of attention reaches all of its kernels."""
        return 0

    def rounds_to_8_bits(self, op: Op, kv: KvType) -> bool:
        """Whether it rounds the op's inputs or weights so, which a check must allow for."""
        return False

    def takes_lasting_memory(self, compiled: Iterable[Future[Any]]) -> bool:
        """Whether running these kernels once would cost memory until the process ends."""
        return False

    def remarks(self) -> Mapping[str, str]:
        """For `mag doctor`, by subject: what works here, but not in the usual way."""
        return {}

    def free_bytes(self) -> int:
        """What the device could still give, to mag or to another program."""
        return available_memory()

    def spare_bytes(self) -> int:
        """What it may take for a moment, as to pack weights or to measure itself."""
        return self.unused() if self.unused else self.free_bytes()

    def probe_bytes(self, most: int) -> int:
        """For a buffer whose reading is timed. With a small one, the bandwidth comes out low."""
        return min(max(self.spare_bytes() // 4, _LEAST_PROBED), most)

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
        data = np.ones(self.probe_bytes(1 << 28) // 8, np.uint64)
        parts = np.array_split(data, usable_threads())
        with ThreadPoolExecutor(len(parts)) as threads:

            def read() -> None:
                list(threads.map(np.ndarray.max, parts))

            return data.nbytes / min(self.seconds(read) for _ in range(3))

    def link_bandwidth(self) -> float:
        """Bytes a second that come to a GPU from the host's memory."""
        source = torch.zeros(self.probe_bytes(64 << 20), dtype=torch.uint8, pin_memory=True)
        target = self.zeros(source.shape, source.dtype)

        def copy() -> None:
            target.copy_(source, non_blocking=True)

        return source.nbytes / min(self.seconds(copy) for _ in range(3))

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


class Guest(NamedTuple):
    """A further device."""

    backend: Backend
    weight_bytes: int = 0  # that it is to get
    scratch_bytes: int = 0  # that it is expected to need besides
    room: float = float("inf")  # for pages, states and cached experts, where RAM is shared out


@dataclass(frozen=True)
class Split:
    """How a graph is laid out. Stage 0 is the executor's own backend, and the guests follow."""

    guests: Sequence[Guest] = ()
    where: Where = field(default_factory=dict)
    expert_caches: Mapping[int, ExpertCache] = field(default_factory=dict)  # by stage
    even: bool = False  # whether its stages are alike, and have like shares of the layers
    pins_tables: bool = False  # whether n-gram tables are read into RAM, for the kernels of stage 0

    @property
    def whole(self) -> bool:
        """Whether all of the graph is on the executor's own backend."""
        return not (self.guests or self.expert_caches)


@dataclass(frozen=True)
class GraphSetup:
    """A graph, and the most that will be asked of it."""

    graph: Graph
    kv: KvType
    context: int  # tokens of one session
    sessions: int  # in a step
    rows: int  # in a step
    pages: int  # items of the pool
    states: int  # likewise
    split: Split


class StageRuntime(Protocol):
    """One device's share of a `GraphRuntime`."""

    weights: Weights
    pages: Pool
    states: Pool
    configs: dict[str, Config]

    @property
    def weight_bytes(self) -> int: ...

    @property
    def scratch_bytes(self) -> int: ...


class GraphRuntime(ABC):
    """A graph on its devices: its weights, pools and tables, and the steps that use them.

    Sizes, `weights`, `tables` and `configs` are those of the first device. Pools span all.
    """

    weights: Weights
    tables: Tables
    pages: Pool
    states: Pool
    configs: dict[str, Config]  # tuned ones, by `task_key`; they apply to steps made later
    guests: Sequence[StageRuntime] = ()  # those of the split, in its order
    overlapping = 1  # stages that can each work on another step

    def settle(self, slot: int | None = None) -> None:  # noqa: B027
        """Where steps overlap, hand every stage the rest of those that a session, or any, is in.

        Only then is other work on its pages and state in order with them.
        """

    @property
    @abstractmethod
    def weight_bytes(self) -> int: ...

    @property
    @abstractmethod
    def scratch_bytes(self) -> int:
        """All else outside the pools. It grows to what the largest step built so far needs."""

    @abstractmethod
    def load(self, progress: Callable[[int], None], saving: Saving | None) -> None:
        """Put the weights in place. `progress` gets the bytes done, and may raise to give up."""

    @abstractmethod
    def step(self, plan: StepPlan) -> DeviceStep: ...

    @abstractmethod
    def probe(
        self,
        steps: Sequence[Op],
        shape: Shape,
        given: Sequence[Value],
        outputs: Sequence[Value],
        config: Config | None = None,
    ) -> Probe:
        """On the first device. `config` overrides the tuned ones, for ops that have outputs."""

    @abstractmethod
    def close(self) -> None:
        """Give back the pools. The weights go with their last reference."""

    def places(self, steps: Sequence[Op]) -> Sequence[int | None]:
        """The stage of each of a step's ops; `None` for one whose weights are offloaded."""
        return [0] * len(steps)

    def compile_op(self, stage: int, op: Op, shape: Shape, config: Config) -> None:
        """Start compiling one way to run an op of that stage."""
        self.probe([op], shape, op.inputs, op.outputs, config).compile()

    def tuned_as(self, shape: Shape) -> Shape:
        """The size of step whose tuning results this one follows."""
        return shape
