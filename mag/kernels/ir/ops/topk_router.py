"""The choice of experts for each token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import array, wide
from mag.kernels.ir.weights import Weight


@dataclass(frozen=True, eq=False)
class TopKRouter(Op):
    """The experts with the largest score + bias, best first; the lower index wins a tie.

    A score is exp(logit) or sigmoid(logit). An expert's weight is its score over the sum of the
    chosen ones' scores and `eps`, times `scale` and its gain. Only "sigmoid" takes `bias` or `eps`.
    """

    out_ids: Value
    out_weights: Value
    logits: Value
    score: Literal["softmax", "sigmoid"] = "softmax"
    bias: Weight | None = None  # float32 [experts]
    gains: Weight | None = None  # likewise
    scale: float = 1.0
    eps: float = 0.0

    tag = "top-k-router"
    independent_rows = True

    @classmethod
    def of(cls, logits: Value, active: int, **options: Any) -> Self:
        """`options` are fields."""
        return cls(Value(active, "index"), Value(active, "float"), logits, **options)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        scores = v[self.logits].sigmoid() if self.score == "sigmoid" else v[self.logits]
        ranked = scores + s.read(self.bias) if self.bias else scores
        ids = ranked.sort(dim=-1, descending=True, stable=True).indices[:, : self.out_ids.width]
        chosen = scores.gather(-1, ids)
        if self.score == "sigmoid":
            weights = chosen / (chosen.sum(-1, keepdim=True) + self.eps)
        else:
            weights = chosen.softmax(-1)
        gains = s.read(self.gains)[ids] if self.gains else 1
        return {self.out_ids: ids.int(), self.out_weights: weights * self.scale * gains}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        sigmoid = cls.of(wide(40), 11, score="sigmoid", bias=array(40), scale=2.5, eps=0.1)
        return {
            "route": Case(cls.of(wide(20), 3)),
            "route-gains": Case(cls.of(wide(20), 3, gains=array(20))),
            "route-sigmoid": Case(sigmoid),
        }
