"""The memory and the decode speed to expect of a model, from its op graph."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mag.kernels.backends.mlx import sizes
from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import WEIGHT_LAYOUTS, KvType, Weight
from mag.kernels.planning.fusion import fuse, without_last
from mag.kernels.planning.layer_cost import STATES
from mag.kernels.planning.state_layout import SessionLayout
from mag.library.device import Device
from mag.models import Model

Steps = Mapping[ops.Op, int]  # the fused ops of a decode step, and how often each kind occurs

_TOKEN_TABLE_BYTES = 16 * 12  # for each token of the vocabulary: 16 sessions' logits and penalties
_PREFILL_ROWS = {"gpu": 4096, "cpu": 2 * 256}  # a CPU's activations are twice as wide
_GPU_OVERHEAD_BYTES = 1040 << 20  # measured on an H100: the CUDA context, code and workspace
# Fitted to four models' shapes on an H100: the share of its bandwidth at which bytes are read, and
# the time of an op beyond its bytes, with and without matrices or a cache to read.
_GPU_READ_SHARE, _GPU_OP_SECONDS, _GPU_ROW_OP_SECONDS = 0.83, 3.1e-6, 1.7e-6
# Fitted to SmolLM2 and Granite with AVX2: the share of the RAM's bandwidth at which weights are
# read, and the FLOPs of attention that take as long as reading a byte.
_CPU_READ_SHARE, _CPU_FLOPS_A_BYTE = 0.75, 3


@dataclass(frozen=True)
class Demand:
    """What a model asks of any device, for a decode step of `agents` sessions."""

    family: str
    quant: str
    context: int  # the length that it was trained for
    agents: int
    parameters: int
    vocabulary: int
    weight_bytes: int
    row_bytes: int  # of activations, in the op that needs the most
    state_bytes: int  # of one agent's recurrent layers and sliding windows
    page_bytes: int  # of keys and values, for `PAGE_TOKENS`
    step_bytes: float  # with no context
    attended: Sequence[Sequence[float]]  # window or 0, and the bytes and FLOPs for a token in it
    heavy_ops: int
    row_ops: int
    layers: int
    outer_bytes: int  # of weights: the embeddings and the head
    expert_bytes: int  # likewise, of routed experts
    expert_read: float  # their part of `step_bytes`
    mlx_growth: float  # of its weights, as MLX holds them

    @classmethod
    def of(cls, model: Model, agents: int, kv: KvType, steps: Steps | None = None) -> Demand:
        """`steps` may stand for the graph's, where its layers repeat."""
        steps = steps or dict.fromkeys(without_last(fuse(model.graph)).ops, 1)
        state_bytes = page_bytes = 0
        read, flops = Counter[int](), Counter[int]()
        for op, n in steps.items():
            if isinstance(op, ops.Attention):
                read[op.kv_cache.window] += n * round(op.kv_cache.bytes_per_token(kv))
                flops[op.kv_cache.window] += n * 4 * op.q.width
            if op.recurrent or op.appends_to:
                own = SessionLayout([op], lambda s: PAGE_TOKENS * round(s.bytes_per_token(kv)))
                state_bytes += n * own.state_bytes
                page_bytes += n * own.page_bytes
        weights, shape = weights_of(steps), Shape(agents, 1)
        weight_bytes = sum(weight.nbytes * n for weight, n in weights.items())
        heavy = sum(n for op, n in steps.items() if op.heavy)
        routed: Steps = {op: n for op, n in steps.items() if op.routed}
        assert model.graph.landmarks
        outer = {
            model.graph.landmarks.head,
            *(op.table for op in steps if type(op) is ops.Embedding),
        }
        return cls(
            family=model.family,
            quant=model.quant,
            context=model.context,
            agents=agents,
            parameters=sum(weight.size * n for weight, n in weights.items()),
            vocabulary=model.graph.vocabulary,
            weight_bytes=weight_bytes,
            row_bytes=max(_row_bytes(op) for op in steps if not op.outputs[0].per_session),
            state_bytes=state_bytes,
            page_bytes=page_bytes,
            step_bytes=sum(n * op.cost(shape, 0, kv).bytes for op, n in steps.items()),
            attended=[[window, read[window], flops[window]] for window in sorted(read)],
            heavy_ops=heavy,
            row_ops=sum(steps.values()) - heavy,
            layers=len(model.graph.landmarks.streams) - 1,
            outer_bytes=sum(weight.nbytes for weight in outer),
            expert_bytes=sum(weight.nbytes * n for weight, n in weights_of(routed).items()),
            expert_read=sum(n * op.cost(shape, 0, kv).bytes for op, n in routed.items()),
            mlx_growth=sum(_bytes_on_mlx(w) * n for w, n in weights.items()) / weight_bytes,
        )

    def on(self, device: Device) -> Demand:
        """With its weights at the size that they have there."""
        growth = self.mlx_growth if device.id == "mlx" else 1
        size, read = round(growth * self.weight_bytes), growth * self.step_bytes
        return replace(self, weight_bytes=size, step_bytes=read)

    def memory_bytes(self, device: Device, context: int) -> int:
        """With every agent at `context` tokens, and no prefix shared."""
        agent = STATES * self.state_bytes + math.ceil(context / PAGE_TOKENS) * self.page_bytes
        return self.weight_bytes + self.scratch_bytes(device) + self.agents * agent

    def scratch_bytes(self, device: Device) -> int:
        scratch = _PREFILL_ROWS[device.kind] * self.row_bytes + _TOKEN_TABLE_BYTES * self.vocabulary
        return scratch + (_GPU_OVERHEAD_BYTES if device.kind == "gpu" else 0)

    def longest_context(self, device: Device) -> int:
        """The most tokens that each agent can hold. Zero if the weights do not fit."""
        room = device.memory_bytes - self.memory_bytes(device, 0)
        pages = room // (self.agents * self.page_bytes) if self.page_bytes else self.context
        return min(self.context, pages * PAGE_TOKENS) if room >= 0 else 0

    def decode_rate(self, device: Device, context: int) -> float | None:
        """Tokens a second for each agent, while all decode."""
        if device.bandwidth is None:
            return None
        cache_bytes, cache_flops = self.attending(context)
        if device.kind == "cpu":
            attention = cache_bytes + cache_flops / _CPU_FLOPS_A_BYTE
            return device.bandwidth / (self.step_bytes / _CPU_READ_SHARE + attention)
        launches = self.heavy_ops * _GPU_OP_SECONDS + self.row_ops * _GPU_ROW_OP_SECONDS
        reading = (self.step_bytes + cache_bytes) / (_GPU_READ_SHARE * device.bandwidth)
        return 1 / (reading + launches)

    def attending(self, context: int) -> tuple[float, float]:
        """The bytes and FLOPs of a step's attention, with every agent at `context` tokens."""
        seen = [(self.agents * min(context, w or context), *cost) for w, *cost in self.attended]
        return sum(n * size for n, size, _ in seen), sum(n * flops for n, _, flops in seen)


def weights_of(steps: Steps) -> dict[Weight, int]:
    """Each with how many like it the model has. A tied head counts once."""
    return {weight: n for op, n in steps.items() for weight in op.find(Weight)}


def _bytes_on_mlx(weight: Weight) -> float:
    """A catalog file's mixture of types is taken for K-quants, which grow by 1.5 bits."""
    layout = weight.layout
    if layout not in WEIGHT_LAYOUTS:
        return weight.size * (layout.bits_per_weight + 1.5) / 8
    return weight.size * sizes.bits_per_weight(layout) / 8


def _row_bytes(op: ops.Op) -> int:
    return round(op.activation_bytes(Shape(1, 1))) + op.temporary_row_bytes
