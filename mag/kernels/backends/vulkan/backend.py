"""Runs ops through Vulkan: each program is a recorded command buffer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from mag.hardware import available_memory
from mag.hardware.amdgpu import free_set_aside
from mag.kernels.backends.sources import source_digest
from mag.kernels.backends.vulkan import weights
from mag.kernels.backends.vulkan.driver.adapters import Adapter
from mag.kernels.backends.vulkan.driver.gpu import GpuContext, gpu_of
from mag.kernels.backends.vulkan.driver.memory import Where
from mag.kernels.backends.vulkan.driver.queue import Queue
from mag.kernels.backends.vulkan.driver.tensor import DeviceTensor, empty
from mag.kernels.backends.vulkan.kernel import Dispatch, Kernel
from mag.kernels.backends.vulkan.lowering import pages
from mag.kernels.backends.vulkan.offload import HostExperts
from mag.kernels.backends.vulkan.program import Recording, pipelines_of
from mag.kernels.backends.vulkan.site import (
    CANDIDATES,
    LOWERINGS,
    MOST_THREADS,
    Abilities,
    ShaderSite,
)
from mag.kernels.ir import ops
from mag.kernels.ir.compact import codebook
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import KvType, Weight
from mag.kernels.memory.frame import StepFrame
from mag.kernels.memory.pool import Arena
from mag.kernels.memory.slabs import Slabs
from mag.kernels.runtime.backend import Activations, GraphSetup, Weights
from mag.kernels.runtime.launches.backend import LaunchBackend
from mag.kernels.runtime.launches.runtime import LaunchRuntime
from mag.kernels.runtime.step import Config, Fence, Program

_STREAMED = 8  # pieces of 16 bytes that a thread reads, when speeds are measured


class VulkanBackend(LaunchBackend[Dispatch]):
    """Torch's own work, such as decoding a file's weights, is done on the CPU."""

    name = "vulkan"
    device = torch.device("cpu")
    half = torch.float16
    slow_builds = lists_states = True
    least_saving = 1 << 62  # its attention reads a shared prefix once for each session
    session_buckets = (1, 2, 4, 8, 16, 32, 64)
    slabs: Slabs

    def __init__(self, adapter: Adapter, index: int = 0, activations: Activations = "auto") -> None:
        self._gpu, self._index = gpu_of(adapter), index
        self.abilities = Abilities(adapter, activations != "f16")
        self.slabs = _Buffers(self._gpu)
        self.unified = self.in_ram = adapter.unified
        self.unproven = adapter.kind != "software"  # which is for tests, and slow to check
        self.token_buckets = {
            "discrete": (32, 256, 1024, 4096) if adapter.fragment else (32, 256, 1024),
            "integrated": (32, 256, 1024),
            "software": (32, 256),
        }[adapter.kind]
        self.usual_depth = {"discrete": 32768, "integrated": 8192, "software": 256}[adapter.kind]
        self._codebooks: dict[str, torch.Tensor] = {}
        self._compiling: set[Future[Any]] = set()

    @property
    def device_name(self) -> str:
        return f"{self.name}:{self._index}"

    @cached_property
    def fingerprint(self) -> str:
        adapter, digest = (
            self.abilities.adapter,
            source_digest(Path(__file__).parent, ".py", ".slang"),
        )
        activations = "auto" if self.abilities.rounds else "f16"
        return f"{adapter.name}, {adapter.driver}, kernels {digest[:12]}, {activations} activations"

    def runtime(self, setup: GraphSetup, weights: Weights) -> LaunchRuntime:
        return LaunchRuntime(self, setup, weights)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return empty(self._gpu, shape, dtype).zero_()

    def pack(self, weight: Weight) -> torch.Tensor:
        return weights.put(self._gpu, weight)

    def arena(self, size: int) -> Arena:
        raise TypeError("Vulkan's memory is held in slabs")

    def page_bytes(self, kv_cache: ops.KVCache, kv: KvType) -> int:
        return pages.page_bytes(kv_cache, kv)

    def candidates(self, op: ops.Op, shape: Shape, kv: KvType) -> Sequence[Config]:
        return CANDIDATES[op](op, shape, kv, self.abilities)

    def rounds_to_8_bits(self, op: ops.Op, kv: KvType) -> bool:
        quantised = any(weight.layout.quantised for weight in op.find(Weight))
        return self.abilities.rounds and op.heavy and quantised

    def lower(self, op: ops.Op, frame: StepFrame, config: Config) -> list[Dispatch]:
        LOWERINGS[op](op, site := self._site(frame, config))
        *earlier, last = site.dispatches
        flops = op.cost(frame.shape, self.usual_depth, frame.kv).flops if op.heavy else 0
        return [*earlier, replace(last, flops=flops)]

    def expert_cache(self, layers: Sequence[ops.Experts], model: str) -> HostExperts:
        return HostExperts(self._gpu, self.slabs, layers, self._site)

    def compile(self, launches: Iterable[Dispatch]) -> list[Future[Any]]:
        kernels = dict.fromkeys(launch.kernel for launch in launches)
        futures = list(map(pipelines_of(self._gpu).submit, kernels))
        self._compiling = {each for each in (*self._compiling, *futures) if not each.done()}
        return futures

    def program(self, launches: Sequence[Dispatch]) -> Program:
        return Recording(self._gpu, launches)

    def remarks(self) -> Mapping[str, str]:
        if self.abilities.adapter.fragment:
            return {}
        return {"matrices": "its driver offers no cooperative matrices, so prompts are read slowly"}

    def free_bytes(self) -> int:
        self._gpu.queue.reached(0)  # which frees what it can
        free = self._gpu.memory.free_bytes()
        if not self.unified:
            return free
        return min(free, available_memory() + free_set_aside(self.abilities.adapter.pci_address))

    def fence(self) -> Fence:
        return _Submission(self._gpu.queue)

    def seconds(self, program: Program) -> float:
        self._filler.zero_()
        return self._gpu.queue.seconds(program)

    def bandwidth(self) -> float:
        return self._reading("device", self.probe_bytes(4 * self._filler.nbytes))

    def link_bandwidth(self) -> float:
        return self._reading("host", 64 << 20)

    def idle(self) -> None:
        super().idle()
        for future in self._compiling:
            future.cancel()
        self._gpu.queue.finish()

    @cached_property
    def _filler(self) -> DeviceTensor:
        """Larger than the device's caches."""
        sizes = {"discrete": 128 << 20, "integrated": 64 << 20, "software": 4 << 20}
        return empty(self._gpu, (sizes[self.abilities.adapter.kind],))

    def _reading(self, where: Where, size: int) -> float:
        each = 16 * _STREAMED * MOST_THREADS
        groups = max(size // each, 1)
        source = empty(self._gpu, (groups * each,), where=where).zero_()
        subgroup, constants = self.abilities.adapter.subgroups[0], (("PIECES", _STREAMED),)
        kernel = Kernel("stream", MOST_THREADS, subgroup, constants, (("source", "uint64_t"),))
        read = self.program(
            [Dispatch(kernel, (groups, 1, 1), kernel.layout.pack(source.data_ptr()))]
        )
        return source.nbytes / min(self.seconds(read) for _ in range(3))

    def _site(self, frame: StepFrame, config: Config) -> ShaderSite:
        return ShaderSite(frame, self.abilities, config, self._codebook)

    def _codebook(self, grid: str) -> torch.Tensor:
        if grid not in self._codebooks:
            self._codebooks[grid] = self.held(codebook(grid, self.device))
        return self._codebooks[grid]


class _Buffers(Slabs):
    """Each slab is a buffer, so a pool is not bound by the limit on one."""

    def __init__(self, gpu: GpuContext) -> None:
        super().__init__(torch.device("cpu"), "Vulkan's buffers are of a limited size")
        self._gpu = gpu

    def take(self, size: int) -> torch.Tensor:
        return empty(self._gpu, (size,))

    def give_back(self, slabs: list[torch.Tensor]) -> None:
        slabs.clear()
        self._gpu.queue.finish()


class _Submission(Fence):
    def __init__(self, queue: Queue) -> None:
        self._queue, self._number = queue, queue.submit()

    def passed(self) -> bool:
        return self._queue.reached(self._number)

    def wait(self) -> None:
        self._queue.wait(self._number)
