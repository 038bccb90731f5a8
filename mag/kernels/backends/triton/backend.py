"""Runs ops on a GPU: each program is a CUDA or HIP graph of Triton kernels."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
import triton

from mag.errors import MagError
from mag.hardware import available_memory, usable_threads
from mag.hardware.gpu import describe_gpus
from mag.hardware.nvml import system_nvml
from mag.kernels.backends.sources import source_digest
from mag.kernels.backends.triton.attention import pages
from mag.kernels.backends.triton.core.launch import (
    Card,
    Launch,
    Site,
    announced,
    packing_of,
)
from mag.kernels.backends.triton.core.packer import Packer, needing_room
from mag.kernels.backends.triton.core.packing import dtype_of, matrix_bytes
from mag.kernels.backends.triton.core.registry import CANDIDATES, LOWERINGS
from mag.kernels.backends.triton.driver.binary import Binary, Variant
from mag.kernels.backends.triton.driver.compiler import Compiler
from mag.kernels.backends.triton.driver.kernels import CudaKernel, loaded
from mag.kernels.backends.triton.driver.memory import (
    CudaMemory,
    DeviceArena,
    arena_fault,
    can_pin,
    pinned,
    pinning_cap,
)
from mag.kernels.backends.triton.driver.rocm import HipMemory, runtime
from mag.kernels.backends.triton.gemm import hyper_connection
from mag.kernels.backends.triton.moe.offload import StreamedExperts, layer_bytes
from mag.kernels.backends.triton.rows import ngrams
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.ngram_embedding import NgramEmbedding
from mag.kernels.ir.weights import KvType, Weight
from mag.kernels.memory.expert_cache import ExpertCache
from mag.kernels.memory.frame import PinnedTable, StepFrame
from mag.kernels.memory.pool import Arena, HostArena
from mag.kernels.memory.slabs import Slabs
from mag.kernels.runtime.backend import GraphSetup, Saving, Weights
from mag.kernels.runtime.launches.backend import LaunchBackend
from mag.kernels.runtime.launches.runtime import LaunchRuntime
from mag.kernels.runtime.step import Config, Fence, Program, SampledTokens

log = logging.getLogger(__name__)

_AMD_SHARED_BYTES = 64 << 10


class TritonKernels(LaunchBackend[Launch]):
    """The part of the backend that needs no GPU: packing and lowering for a described card."""

    name = "triton"
    half = torch.float16
    slow_builds = True
    least_saving = 16384
    session_buckets: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64)
    token_buckets: tuple[int, ...] = (32, 256, 1024, 4096)

    def __init__(self, device: torch.device, card: Card, *, ptx: bool) -> None:
        """Without `ptx`, kernels use their portable forms."""
        self.device, self.card, self._ptx = device, card, ptx

    def runtime(self, setup: GraphSetup, weights: Weights) -> LaunchRuntime:
        return LaunchRuntime(self, setup, weights)

    def pack(self, weight: Weight) -> torch.Tensor:
        with self._packer([weight]) as packer:
            return packer.fill(self._room_for(weight), weight)

    def pack_all(
        self, matrices: Sequence[Weight], graph: Graph, saving: Saving | None
    ) -> Generator[torch.Tensor, None, None]:
        with self._packer(matrices) as packer:
            for weight in matrices:
                yield packer.fill(self._room_for(weight), weight)

    def pinned_table_bytes(self, op: NgramEmbedding) -> int:
        own_ram = not (self.unified or pinning_cap())
        return sum(map(matrix_bytes, ngrams.head_weights(op))) * own_ram

    def pinned_table(self, op: NgramEmbedding, pause: Callable[[], None]) -> PinnedTable:
        def fill(part: torch.Tensor, weight: Weight) -> None:
            with self._packer([weight]) as packer:
                packer.fill(part, weight)
            pause()

        return ngrams.pin(op, self.pinned, fill, self.device)

    def page_bytes(self, kv_cache: ops.KVCache, kv: KvType) -> int:
        return pages.page_bytes(kv_cache, kv)

    def candidates(self, op: ops.Op, shape: Shape, kv: KvType) -> Sequence[Config]:
        return CANDIDATES[op](op, shape, kv, self.card)

    def fused_further(self, steps: Sequence[ops.Op], shape: Shape) -> Sequence[ops.Op]:
        alone = self.card.cuda_c and shape.rows == 1
        return tuple(hyper_connection.fused(steps)) if alone else steps

    def own_cases(self) -> Mapping[str, ops.Case]:
        made = self.fused_further(hyper_connection.example(), Shape(1, 1))
        return {op.tag: ops.Case(op, one_row=True) for op in made if len(made) == 1}

    def lower(self, op: ops.Op, frame: StepFrame, config: Config) -> list[Launch]:
        site = self.site(frame, config)
        LOWERINGS[op](op, site)
        return site.launches

    def site(self, frame: StepFrame, config: Config) -> Site:
        return Site(frame, self.card, config, ptx=self._ptx)

    def expert_cache(self, layers: Sequence[ops.Experts], model: str) -> ExpertCache:
        return StreamedExperts(self, layers, self.site, self.pinned)

    def pinned(self, size: int) -> torch.Tensor:
        """Bytes of the host's memory that kernels can read, from the start of a page."""
        return HostArena(size).data[:size]

    def _lasting(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def _room_for(self, weight: Weight) -> torch.Tensor:
        *stacked, rows, _ = weight.shape
        with needing_room(weight):
            size = math.prod(stacked) * packing_of(weight).size(rows)
            return self._lasting(size, dtype_of(weight))

    def _packer(self, weights: Sequence[Weight]) -> closing[Packer]:
        room = self.spare_bytes() - sum(weight.nbytes for weight in weights)
        return closing(Packer(weights, self.device, room))


class TritonBackend(TritonKernels):
    """Use it from one thread, the one that made it."""

    def __init__(self, index: int, *, ptx: bool = True, slabs: bool = False) -> None:
        """`slabs`, like MAG_SLABS=1, does without the driver's virtual memory calls."""
        device = torch.device("cuda", index)
        gpu: Any = torch.cuda.get_device_properties(device)
        self._gpu = gpu
        card = _card_of(gpu)
        card = card._replace(cuda_c=ptx and card.capability == 90)
        super().__init__(device, card, ptx=ptx and not card.gfx)
        cards = describe_gpus(system_nvml()) if getattr(gpu, "is_integrated", False) else ()
        self.unified = any(each.unified_memory for each in cards if each.index == index)
        _keep_torch_from_triton()
        torch.cuda.set_device(device)
        torch.cuda.synchronize(device)  # makes the context, which driver calls need
        self._memory = HipMemory(runtime(), index) if card.gfx else CudaMemory(index)
        if reason := _forcing(slabs) or arena_fault(self._memory, device):
            self.slabs = Slabs(device, reason)
            log.warning("%s holds its memory in slabs, which takes more of it: %s", device, reason)
        self._capturing, self._aside, self._reader = (torch.cuda.Stream(device) for _ in range(3))
        self._arenas: WeakSet[DeviceArena] = WeakSet()
        self._compiler = Compiler(card.target, min(usable_threads(), 16), self._load)

    @cached_property
    def fingerprint(self) -> str:
        digest = source_digest(Path(__file__).parent, ".py", ".cu", ".cuh")[:12]
        return f"{self._gpu.name}, Triton {triton.__version__}, kernels {digest}"

    def arena(self, size: int) -> Arena:
        arena = DeviceArena(self._memory, self.device, size)
        self._arenas.add(arena)
        return arena

    def pinned(self, size: int) -> torch.Tensor:
        return pinned(self._memory, size)

    def offload_fault(self, layers: Sequence[ops.Experts]) -> str:
        """Pinning is slow, so it is tried out only where it has a cap."""
        sizes = [layer_bytes(op) for op in layers]
        if not (system := pinning_cap()) or can_pin(self._memory, sizes):
            return ""
        return f"{system} does not let {sum(sizes) / (1 << 30):.1f} GiB of RAM be pinned"

    def remarks(self) -> Mapping[str, str]:
        if not (system := pinning_cap()):
            return super().remarks()
        capped = f"{system} caps pinned RAM; offloaded experts that exceed the cap run on the CPU"
        return {**super().remarks(), "offload": capped}

    def compile(self, launches: Iterable[Launch]) -> list[Future[Any]]:
        variants = dict.fromkeys(launch.variant for launch in launches)
        return [self._compiler.submit(variant) for variant in variants]

    def takes_lasting_memory(self, compiled: Iterable[Future[Any]]) -> bool:
        kernels = [each.result() for each in compiled if not (each.cancelled() or each.exception())]
        with torch.cuda.device(self.device):
            return any(isinstance(k, CudaKernel) and k.outgrows_stack() for k in kernels)

    def program(self, launches: Sequence[Launch]) -> Program:
        futures = [self._compiler.submit(launch.variant) for launch in launches]
        kernels = [future.result() for future in futures]
        graph, main, aside, forked = torch.cuda.CUDAGraph(), self._capturing, self._aside, False
        with torch.cuda.device(self.device), torch.cuda.stream(main):
            graph.capture_begin(self._pool_holder.pool(), capture_error_mode="relaxed")
            try:
                for side, run in groupby(zip(kernels, launches, strict=True), lambda p: p[1].aside):
                    if side and forked:
                        main.wait_stream(aside)
                    if side > 0:
                        aside.wait_stream(main)
                    forked = side > 0 or (forked and not side)
                    for kernel, launch in run:
                        kernel.launch(launch, (aside if side > 0 else main).cuda_stream)
            finally:
                if forked:
                    main.wait_stream(aside)
                graph.capture_end()
        return announced(launches, graph.replay)

    @cached_property
    def _pool_holder(self) -> Any:
        """A graph whose pool all others share. Of each pool, torch keeps 45 KB of RAM for ever."""
        graph, flag = torch.cuda.CUDAGraph(), torch.empty(1, device=self.device)
        graph.capture_begin(capture_error_mode="relaxed")
        flag.zero_()  # an empty graph is warned of. This one never runs
        graph.capture_end()
        return graph

    def seconds(self, program: Program) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(4):  # also keeps the device busy while the timed run is queued
            self._filler.sum()
        start.record(torch.cuda.current_stream(self.device))
        program()
        end.record(torch.cuda.current_stream(self.device))
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def bandwidth(self) -> float:
        data = torch.ones(self.probe_bytes(1 << 30) // 4, device=self.device)

        def read() -> None:
            data.sum()

        return data.nbytes / min(self.seconds(read) for _ in range(3))

    @cached_property
    def _filler(self) -> Any:
        return torch.ones(self._gpu.L2_cache_size // 2, device=self.device)

    def fence(self) -> Fence:
        return _EventFence(self.device)

    def read_back(self, tokens: torch.Tensor) -> SampledTokens:
        """On the steps' stream, a copy to the host would hold up the next step by 10 us."""
        kept, side = tokens + 0, self._reader  # a kernel, where `clone` is such a copy too
        side.wait_stream(torch.cuda.current_stream(self.device))
        kept.record_stream(side)
        with torch.cuda.stream(side):
            return super().read_back(kept)

    def free_bytes(self) -> int:
        """Of unified memory, CUDA takes the page cache for used, and ROCm offers only a part."""
        free = torch.cuda.mem_get_info(self.device)[0]
        if not self.unified:
            return free
        return min(free, available_memory()) if self.card.gfx else available_memory()

    def process_bytes(self) -> int:
        """The driver's figure for this process; 0 where it is not listed, as in some containers."""
        nvml = system_nvml()
        card = nvml.ask("DeviceGetHandleByUUID", f"GPU-{self._gpu.uuid}")
        users = card and nvml.ask("DeviceGetComputeRunningProcesses", card)
        return sum(user.usedGpuMemory or 0 for user in users or () if user.pid == os.getpid())

    def overhead_bytes(self) -> int:
        """At least what torch holds without using it."""
        unpooled = self.process_bytes() - sum(arena.backed_bytes for arena in self._arenas)
        reserved = torch.cuda.memory_reserved(self.device)
        return max(unpooled, reserved) - torch.cuda.memory_allocated(self.device)

    def idle(self) -> None:
        super().idle()
        self._compiler.rest()
        torch._C._cuda_clearCublasWorkspaces()  # 32 MiB, after a reference or an image
        torch.cuda.empty_cache()

    def close(self) -> None:
        self.idle()
        self._compiler.close()

    def _lasting(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """Torch keeps a pool for each stream. A weight in a freed temporary would pin all of it."""
        with torch.cuda.stream(self._aside):
            return super()._lasting(size, dtype)

    def _load(self, variant: Variant, binary: Binary) -> Any:
        if binary.shared_bytes > self.card.shared_bytes:
            raise MagError(
                f"kernel {variant.name} needs {binary.shared_bytes} bytes of shared memory, and "
                f"{self._gpu.name} has {self.card.shared_bytes}"
            )
        return loaded(variant, binary, self.card.target, self.device)


def _keep_torch_from_triton() -> None:
    """From 2.13, torch runs some products through Triton's launcher, which needs a C compiler.

    The references have such products, as in attention to a single token.
    """
    if overrides := getattr(torch.backends, "python_native", None):
        overrides.triton.disable()


def _forcing(slabs: bool) -> str:
    """Who asks for slabs, if anyone does."""
    if os.environ.get("MAG_SLABS", "").strip() not in ("", "0"):
        return "MAG_SLABS is set"
    return "the caller chose so" if slabs else ""


def _card_of(gpu: Any) -> Card:
    if torch.version.hip:
        gfx = gpu.gcnArchName.partition(":")[0]
        return Card(0, gpu.multi_processor_count, _AMD_SHARED_BYTES, gfx)
    if gpu.major < 8:
        raise MagError(f"{gpu.name} is older than Ampere, which mag needs: use --device cpu")
    capability = gpu.major * 10 + gpu.minor
    return Card(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


class _EventFence(Fence):
    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event()
        self._event.record(torch.cuda.current_stream(device))

    def passed(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        self._event.synchronize()
