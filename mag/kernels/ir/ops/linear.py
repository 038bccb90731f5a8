"""Linear layers: one or more matrix multiplications of one input."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from mag.kernels.ir.ops.base import Case, Op, OpPart, ReferenceState, Rounding, Value, Values
from mag.kernels.ir.ops.examples import array, last_row, matrix, wide
from mag.kernels.ir.ops.expression import ACTIVATIONS, PRODUCT, UP, Expression, read, sigmoid
from mag.kernels.ir.ops.formula import UNCHANGED, Formula, faint
from mag.kernels.ir.ops.norm import random_norm
from mag.kernels.ir.ops.rowwise import sandwich
from mag.kernels.ir.ops.topk_router import TopKRouter
from mag.kernels.ir.weights import (
    F16,
    F32,
    Q4,
    Q4_K,
    Q5,
    Q6_K,
    Q8,
    WEIGHT_LAYOUTS,
    KvType,
    Layout,
    Weight,
)

if TYPE_CHECKING:
    import torch

_READ_AT_ONCE = 1 << 24  # weights; bounds the memory that the reference takes
_CHECKED_ROWS = 2048  # of a very tall matrix, such as the head


@dataclass(frozen=True)
class GEMM(OpPart):
    """One matrix multiplication of a `Linear`: out = epilogue(weight @ x, up @ x)."""

    out: Value
    weight: Weight
    up: Weight | None = None  # fused; its layout may differ from `weight`'s
    epilogue: Formula = UNCHANGED  # it has no mean

    tag = "gemm"

    @classmethod
    def of(cls, out: Value, weight: Weight, result: Expression, up: Weight | None = None) -> Self:
        return cls(out, weight, up, Formula.of(out.width, result))

    def reference(self, s: ReferenceState, v: Values, x: torch.Tensor) -> torch.Tensor:
        products = [_times(s, x, weight) for weight in (self.weight, self.up) if weight]
        return self.epilogue.reference(s, v, self.weight.shape[0], products)[0]


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """Matrix multiplications that share one input."""

    x: Value  # with a prologue, one of its values
    gemms: tuple[GEMM, ...]  # several when fused
    prologue: Formula | None = None  # fused: its first result, as a `half`, is the input
    outs: tuple[Value | None, ...] = ()  # fused: its results; the first is None if private
    route: TopKRouter | None = None  # fused: runs after the GEMMs, and may read one of them

    tag = "linear"
    heavy = True
    independent_rows = True

    @classmethod
    def of(
        cls,
        x: Value,
        weight: Weight,
        bias: Weight | None = None,
        *,
        scale: float = 1.0,
        wide: bool = False,
    ) -> Self:
        """`wide` keeps the result in float32, as logits and gates need."""
        out = Value(weight.shape[0], "float" if wide else "half", x.per_session)
        if not bias and scale == 1:
            return cls(x, (GEMM(out, weight),))
        return cls(x, (GEMM.of(out, weight, (PRODUCT + bias if bias else PRODUCT) * scale),))

    @property
    def result(self) -> Value:
        return self.gemms[0].out

    @property
    def label(self) -> str:
        rows = sum(gemm.out.width * (2 if gemm.up else 1) for gemm in self.gemms)
        largest = max((gemm.weight for gemm in self.gemms), key=lambda weight: weight.size)
        return f"linear {largest.layout.name} {rows}x{self.x.width}"

    def reference(self, s: ReferenceState, v: Values) -> Values:
        made = self.prologue.reference(s, v, self.x.width) if self.prologue else [v[self.x]]
        results = {gemm.out: gemm.reference(s, v, made[0]) for gemm in self.gemms}
        results |= {out: each for out, each in zip(self.outs, made, strict=False) if out}
        return results | self.route.reference(s, v | results) if self.route else results

    def valid_inputs(self, normal: Values, random: torch.Generator, *, timed: bool) -> Values:
        return faint(normal, *(gemm.epilogue for gemm in self.gemms))

    def abridged(self) -> Op:
        def last_rows(gemm: GEMM) -> GEMM:
            if gemm.epilogue.values or gemm.epilogue.weights:
                return gemm
            return replace(gemm, weight=_tail(gemm.weight), up=gemm.up and _tail(gemm.up))

        return replace(self, gemms=tuple(map(last_rows, self.gemms)))

    def rederived(self, s: ReferenceState, got: Values) -> Values:
        return self.route.reference(s, got) if self.route and self.route.logits in got else {}

    def rounding(self, kv: KvType) -> Rounding:
        """Fused GEMMs multiply errors, or have so few outputs that their errors vary more."""
        return Rounding(6e-7, 8e-4, 8e-3 if len(self.gemms) == 1 else 1.7e-2)

    @classmethod
    def cases(cls) -> dict[str, Case]:
        silu, gelu, relu2 = (ACTIVATIONS[name](PRODUCT) for name in ("silu", "gelu", "relu2"))
        activations = (
            GEMM.of(Value(40), matrix(Q8, 40, 96), gelu * UP, matrix(Q4, 40, 96)),
            GEMM.of(Value(24), matrix(Q5, 24, 96), relu2),
            GEMM.of(Value(32), matrix(Q8, 32, 96), PRODUCT * UP, matrix(Q8, 32, 96)),
        )
        mixed = (
            GEMM(wide(12), matrix(F32, 12, 256)),
            GEMM.of(Value(96), matrix(Q8, 96, 256), silu * UP, matrix(Q4_K, 96, 256)),
            GEMM(wide(1), matrix(F32, 1, 256)),
            GEMM.of(Value(40), matrix(Q6_K, 40, 256), PRODUCT * 0.5),
        )
        merged = replace(cls(wide(256), mixed).normed(), outs=(Value(256),))
        router = TopKRouter.of(mixed[0].out, 3, score="sigmoid", bias=array(12))
        summed = GEMM.of(wide(72), matrix(Q8, 72, 96), _added(PRODUCT, 72))
        head = cls.of(last_row(576), matrix(Q8, 203, 576), scale=0.125, wide=True)
        chain = sandwich(96)
        return {
            **{
                f"linear-{it.name}": Case(cls.example(it, 75, 768 if it.two_level else 608))
                for it in WEIGHT_LAYOUTS
            },
            "linear-activated": Case(cls(Value(96), activations)),
            "linear-merged": Case(merged),
            "linear-residual": Case(cls(Value(96), (summed,))),
            "linear-router": Case(replace(merged, route=router)),
            "linear-beside-top-k": Case(
                cls(Value(96), (summed,), route=TopKRouter.of(wide(70), 4))
            ),
            "linear-head": Case(head.normed()),
            **_biased_cases(),
            "linear-chain": Case(cls(chain.values[0], activations[1:], chain, (None, wide(96)))),
            "linear-norm-groups": Case(cls.example(Q8, 20, 1024).normed(group=512)),
        }

    @classmethod
    def example(cls, layout: Layout, rows: int, columns: int) -> Self:
        return cls.of(Value(columns), matrix(layout, rows, columns))

    def normed(self, group: int = 0) -> Self:
        """For cases: with a random norm for a prologue."""
        result = random_norm(self.x.width, group).of(read(self.x))
        return replace(self, prologue=Formula.of(self.x.width, result), outs=(None,))


def _added(y: Expression, width: int) -> Expression:
    return read(wide(width)) + y * 0.22 * sigmoid(wide(1))


def _biased_cases() -> dict[str, Case]:
    def gemm(layout: Layout, rows: int, scale: float = 1.0) -> GEMM:
        return GEMM.of(Value(rows), matrix(layout, rows, 96), (PRODUCT + array(rows)) * scale)

    def gated(layout: Layout, up: Layout, rows: int, gate: Expression) -> GEMM:
        result = ACTIVATIONS["silu"](gate) * (UP + array(rows))
        return GEMM.of(Value(rows), matrix(layout, rows, 96), result, matrix(up, rows, 96))

    plain = GEMM(Value(20), matrix(Q8, 20, 96))
    alike = gemm(Q8, 40), gemm(Q8, 17), gemm(Q8, 9, 0.5), plain, gemm(F16, 19)
    fused = (
        gated(Q8, Q4, 24, PRODUCT + array(24)),
        gated(F32, F32, 5, PRODUCT),
        GEMM.of(wide(18), matrix(Q5, 18, 96), _added(PRODUCT * array(1) + array(6), 18)),
    )
    return {
        "linear-bias": Case(Linear(wide(96), alike).normed()),
        "linear-bias-fused": Case(Linear(Value(96), fused)),
    }


def _times(s: ReferenceState, x: torch.Tensor, weight: Weight) -> torch.Tensor:
    import torch

    rows, columns = weight.shape
    step = max(1, _READ_AT_ONCE // columns)
    parts = (s.read(weight, at, min(at + step, rows)) for at in range(0, rows, step))
    return torch.cat([x @ part.T for part in parts], -1)


def _tail(weight: Weight) -> Weight:
    skipped = max(weight.shape[0] - _CHECKED_ROWS, 0)
    return replace(
        weight,
        shape=(weight.shape[0] - skipped, *weight.shape[1:]),
        read=lambda start, stop, device: weight.read(start + skipped, stop + skipped, device),
    )
