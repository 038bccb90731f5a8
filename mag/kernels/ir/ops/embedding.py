"""The embedding lookup."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from mag.kernels.ir.ops.base import Case, Cost, Op, ReferenceState, Rounding, Shape, Value, Values
from mag.kernels.ir.ops.examples import last_row, matrix
from mag.kernels.ir.weights import BF16, IQ4_XS, Q2_K, Q4_K, Q5, Q6_K, Q8, KvType, Weight

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class Embedding(Op):
    """Each token's row of `table`, times `scale`."""

    out: Value
    table: Weight
    scale: float = 1.0
    ids: Value | None = None  # an index of width 1, in place of the step's tokens

    tag = "embedding"
    on_main_device = True
    independent_rows = True

    @classmethod
    def of(cls, table: Weight, scale: float = 1.0, ids: Value | None = None) -> Self:
        return cls(Value(table.shape[1], "float", bool(ids and ids.per_session)), table, scale, ids)

    def cost(self, shape: Shape, depth: int, kv: KvType) -> Cost:
        read = self.rows(shape) * self.table.nbytes / self.token_count
        return Cost(self.activation_bytes(shape) + read, 0)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch

        tokens = v[self.ids][:, 0].tolist() if self.ids else s.tokens
        return {self.out: torch.cat([s.read(self.table, t, t + 1) for t in tokens]) * self.scale}

    @property
    def token_count(self) -> int:
        return self.table.shape[0]

    def valid_inputs(self, normal: Values, random: torch.Generator, *, timed: bool) -> Values:
        if not self.ids:
            return {}
        return {self.ids: normal[self.ids].long().random_(self.token_count, generator=random)}

    def rounding(self, kv: KvType) -> Rounding:
        return Rounding(float16=8e-4, int8=4.3e-3)

    @classmethod
    def cases(cls) -> dict[str, Case]:
        tables = (
            (BF16, 96),
            (Q8, 576),
            (Q5, 96),
            (Q4_K, 256),
            (Q6_K, 768),
            (IQ4_XS, 256),
            (Q2_K, 256),
        )
        return {
            **{f"embed-{it.name}": Case(cls.of(matrix(it, 37, n), 12.0)) for it, n in tables},
            "embed-ids": Case(cls.of(matrix(Q8, 37, 96), ids=last_row(1, "index"))),
        }
