"""Many inputs end to end in one session's row, so that a step of short ones has no padding.

Such a step keeps no KV. Its later ops tell the inputs apart by each token's position in its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values

if TYPE_CHECKING:
    import torch


def packed(tokens: Sequence[int], types: Sequence[int] = ()) -> list[int]:
    """One input as the step's tokens: 4 * id + 2 * type, plus 1 in the first. A type is 0 or 1."""
    words = [4 * token for token in tokens]
    if any(types):
        words = [word + 2 * kind for word, kind in zip(words, types, strict=True)]
    words[0] += 1
    return words


@dataclass(frozen=True, eq=False)
class UnpackInputs(Op):
    """Each token's id, its type and its position in its own input, from what `packed` made."""

    out_ids: Value
    out_types: Value
    out_positions: Value

    tag = "unpack-inputs"
    on_main_device = True

    @classmethod
    def of(cls) -> Self:
        return cls(Value(1, "index"), Value(1, "index"), Value(1, "index"))

    @property
    def result(self) -> Value:
        return self.out_ids

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch

        words = torch.tensor(s.tokens, device=s.device)[:, None]
        positions = _positions(words[:, 0] % 2 == 1)
        return {self.out_ids: words // 4, self.out_types: words // 2 % 2} | {
            self.out_positions: positions
        }

    @property
    def token_count(self) -> int:
        return 64

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {"unpack-inputs": Case(cls.of())}


def spans(positions: torch.Tensor) -> list[slice]:
    """Each input's rows. One begins at every position 0, and in the first row."""
    starts = (positions[:, 0] == 0).nonzero()[:, 0].tolist()
    return [slice(a, b) for a, b in pairwise(sorted({0, *starts, len(positions)}))]


def random_positions(rows: int, random: torch.Generator) -> torch.Tensor:
    """For checks: inputs of 1, 2 and 66 tokens, and then of random lengths."""
    import torch

    begins = torch.rand(rows, generator=random, device=random.device) < 0.02
    begins[:70] = False
    begins[[row for row in (1, 3, 69) if row < rows]] = True
    return _positions(begins)


def _positions(begins: torch.Tensor) -> torch.Tensor:
    import torch

    rows = torch.arange(len(begins), device=begins.device)
    return (rows - (rows * begins).cummax(0).values)[:, None]
