"""Which LoRA adapter each row's session has."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values


@dataclass(frozen=True, eq=False)
class AdapterNumber(Op):
    """`SessionField.ADAPTER`, in each of the session's rows."""

    out: Value

    tag = "adapter"
    on_main_device = True

    @classmethod
    def of(cls) -> Self:
        return cls(Value(1, "float"))

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch

        return {self.out: torch.full((len(s.tokens), 1), float(s.adapter), device=s.device)}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {"adapter-number": Case(cls.of())}
