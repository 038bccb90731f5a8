"""The hashed n-gram embedding, whose table is too large for any device."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import numpy.typing as npt

from mag.kernels.ir.ops.base import Case, Cost, Op, ReferenceState, Shape, Value, Values
from mag.kernels.ir.ops.examples import matrix, wide
from mag.kernels.ir.ops.token_ids import EXACT_IDS
from mag.kernels.ir.weights import Q8, KvType, RowTable

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class NgramEmbedding(Op):
    """For each head, the row of `table` that a hash of the latest tokens picks.

    The first heads hash two tokens, the next as many three, and so on. A hash is the exclusive or
    of each token times its multiplier. Tokens before a `separator` count as separators.
    """

    out: Value
    tokens: Value  # a row's own and those before it, each less `separator`
    table: RowTable
    separator: int
    multipliers: tuple[int, ...]  # for each of the tokens
    offsets: tuple[int, ...]  # of each head's rows in the table
    sizes: tuple[int, ...]  # their number

    tag = "ngram-embedding"
    independent_rows = True
    on_host = True

    @classmethod
    def of(
        cls,
        tokens: Value,
        table: RowTable,
        separator: int,
        multipliers: tuple[int, ...],
        offsets: tuple[int, ...],
        sizes: tuple[int, ...],
    ) -> Self:
        out = Value(len(sizes) * table.shape[1])
        return cls(out, tokens, table, separator, multipliers, offsets, sizes)

    @property
    def earlier_tokens(self) -> list[int]:
        """How many each head hashes with a row's own."""
        alike = len(self.sizes) // (len(self.multipliers) - 1)
        return [1 + head // alike for head in range(len(self.sizes))]

    def cost(self, shape: Shape, depth: int, kv: KvType) -> Cost:
        return Cost(self.activation_bytes(shape), 0)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        tokens = v[self.tokens].cpu().numpy()
        whole = (sound := np.abs(tokens) <= EXACT_IDS).all()  # a row of padding may hold anything
        rows = self._rows((tokens if whole else np.where(sound, tokens, 0)).astype(np.int64))
        out = self.table.take(rows.ravel(), s.device).view(len(tokens), -1)
        if not whole:
            out[np.flatnonzero(~sound[:, 0]).tolist()] = np.nan
        return {self.out: out}

    def _rows(self, tokens: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        """[tokens, heads]"""
        multipliers, earlier, sizes, offsets = self._arrays
        if not tokens.all():
            tokens[:, 1:] *= np.logical_and.accumulate(tokens[:, 1:] != 0, 1)
        hashes = np.bitwise_xor.accumulate((tokens + self.separator) * multipliers, 1)
        rows: npt.NDArray[np.int64] = hashes.take(earlier, 1) % sizes + offsets
        return rows

    @cached_property
    def _arrays(self) -> list[npt.NDArray[np.int64]]:
        fields = self.multipliers, self.earlier_tokens, self.sizes, self.offsets
        return [np.array(field) for field in fields]

    def valid_inputs(self, normal: Values, random: torch.Generator, *, timed: bool) -> Values:
        return {self.tokens: (2 * normal[self.tokens]).round()}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        table = RowTable.of(matrix(Q8, 64, 32))
        hashing = (2**44 + 7, 2**43 + 3, 2**42 + 1), (0, 11, 24, 41), (11, 13, 17, 19)
        return {"ngram-embedding": Case(cls.of(wide(3), table, 50, *hashing))}
