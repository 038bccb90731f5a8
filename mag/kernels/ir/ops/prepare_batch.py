"""The op that opens a step."""

from __future__ import annotations

from dataclasses import dataclass

from mag.kernels.ir.ops.base import Op, ReferenceState, Values


@dataclass(frozen=True, eq=False)
class PrepareBatch(Op):
    """Opens a step: fills the `batch` table from the `plan` and `sessions` tables.

    A drafter's graph holds further ones, to go on at later positions. An `Embedding` follows each.
    """

    ahead: int = 0  # added to each row's START

    tag = "prepare-batch"
    on_main_device = True

    def reference(self, s: ReferenceState, v: Values) -> Values:
        s.ahead = self.ahead
        return {}
