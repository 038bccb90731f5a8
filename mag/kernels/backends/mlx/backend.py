"""The MLX backend: Metal on Apple Silicon, and elsewhere MLX's CPU build, which is for testing."""

from __future__ import annotations

import hashlib
import logging
import platform
import time
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import torch

from mag.kernels.backends.mlx import matrices, metal
from mag.kernels.backends.mlx.records import record_words
from mag.kernels.backends.mlx.sizes import LEAST_GROUP
from mag.kernels.backends.mlx.step_queue import StepQueue
from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import BF16, KvType, Weight
from mag.kernels.memory.pool import Arena, HostArena
from mag.kernels.runtime.backend import Backend, Config, Fence, Program, StepFrame

_CACHED_BYTES = 512 << 20  # of freed buffers that MLX keeps for the next step
log = logging.getLogger(__name__)


class MlxBackend(Backend[None]):
    """`MlxExecutor` runs its steps. MLX computes padding too, so the sizes lie close together."""

    name = "mlx"
    device = torch.device("cpu")  # its memory is the host's
    session_buckets = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
    token_buckets = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512)

    def __init__(
        self,
        *,
        dtype: mx.Dtype | None = None,
        compiled: bool | None = None,
        kernels: metal.MetalKernels | None = None,
    ) -> None:
        """On a CPU the defaults differ: float16 is slow there, and a fused kernel takes seconds."""
        self._on_gpu = on_gpu = mx.metal.is_available() and mx.default_device().type == mx.gpu
        self.dtype = dtype or (mx.float16 if on_gpu else mx.float32)
        self.half = torch.float16 if self.dtype == mx.float16 else torch.float32
        self.compiled = on_gpu if compiled is None else compiled
        self.metal = kernels or (metal.MetalKernels(mx.fast.metal_kernel) if on_gpu else None)
        self.verdicts: dict[str, bool] = {}  # whether a Metal kernel has matched the reference
        self.queues: weakref.WeakSet[StepQueue] = weakref.WeakSet()
        mx.set_cache_limit(_CACHED_BYTES)
        if on_gpu:
            mx.set_wired_limit(self._working_set)
        else:
            log.warning("MLX has no Metal here and is slow; --device cpu is the one for CPUs")

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for source in sorted(Path(__file__).parent.rglob("*")):
            if source.suffix in (".py", ".metal"):
                digest.update(source.read_bytes())
        device, version = mx.device_info()["device_name"], vars(mx)["__version__"]
        system = f"{platform.system()} {platform.release()}"
        return f"{device} (MLX), {system}, {version}, {self.dtype}, {digest.hexdigest()[:16]}"

    def arena(self, size: int) -> Arena:
        return HostArena(size)

    def pack(self, weight: Weight) -> Any:
        return matrices.pack(weight, self.dtype)

    def page_bytes(self, kv_cache: ops.KVCache, kv: KvType) -> int:
        return 4 * PAGE_TOKENS * kv_cache.heads * record_words(kv_cache, kv)

    def candidates(self, op: ops.Op, shape: Shape, kv: KvType) -> Sequence[Config]:
        """MLX's own ops, and then the Metal kernels."""
        return [{}, *(metal.candidates(op, shape) if self.metal else ())]

    def lower(self, op: ops.Op, frame: StepFrame, config: Config) -> list[None]:
        """There is nothing to compile ahead."""
        return []

    def compile(self, launches: Iterable[None]) -> list[Future[Any]]:
        return []

    def program(self, launches: Sequence[None]) -> Program:
        raise TypeError("MLX runs no launches: use `select.executor_for`")

    def rounds_to_8_bits(self, op: ops.Op, kv: KvType) -> bool:
        """Weights in groups that are too small for MLX, and inputs that become bfloat16."""
        layouts = {weight.layout for weight in op.find(Weight)}
        short = BF16 in layouts and op.heavy and self.dtype == mx.float16
        return short or any(0 < layout.group < LEAST_GROUP for layout in layouts)

    def free_bytes(self) -> int:
        free = super().free_bytes()
        return (
            min(free, max(0, self._working_set - mx.get_active_memory())) if self._on_gpu else free
        )

    def seconds(self, program: Program) -> float:
        """A harness's programs wait for their results."""
        mx.eval(self._ballast.max())
        start = time.perf_counter()
        program()
        return time.perf_counter() - start

    def bandwidth(self) -> float:
        times = [self.seconds(lambda: mx.eval(self._ballast.max())) for _ in range(3)]
        return self._ballast.nbytes / min(times)

    def fence(self) -> Fence:
        """It has passed already: only this thread may store the results of queued steps."""
        for queue in self.queues:
            queue.settle()
        return Fence()

    def idle(self) -> None:
        vars(self).pop("_ballast", None)
        mx.clear_cache()

    @cached_property
    def _ballast(self) -> mx.array:
        """Larger than the caches."""
        return mx.ones(1 << 26 if self._on_gpu else 1 << 23)

    @property
    def _working_set(self) -> int:
        return int(mx.device_info()["max_recommended_working_set_size"])
