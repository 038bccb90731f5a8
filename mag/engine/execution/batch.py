"""The sequences of one step, as the executor's rows."""

from __future__ import annotations

from collections import abc
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mag.engine.cache.paging import Lease
from mag.engine.scheduling.sequence import Sequence
from mag.kernels.ir.control import MIXED_CHUNKS, PAGE_TOKENS, PREVIOUS
from mag.kernels.ir.mixed import MixedShape, StepShape
from mag.kernels.runtime.step import Row

Chunks = abc.Sequence[tuple[Sequence, int]]  # each with its number of tokens


class Part(NamedTuple):
    """A sequence's part in a step."""

    seq: Sequence
    row: Row
    draft: abc.Sequence[int] = ()

    @classmethod
    def chunk(cls, seq: Sequence, count: int, given: abc.Sequence[Tensor] = ()) -> Part:
        assert seq.lease
        start, end = seq.num_scheduled, seq.num_scheduled + count
        samples = end == seq.prefill.end and not seq.prewarm
        return cls(seq, Row(seq.lease.slot, seq.tokens[start:end].tolist(), samples, given=given))

    @classmethod
    def decoding(cls, seq: Sequence, shared: int, draft: abc.Sequence[int] = ()) -> Part:
        assert seq.lease
        token = seq.tokens[seq.num_scheduled] if seq.forced else PREVIOUS
        return cls(seq, Row(seq.lease.slot, (token, *draft), True, shared), draft)


def by_row(
    chunks: abc.Sequence[Part], decoders: abc.Sequence[Part], mixed: bool
) -> dict[int, Part]:
    first = MIXED_CHUNKS if mixed else len(chunks)
    return dict(enumerate(chunks)) | dict(enumerate(decoders, first))


def within(chunks: Chunks, room: int) -> Chunks:
    """With the longest cut short, if they have more tokens than `room`."""
    longest, excess = max(chunks, key=lambda chunk: chunk[1])[0], sum(n for _, n in chunks) - room
    return [(seq, n - max(excess, 0) * (seq is longest)) for seq, n in chunks]


def rows_of(parts: abc.Mapping[int, Part], shape: StepShape) -> list[Row]:
    count = max(max(parts) + 1, MIXED_CHUNKS * isinstance(shape, MixedShape))
    return [parts[row].row if row in parts else Row(0, (), False) for row in range(count)]


class PrefixOrder:
    """Puts decoding sequences that begin with the same pages side by side."""

    def __init__(self) -> None:
        self._key: list[tuple[Lease, int]] = []
        self._order: list[tuple[int, int]] = []

    def of(self, seqs: abc.Sequence[Sequence]) -> dict[Sequence, int]:
        """In that order, each with the tokens that it has in the pages of the one before."""
        key = [(seq.lease, seq.lease.remapped) for seq in seqs if seq.lease]
        if key != self._key:
            self._key, self._order = key, _ordered([lease for lease, _ in key])
        return {seqs[i]: shared for i, shared in self._order}


def _ordered(leases: abc.Sequence[Lease]) -> list[tuple[int, int]]:
    """Only whole pages of the tree count, since nobody writes to those."""
    tables = [np.array(lease.table[: lease.node.end // PAGE_TOKENS]) for lease in leases]
    order, before = [], np.zeros(0, np.int32)
    for i in sorted(range(len(tables)), key=lambda i: tables[i].tobytes()):
        both = min(len(before), len(tables[i]))
        differing = np.flatnonzero(before[:both] != tables[i][:both])
        order.append((i, PAGE_TOKENS * int(differing[0] if len(differing) else both)))
        before = tables[i]
    return order
