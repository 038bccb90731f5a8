"""The selective scan of Mamba-2's state-space layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from mag.kernels.ir.ops.base import Case, Cost, Op, ReferenceState, Rounding, Shape, Value, Values
from mag.kernels.ir.ops.examples import array, wide
from mag.kernels.ir.ops.short_conv import (
    CausalConv1d,
    ShortConv,
    conv_states,
    convolved,
    random_conv,
)
from mag.kernels.ir.weights import KvType, Weight


@dataclass(frozen=True, eq=False)
class SelectiveScan(Op):
    """Mamba-2's selective scan. With t = softplus(step + bias), for each head:

    state = state * exp(decay * t) + t * outer(B, x); out = (C @ state + skip * x) * silu(z)

    Head h reads B and C of group h // (heads / groups). Its state is kept as the delta rule's is.
    """

    out: Value
    xbc: Value  # [x of each head, B of each group, C of each group]
    z: Value
    step: Value  # for each head
    decay: Weight  # float32 [heads], negative
    bias: Weight  # float32 [heads]
    skip: Weight  # float32 [heads]
    groups: int
    conv: CausalConv1d | None = None  # fused: applied to xbc first

    tag = "selective-scan"
    heavy = True

    @classmethod
    def of(
        cls,
        xbc: Value,
        z: Value,
        step: Value,
        *,
        decay: Weight,
        bias: Weight,
        skip: Weight,
        groups: int,
    ) -> Self:
        return cls(z.like(wide=True), xbc, z, step, decay, bias, skip, groups)

    @property
    def heads(self) -> int:
        return self.step.width

    @property
    def head_dim(self) -> int:
        return self.z.width // self.heads

    @property
    def state_dim(self) -> int:
        return (self.xbc.width - self.z.width) // (2 * self.groups)

    @property
    def state_size(self) -> int:
        return self.z.width * self.state_dim

    @property
    def states(self) -> dict[object, tuple[int, ...]]:
        return {**conv_states(self.conv), self.decay: (self.heads, self.head_dim, self.state_dim)}

    @property
    def label(self) -> str:
        return f"scan {self.heads}x{self.state_dim}x{self.head_dim}"

    def cost(self, shape: Shape, depth: int, kv: KvType) -> Cost:
        moved = super().cost(shape, depth, kv).bytes + 8 * shape.sessions * self.state_size
        return Cost(moved, 6 * self.rows(shape) * self.state_size)

    def with_producer(self, producer: Op) -> Op | None:
        if isinstance(producer, ShortConv) and producer.fusable:
            return replace(self, xbc=producer.x, conv=producer.conv)
        return None

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch
        from torch.nn.functional import silu, softplus

        mixed = convolved(s, v[self.xbc], self.conv)
        x = mixed[:, : self.z.width].unflatten(-1, (self.heads, -1))
        both = mixed[:, self.z.width :].unflatten(-1, (2, self.groups, -1))
        b, c = both.repeat_interleave(self.heads // self.groups, 2).unbind(1)
        step = softplus(v[self.step] + s.read(self.bias))
        decay = (s.read(self.decay) * step).exp()
        state = s.tensors.get(self.decay, x.new_zeros(self.heads, self.state_dim, self.head_dim))
        out = []
        for t in range(len(mixed)):
            written = b[t, :, :, None] * (x[t] * step[t, :, None])[:, None]
            state = state * decay[t, :, None, None] + written
            out.append(torch.einsum("hn,hnd->hd", c[t], state))
        s.tensors[self.decay] = state
        y = torch.stack(out) + s.read(self.skip)[:, None] * x
        return {self.out: y.flatten(1) * silu(v[self.z])}

    def rounding(self, kv: KvType) -> Rounding:
        return Rounding(6e-7, 6e-4)

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {
            "scan": Case(cls.example(2, 6, 32, 32, False)),
            "scan-wide": Case(cls.example(1, 2, 128, 64, True)),
        }

    @classmethod
    def example(cls, groups: int, heads: int, state_dim: int, head_dim: int, fused: bool) -> Self:
        values, width = heads * head_dim, heads * head_dim + 2 * groups * state_dim
        weights = array(heads, mean=-0.5, spread=0.1), array(heads, mean=-2.0), array(heads)
        conv = random_conv(width, bias=array(width)) if fused else None
        return cls(wide(values), Value(width), Value(values), wide(heads), *weights, groups, conv)
