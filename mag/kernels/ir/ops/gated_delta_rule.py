"""The gated delta rule of Gated DeltaNet, which is Qwen3.5's linear attention."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from mag.kernels.ir.ops.base import Case, Cost, Op, ReferenceState, Rounding, Shape, Value, Values
from mag.kernels.ir.ops.examples import array, wide
from mag.kernels.ir.ops.norm import RMSNorm, normed, random_norm
from mag.kernels.ir.ops.short_conv import (
    CausalConv1d,
    ShortConv,
    conv_states,
    convolved,
    random_conv,
)
from mag.kernels.ir.weights import KvType, Weight


@dataclass(frozen=True, eq=False)
class GatedDeltaRule(Op):
    """The gated delta rule, then `norm` on each head, times silu(z) or sigmoid(z).

    Its state is float32, heads x key_dim x value_dim in an order of the backend's choosing.
    At position 0 it counts as zero, whatever it holds.
    """

    out: Value
    qkv: Value  # [queries, keys, values]
    z: Value
    alpha: Value  # log decay = decay * softplus(alpha + bias), for each value head
    beta: Value  # write strength = sigmoid(beta)
    decay: Weight  # float32 [heads], negative
    bias: Weight  # float32 [heads]
    norm: RMSNorm
    key_heads: int
    tiled: bool  # value head h reads key head h % key_heads, else h // (heads / key_heads)
    conv: CausalConv1d | None = None  # fused: applied to qkv first; SiLU, and no bias
    sigmoid_gate: bool = False

    tag = "gated-delta-rule"
    heavy = True

    @classmethod
    def of(
        cls,
        qkv: Value,
        z: Value,
        alpha: Value,
        beta: Value,
        *,
        decay: Weight,
        bias: Weight,
        norm: RMSNorm,
        key_heads: int,
        tiled: bool,
        sigmoid_gate: bool = False,
    ) -> Self:
        options = key_heads, tiled, None, sigmoid_gate
        return cls(z.like(), qkv, z, alpha, beta, decay, bias, norm, *options)

    @property
    def heads(self) -> int:
        return self.alpha.width

    @property
    def value_dim(self) -> int:
        return self.z.width // self.heads

    @property
    def key_dim(self) -> int:
        return (self.qkv.width - self.z.width) // (2 * self.key_heads)

    @property
    def state_size(self) -> int:
        return self.z.width * self.key_dim

    @property
    def states(self) -> dict[object, tuple[int, ...]]:
        return {**conv_states(self.conv), self.decay: (self.heads, self.value_dim, self.key_dim)}

    @property
    def label(self) -> str:
        return f"delta {self.heads}x{self.key_dim}x{self.value_dim}"

    def cost(self, shape: Shape, depth: int, kv: KvType) -> Cost:
        moved = super().cost(shape, depth, kv).bytes + 8 * shape.sessions * self.state_size
        return Cost(moved, 6 * self.rows(shape) * self.state_size)

    def with_producer(self, producer: Op) -> Op | None:
        if isinstance(producer, ShortConv) and producer.fusable and not producer.conv.bias:
            return replace(self, qkv=producer.x, conv=producer.conv)
        return None

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch
        from torch.nn.functional import silu, softplus

        mixed, keys_width = convolved(s, v[self.qkv], self.conv), self.key_heads * self.key_dim
        heads = torch.arange(self.heads, device=s.device)
        source = heads % self.key_heads if self.tiled else heads // (self.heads // self.key_heads)
        qk = mixed[:, : 2 * keys_width].unflatten(-1, (2, self.key_heads, -1))[:, :, source]
        q, k = (qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).unbind(1)
        value = mixed[:, 2 * keys_width :].unflatten(-1, (self.heads, -1))
        decay = (s.read(self.decay) * softplus(v[self.alpha] + s.read(self.bias))).exp()
        strength = v[self.beta].sigmoid()
        state = s.tensors.get(self.decay, q.new_zeros(self.heads, self.key_dim, self.value_dim))
        out = []
        for t in range(len(mixed)):
            state = state * decay[t, :, None, None]
            error = value[t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + k[t, :, :, None] * (error * strength[t, :, None])[:, None]
            out.append(torch.einsum("hk,hkv->hv", q[t] * self.key_dim**-0.5, state))
        s.tensors[self.decay] = state
        gates = v[self.z].sigmoid() if self.sigmoid_gate else silu(v[self.z])
        return {self.out: normed(s, torch.stack(out), self.norm).flatten(1) * gates}

    def rounding(self, kv: KvType) -> Rounding:
        return Rounding(6e-7, 6e-4)

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {
            "delta-tiled": Case(cls.example(2, 6, 32, 32, True, True)),
            "delta-grouped": Case(cls.example(2, 4, 32, 64, False, False)),
            "delta-sigmoid": Case(
                replace(cls.example(1, 2, 32, 32, True, True), sigmoid_gate=True)
            ),
            "delta-wide": Case(cls.example(1, 2, 128, 128, True, True)),
        }

    @classmethod
    def example(
        cls, key_heads: int, heads: int, key_dim: int, value_dim: int, tiled: bool, fused: bool
    ) -> Self:
        width, values = 2 * key_heads * key_dim + heads * value_dim, heads * value_dim
        inputs = Value(width), Value(values), wide(heads), wide(heads)
        decay, bias = array(heads, mean=-0.5, spread=0.1), array(heads, mean=-2.0)
        norm, conv = random_norm(value_dim), random_conv(width) if fused else None
        return cls(Value(values), *inputs, decay, bias, norm, key_heads, tiled, conv)
