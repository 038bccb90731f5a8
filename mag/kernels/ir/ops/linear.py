"""Linear layers: one or more matrix multiplications of one input."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from mag.kernels.ir.ops.act_and_mul import Activation, activated
from mag.kernels.ir.ops.base import Case, Op, OpPart, ReferenceState, Rounding, Value, Values
from mag.kernels.ir.ops.examples import array, last_row, matrix, wide
from mag.kernels.ir.ops.norm import RMSNorm, normed, random_norm
from mag.kernels.ir.ops.residual_add import added, faint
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
    """One matrix multiplication of a `Linear`, with its epilogue.

    y = activation(weight @ x + bias) * (up @ x + up_bias)
    out = residual + y * scale * sigmoid(gate)
    """

    out: Value
    weight: Weight
    scale: float = 1.0
    up: Weight | None = None  # fused; its layout may differ from `weight`'s
    residual: Value | None = None  # fused
    gate: Value | None = None  # fused
    activation: Activation = "linear"  # fused
    bias: Weight | None = None  # float32 [rows]
    up_bias: Weight | None = None  # fused; likewise

    tag = "gemm"

    @property
    def plain(self) -> bool:
        """Whether nothing is fused into it yet."""
        return self.activation == "linear" and not (self.up or self.residual)

    def gated(self, out: Value, activation: Activation, up: GEMM | None) -> GEMM:
        """activation(self) * up, where both are plain and unscaled."""
        alone = replace(self, out=out, activation=activation)
        return replace(alone, up=up.weight, up_bias=up.bias) if up else alone

    def reference(self, s: ReferenceState, v: Values, x: torch.Tensor) -> torch.Tensor:
        y = activated(_times(s, x, self.weight, self.bias), self.activation)
        if self.up:
            y = y * _times(s, x, self.up, self.up_bias)
        return added(v, y * self.scale, self.residual, self.gate)


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """Matrix multiplications that share one input."""

    x: Value
    gemms: tuple[GEMM, ...]  # several when fused
    norm: RMSNorm | None = None  # fused: applied to x first; one run spans the row
    out_normed: Value | None = None  # fused: where another op also reads the normalised x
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
        return cls(x, (GEMM(out, weight, scale, bias=bias),))

    @property
    def result(self) -> Value:
        return self.gemms[0].out

    @property
    def label(self) -> str:
        rows = sum(gemm.out.width * (2 if gemm.up else 1) for gemm in self.gemms)
        largest = max((gemm.weight for gemm in self.gemms), key=lambda weight: weight.size)
        return f"linear {largest.layout.name} {rows}x{self.x.width}"

    def with_residual(
        self, out: Value, residual: Value, scale: float, gate: Value | None
    ) -> Op | None:
        gemm = self.gemms[0]
        fused = replace(gemm, out=out, scale=gemm.scale * scale, residual=residual, gate=gate)
        return replace(self, gemms=(fused,)) if gemm.plain else None

    def reference(self, s: ReferenceState, v: Values) -> Values:
        x = normed(s, v[self.x], self.norm)
        results = {gemm.out: gemm.reference(s, v, x) for gemm in self.gemms}
        if self.out_normed:
            results[self.out_normed] = x
        return results | self.route.reference(s, v | results) if self.route else results

    def valid_inputs(self, normal: Values, random: torch.Generator, *, timed: bool) -> Values:
        return faint(normal, *(gemm.residual for gemm in self.gemms))

    def abridged(self) -> Op:
        def last_rows(gemm: GEMM) -> GEMM:
            weights = {name: w for name, w in vars(gemm).items() if isinstance(w, Weight)}
            tails: dict[str, Any] = {name: _tail(weight) for name, weight in weights.items()}
            return gemm if gemm.residual else replace(gemm, **tails)

        return replace(self, gemms=tuple(map(last_rows, self.gemms)))

    def rederived(self, s: ReferenceState, got: Values) -> Values:
        return self.route.reference(s, got) if self.route and self.route.logits in got else {}

    def rounding(self, kv: KvType) -> Rounding:
        """Fused GEMMs multiply errors, or have so few outputs that their errors vary more."""
        return Rounding(6e-7, 8e-4, 8e-3 if len(self.gemms) == 1 else 1.7e-2)

    @classmethod
    def cases(cls) -> dict[str, Case]:
        activations = (
            GEMM(Value(40), matrix(Q8, 40, 96), up=matrix(Q4, 40, 96), activation="gelu"),
            GEMM(Value(24), matrix(Q5, 24, 96), activation="relu2"),
            GEMM(Value(32), matrix(Q8, 32, 96), up=matrix(Q8, 32, 96)),
        )
        mixed = (
            GEMM(wide(12), matrix(F32, 12, 256)),
            GEMM(Value(96), matrix(Q8, 96, 256), up=matrix(Q4_K, 96, 256), activation="silu"),
            GEMM(wide(1), matrix(F32, 1, 256)),
            GEMM(Value(40), matrix(Q6_K, 40, 256), scale=0.5),
        )
        merged = cls(wide(256), mixed, random_norm(256), Value(256))
        router = TopKRouter.of(mixed[0].out, 3, score="sigmoid", bias=array(12))
        summed = GEMM(wide(72), matrix(Q8, 72, 96), 0.22, residual=wide(72), gate=wide(1))
        head = cls.of(last_row(576), matrix(Q8, 203, 576), scale=0.125, wide=True)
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
            "linear-head": Case(replace(head, norm=random_norm(576))),
            **_biased_cases(),
        }

    @classmethod
    def example(cls, layout: Layout, rows: int, columns: int) -> Self:
        return cls.of(Value(columns), matrix(layout, rows, columns))


def _biased_cases() -> dict[str, Case]:
    def gemm(layout: Layout, rows: int, **fused: Any) -> GEMM:
        return replace(GEMM(Value(rows), matrix(layout, rows, 96), bias=array(rows)), **fused)

    def up(layout: Layout, rows: int) -> dict[str, Any]:
        return {"up": matrix(layout, rows, 96), "up_bias": array(rows), "activation": "silu"}

    alike = gemm(Q8, 40), gemm(Q8, 17, scale=0.5), gemm(Q8, 20, bias=None), gemm(F16, 19)
    fused = (
        gemm(Q8, 24, **up(Q4, 24)),
        gemm(F32, 5, **up(F32, 5), bias=None),
        gemm(Q5, 17, out=wide(17), scale=0.22, residual=wide(17), gate=wide(1)),
    )
    return {
        "linear-bias": Case(Linear(wide(96), alike, random_norm(96))),
        "linear-bias-fused": Case(Linear(Value(96), fused)),
    }


def _times(s: ReferenceState, x: torch.Tensor, weight: Weight, bias: Weight | None) -> torch.Tensor:
    import torch

    rows, columns = weight.shape
    step = max(1, _READ_AT_ONCE // columns)
    parts = (s.read(weight, at, min(at + step, rows)) for at in range(0, rows, step))
    y = torch.cat([x @ part.T for part in parts], -1)
    return y + s.read(bias) if bias else y


def _tail(weight: Weight) -> Weight:
    skipped = max(weight.shape[0] - _CHECKED_ROWS, 0)
    return replace(
        weight,
        shape=(weight.shape[0] - skipped, *weight.shape[1:]),
        read=lambda start, stop, device: weight.read(start + skipped, stop + skipped, device),
    )
