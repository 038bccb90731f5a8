"""The CPU backend."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from functools import cache

import torch

from mag.errors import MagError
from mag.hardware import usable_threads
from mag.hardware.cpu import describe_cpu
from mag.kernels.backends.cpu import packing, saved_weights
from mag.kernels.backends.cpu.build import INSTRUCTION_SETS, runnable
from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.mapped_experts import MappedExperts
from mag.kernels.backends.cpu.native import Native
from mag.kernels.backends.cpu.records import Record
from mag.kernels.backends.cpu.registry import CANDIDATES, LOWERINGS
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.weights import KvType, Weight
from mag.kernels.memory.frame import StepFrame
from mag.kernels.memory.pool import Arena, HostArena
from mag.kernels.runtime.backend import Activations, GraphSetup, Saving, Weights
from mag.kernels.runtime.launches.backend import LaunchBackend
from mag.kernels.runtime.launches.runtime import LaunchRuntime
from mag.kernels.runtime.step import Config, Program


class CpuBackend(LaunchBackend[Record]):
    """Kernels skip padding rows, so a few sizes of step serve for all."""

    name = "cpu"
    device = torch.device("cpu")
    half = torch.float32
    session_buckets = (1, 4, 16, 64)
    token_buckets = (16, 64, 256)
    verify_buckets = (4, 16)
    kind = "cpu"
    usual_depth = 2048

    def __init__(
        self,
        activations: Activations = "auto",
        *,
        instruction_set: str | None = None,
        threads: int | None = None,
    ) -> None:
        """By default, this CPU's fastest instruction set and all the threads that mag may use."""
        offered = runnable()
        if instruction_set and instruction_set not in offered:
            raise MagError(f"this CPU runs {', '.join(offered)}, but not {instruction_set!r}")
        self.activations = activations
        self._native = Native(
            INSTRUCTION_SETS[instruction_set or offered[0]], threads or usable_threads()
        )

    @property
    def fingerprint(self) -> str:
        kernels, threads = self._native.path.stem, self._native.threads
        return f"{_cpu_name()}, {threads} threads, {kernels}, {self.activations} activations"

    def share(self, count: int) -> None:
        self._native.threads = max(1, self._native.threads // count)

    def runtime(self, setup: GraphSetup, weights: Weights) -> LaunchRuntime:
        return LaunchRuntime(self, setup, weights)

    def expert_cache(self, layers: Sequence[ops.Experts], model: str) -> MappedExperts:
        return MappedExperts(self, layers, model)

    def arena(self, size: int) -> Arena:
        return HostArena(size)

    def pack(self, weight: Weight) -> torch.Tensor:
        return packing.pack(weight, self._native, packing.room_for(weight, self._native))

    def pack_all(
        self, matrices: Sequence[Weight], graph: Graph, saving: Saving | None
    ) -> Generator[torch.Tensor, None, None]:
        pack = self.pack
        if saving and saved_weights.LEAST_BYTES <= graph.weight_bytes <= saving.disk_bytes:
            pack = saved_weights.SavedWeights(graph, self._native, saving).pack
        yield from map(pack, matrices)

    def page_bytes(self, kv_cache: ops.KVCache, kv: KvType) -> int:
        return kv_cache.heads * sum(packing.head_bytes(kv_cache, kv))

    def candidates(self, op: ops.Op, shape: Shape, kv: KvType) -> Sequence[Config]:
        return CANDIDATES[op](op, shape)

    def lower(self, op: ops.Op, frame: StepFrame, config: Config) -> list[Record]:
        native, rounds = self._native, self.activations != "f16"
        return LOWERINGS[op](Builder(op, frame, config, native.isa, native.threads, rounds), op)

    def rounds_to_8_bits(self, op: ops.Op, kv: KvType) -> bool:
        weights = op.heavy and any(weight.layout.quantised for weight in op.find(Weight))
        keys = kv != "f16" and any(not (c.by_token or c.pooled) for c in op.find(ops.KVCache))
        return self.activations != "f16" and (weights or keys)

    def program(self, launches: Sequence[Record]) -> Program:
        return self._native.program(launches)

    def close(self) -> None:
        self._native.stop()


@cache
def _cpu_name() -> str:
    return describe_cpu().name
