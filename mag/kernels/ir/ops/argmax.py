"""The greedy choice of a token, with which a learned drafter guesses."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import last_row, wide


@dataclass(frozen=True, eq=False)
class Argmax(Op):
    """The index of the largest logit + bonus. The lower index wins a tie, and NaN never does."""

    out: Value
    logits: Value
    bonus: Value | None = None
    among: int = 0  # if set, only so many of the largest logits compete; at most 16

    tag = "argmax"
    on_main_device = True

    @classmethod
    def of(cls, logits: Value, bonus: Value | None = None, among: int = 0) -> Self:
        return cls(Value(1, "index", logits.per_session), logits, bonus, among)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        logits = v[self.logits].masked_fill(v[self.logits].isnan(), -math.inf)
        scores = logits + v[self.bonus] if self.bonus else logits
        if self.among:
            others = logits.sort(dim=-1, descending=True, stable=True).indices[:, self.among :]
            scores = scores.scatter(-1, others, -math.inf)
        return {self.out: scores.argmax(-1, keepdim=True).int()}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {
            "pick": Case(cls.of(wide(3001))),
            "pick-among": Case(cls.of(last_row(3001), last_row(3001), 16)),
        }
