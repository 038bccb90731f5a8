"""The step's tokens as numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import wide

EXACT_IDS = 1 << 24  # float32 holds every whole number below this


@dataclass(frozen=True, eq=False)
class TokenIds(Op):
    """Each token's id less `origin`, in every column."""

    out: Value
    origin: int

    tag = "token-ids"
    on_main_device = True
    independent_rows = True

    @classmethod
    def of(cls, width: int, origin: int) -> Self:
        return cls(wide(width), origin)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch

        ids = torch.tensor(s.tokens, device=s.device).float() - self.origin
        return {self.out: ids[:, None].repeat(1, self.out.width)}

    @property
    def token_count(self) -> int:
        return 2 * self.origin + 1

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {"token-ids": Case(cls.of(3, 248044))}
