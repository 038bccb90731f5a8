"""The MLX backend: Metal on Apple Silicon, and elsewhere MLX's CPU build, which is for testing."""

from __future__ import annotations

import logging
import platform
import time
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import torch

from mag.kernels.backends.mlx import matrices, metal
from mag.kernels.backends.mlx.runtime import MlxRuntime
from mag.kernels.backends.mlx.sizes import LEAST_GROUP
from mag.kernels.backends.mlx.step_queue import StepQueue
from mag.kernels.backends.mlx.vetting import Vetting
from mag.kernels.backends.sources import source_digest
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import BF16, KvType, Weight
from mag.kernels.runtime.backend import Backend, GraphSetup, Weights
from mag.kernels.runtime.step import Config, Fence, Program

_CACHED_BYTES = 512 << 20  # of freed buffers that MLX keeps for the next step
_PAST = 570  # tokens: over several pages, and over the longest span of a Metal kernel
log = logging.getLogger(__name__)


class MlxBackend(Backend):
    """A step is a function of arrays. MLX computes padding too, so the sizes lie close together."""

    name = "mlx"
    device = torch.device("cpu")  # its memory is the host's
    fused = False  # `mx.compile` fuses what MLX can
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
        self._vetting = Vetting()
        self._queues: weakref.WeakSet[StepQueue] = weakref.WeakSet()
        mx.set_cache_limit(_CACHED_BYTES)
        if on_gpu:
            mx.set_wired_limit(self._working_set)
        else:
            log.warning("MLX has no Metal here and is slow; --device cpu is the one for CPUs")

    @property
    def device_name(self) -> str:
        return self.name

    @cached_property
    def fingerprint(self) -> str:
        digest = source_digest(Path(__file__).parent, ".py", ".metal")
        device, version = mx.device_info()["device_name"], vars(mx)["__version__"]
        system = f"{platform.system()} {platform.release()}"
        return f"{device} (MLX), {system}, {version}, {self.dtype}, {digest[:16]}"

    def runtime(self, setup: GraphSetup, weights: Weights) -> MlxRuntime:
        runtime = MlxRuntime(
            self,
            setup,
            weights,
            half=self.dtype,
            metal=self.metal,
            compiled=self.compiled,
            vetting=self._vetting,
        )
        self._queues.add(runtime.queue)
        return runtime

    def pack(self, weight: Weight) -> Any:
        return matrices.pack(weight, self.dtype)

    def candidates(self, op: ops.Op, shape: Shape, kv: KvType) -> Sequence[Config]:
        """MLX's own ops, and then the Metal kernels."""
        return [{}, *(metal.candidates(op, shape) if self.metal else ())]

    def rivals(self, op: ops.Op, shape: Shape, kv: KvType) -> Mapping[str, Config]:
        """None of mag's own kernels is a default here, so each gets a verdict."""
        return {
            "Metal, " + " ".join(f"{key}={value}" for key, value in config.items()): config
            for config in self.candidates(op, shape, kv)[1:]
        }

    def checked_past(self, op: ops.Op, shape: Shape, kv: KvType) -> int:
        """The Metal kernels read pages only for what came before the step."""
        return _PAST * (isinstance(op, ops.Attention) and len(self.candidates(op, shape, kv)) > 1)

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
        for queue in self._queues:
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
