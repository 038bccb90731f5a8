"""The memory and the decode speed to expect of a model, from its op graph."""

from __future__ import annotations

from dataclasses import dataclass

from mag.kernels import ops
from mag.kernels.cost import kv_bytes_per_token, op_cost
from mag.kernels.fusion import fuse, without_last
from mag.kernels.graph import Shape
from mag.kernels.weights import KvType, Weight
from mag.library.device import Device
from mag.models import Model

_STATES = 3  # of an agent on the device: the live one and two checkpoints
# Measured with Qwen3.6-35B-A3B's shapes on an H100: scratch, code and the CUDA context; and the
# time of a step beyond its bytes, shared out over its fused ops.
_GPU_OVERHEAD_BYTES, _GPU_OP_SECONDS = (716 + 612) << 20, 3.2e-6
_CPU_OVERHEAD_BYTES = 128 << 20


@dataclass(frozen=True)
class Demand:
    """What a model asks of any device, for a decode step of `agents` sessions."""

    family: str
    quant: str
    context: int  # the length that it was trained for
    agents: int
    parameters: int
    weight_bytes: int
    state_bytes: int  # of one agent's recurrent layers
    token_bytes: float  # of keys and values
    token_flops: float  # of attending to one token
    step_bytes: float  # with no context
    step_flops: float
    step_ops: int

    @classmethod
    def of(cls, model: Model, agents: int, kv: KvType, repeats: int = 1) -> Demand:
        """`repeats`: how often the graph's layers follow each other in the whole model."""
        embed, *layers, head = without_last(fuse(model.graph)).ops
        times = {embed: 1, **dict.fromkeys(layers, repeats), head: 1}
        weights = {weight: n for op, n in times.items() for weight in op.find(Weight)}
        costs = [(op_cost(op, Shape(agents, 1), 0, kv), n) for op, n in times.items()]
        attention = [op for op in layers if isinstance(op, ops.Attention)]
        return cls(
            family=model.family,
            quant=model.quant,
            context=model.context,
            agents=agents,
            parameters=sum(weight.size * n for weight, n in weights.items()),
            weight_bytes=sum(weight.nbytes * n for weight, n in weights.items()),
            state_bytes=repeats * sum(map(_state_bytes, layers)),
            token_bytes=repeats * sum(kv_bytes_per_token(op.store, kv) for op in attention),
            token_flops=repeats * sum(4 * op.q.width for op in attention),
            step_bytes=sum(cost.bytes * n for cost, n in costs),
            step_flops=sum(cost.flops * n for cost, n in costs),
            step_ops=sum(times.values()),
        )

    def memory_bytes(self, device: Device, context: int) -> int:
        """With every agent at `context` tokens, and no prefix shared."""
        overhead = _GPU_OVERHEAD_BYTES if device.kind == "gpu" else _CPU_OVERHEAD_BYTES
        agent = _STATES * self.state_bytes + context * self.token_bytes
        return round(self.weight_bytes + overhead + self.agents * agent)

    def longest_context(self, device: Device) -> int:
        """The most tokens that each agent can hold. Zero if the weights do not fit."""
        room = device.memory_bytes - self.memory_bytes(device, 0)
        return max(0, min(self.context, int(room / max(1, self.agents * self.token_bytes))))

    def decode_rate(self, device: Device, context: int) -> float | None:
        """Tokens a second for each agent, while all decode."""
        if device.bandwidth is None:
            return None
        cached = self.agents * context
        if device.kind == "gpu":
            reading = (self.step_bytes + cached * self.token_bytes) / device.bandwidth
            return 1 / (reading + self.step_ops * _GPU_OP_SECONDS)
        return device.bandwidth / (self.step_bytes + cached * self.token_bytes)


def _state_bytes(op: ops.Op) -> int:
    rings = sum(ops.CONV_RING * found.weight.shape[0] for found in op.find(ops.Filter))
    return 4 * (rings + (op.heads * op.key_dim * op.value_dim if isinstance(op, ops.Delta) else 0))
