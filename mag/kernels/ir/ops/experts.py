"""The routed experts of a mixture-of-experts (MoE) layer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from mag.kernels.ir.ops.base import Case, Cost, Op, ReferenceState, Rounding, Shape, Value, Values
from mag.kernels.ir.ops.examples import array, matrix, wide
from mag.kernels.ir.ops.expression import (
    ACTIVATIONS,
    PRODUCT,
    UP,
    Activation,
    Expression,
    maximum,
    minimum,
    read,
    sigmoid,
)
from mag.kernels.ir.ops.formula import UNCHANGED, Formula, faint
from mag.kernels.ir.weights import (
    F16,
    IQ1_M,
    IQ2_XS,
    IQ4_NL,
    MXFP4,
    NVFP4,
    Q4,
    Q4_K,
    Q4_MIN,
    Q5_K,
    Q5_MIN,
    Q6_K,
    KvType,
    Layout,
    Weight,
)

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """Routed experts: epilogue(sum over a token's experts of weight * (down(hidden) + bias))

    `hidden` is the epilogue of gate x and up x, or with no `gate`, of up x alone. Its vectors of
    weights run over all the experts' columns end to end, and so does `bias`.
    """

    out: Value
    x: Value
    ids: Value
    weights: Value
    gate: Weight | None
    up: Weight
    down: Weight
    hidden: Formula  # it reads no value
    epilogue: Formula = UNCHANGED  # fused; it has no mean and no weight
    bias: Weight | None = None

    tag = "experts"
    heavy = True
    routed = True
    independent_rows = True

    @classmethod
    def of(
        cls,
        x: Value,
        routing: tuple[Value, Value],
        gate: Weight | None,
        up: Weight,
        down: Weight,
        hidden: Activation | Expression = "silu",
        bias: Weight | None = None,
    ) -> Self:
        """An activation is that of the first product, which the second then multiplies."""
        if isinstance(hidden, str):
            hidden = ACTIVATIONS[hidden](PRODUCT) * (UP if gate else 1)
        formula = Formula.of(up.shape[0] * up.shape[1], hidden)
        return cls(x.like(wide=True), x, *routing, gate, up, down, formula, bias=bias)

    @property
    def stacks(self) -> list[Weight]:
        """Its matrices, which are what may be offloaded."""
        return [stack for stack in (self.gate, self.up, self.down) if stack]

    @property
    def count(self) -> int:
        return self.up.shape[0]

    @property
    def label(self) -> str:
        layouts = f"{self.up.layout.name}/{self.down.layout.name}"
        return f"experts {layouts} {self.ids.width} of {self.count}"

    @property
    def temporary_row_bytes(self) -> int:
        """Each routed expert's hidden values and result."""
        return 2 * self.ids.width * (self.up.shape[1] + self.x.width)

    def cost(self, shape: Shape, depth: int, kv: KvType) -> Cost:
        stacks, rows, share = self.stacks, self.rows(shape), self.ids.width / self.count
        read = sum(stack.nbytes for stack in stacks) * (1 - (1 - share) ** rows)
        flops = 2 * rows * sum(stack.size for stack in stacks) * share
        return Cost(self.activation_bytes(shape) + read, flops)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        x, ids, (_, inner, width) = v[self.x], v[self.ids], self.up.shape
        out = x.new_zeros(x.shape)

        def times(x: torch.Tensor, stack: Weight, e: int) -> torch.Tensor:
            return x @ s.read(stack, e, e + 1)[0].T

        for e in ids.flatten().unique().tolist():
            rows, ranks = (ids == e).nonzero(as_tuple=True)
            products = [times(x[rows], stack, e) for stack in (self.gate, self.up) if stack]
            (hidden,) = self.hidden.reference(s, v, inner, products, first=e * inner)
            y = times(hidden, self.down, e)
            if self.bias:
                y += s.read(self.bias, e * width, (e + 1) * width)
            out.index_add_(0, rows, y * v[self.weights][rows, ranks, None])
        return {self.out: self.epilogue.reference(s, v, self.out.width, [out])[0]}

    def valid_inputs(self, normal: Values, random: torch.Generator, *, timed: bool) -> Values:
        scores = normal[self.x].new_empty(len(normal[self.x]), self.count).normal_(generator=random)
        if not timed:  # few experts, since the reference reads each from the file
            scores[:, :: max(self.count // (2 * self.ids.width), 1)] += 100
        best = scores.topk(self.ids.width)
        routing = {self.ids: best.indices.int(), self.weights: best.values.softmax(-1)}
        return routing | faint(normal, self.epilogue)

    def rounding(self, kv: KvType) -> Rounding:
        return Rounding(6e-7, 8e-4, 1.5e-2)

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {
            "experts-gelu": Case(cls.example(MXFP4, IQ4_NL, Q5_MIN, 5, 2, 96, 160, True, "gelu")),
            "experts-relu2": Case(cls.example(None, Q6_K, NVFP4, 6, 3, 256, 96, False, "relu2")),
            "experts-compact": Case(cls.example(IQ2_XS, Q4_K, IQ1_M, 5, 2, 256, 256, True)),
            "experts-k": Case(cls.example(Q4_K, Q4_K, Q5_K, 5, 2, 256, 256, True)),
            "experts-mixed": Case(cls.example(Q4_MIN, F16, Q4, 6, 3, 160, 96, False)),
            "experts-biased": Case(cls.example(MXFP4, MXFP4, MXFP4, 5, 3, 160, 96, True).biased()),
        }

    def biased(self) -> Self:
        """With random biases, and gpt-oss's activation."""
        count, inner, width = self.up.shape
        gate, up = (minimum(each + array(count * inner), 1) for each in (PRODUCT, UP))
        hidden = Formula.of(count * inner, gate * sigmoid(1.702 * gate) * (maximum(up, -1) + 1))
        return replace(self, hidden=hidden, bias=array(count * width, spread=0.3))

    @classmethod
    def example(
        cls,
        gate: Layout | None,
        up: Layout,
        down: Layout,
        count: int,
        active: int,
        width: int,
        inner: int,
        residual: bool,
        activation: Activation = "silu",
    ) -> Self:
        stacks = (
            matrix(gate, count, inner, width) if gate else None,
            matrix(up, count, inner, width),
            matrix(down, count, width, inner),
        )
        op = cls.of(Value(width), (Value(active, "index"), wide(active)), *stacks, activation)
        added = Formula.of(width, read(wide(width)) + PRODUCT * 0.22)
        return replace(op, epilogue=added) if residual else op
