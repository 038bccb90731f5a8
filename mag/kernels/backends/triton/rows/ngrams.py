"""The n-gram embedding without the host, from a table in pinned RAM.

Only the bands that hold a token's rows cross the link.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import await_inputs, is_real, store_float
from mag.kernels.backends.triton.core.launch import Site, covering, packing_of
from mag.kernels.backends.triton.core.packing import dtype_of, matrix_bytes
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.backends.triton.core.tiles import read_row
from mag.kernels.ir.ops.ngram_embedding import NgramEmbedding
from mag.kernels.ir.weights import Weight
from mag.kernels.memory.frame import PinnedTable
from mag.kernels.planning.scratch import ALIGNMENT

_ALIGNMENT = tl.constexpr(ALIGNMENT)


@triton.jit
def ngram_rows(
    out: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,  # head's rows
    heads: tl.tensor,  # for each: its rows' distance from `first`, their number, its multipliers
    batch: tl.tensor,
    step_tokens: tl.tensor,
    separator: tl.tensor,
    LENGTH: tl.constexpr,
    ROWS: tl.constexpr,  # of any head, at most
    P: tl.constexpr,
    BLOCK: tl.constexpr,
    PACKED: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each head of a token. A head's multiplier is 0 for a token that it ignores."""
    row, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    own, real = heads + head * (2 + LENGTH), is_real(batch, row, step_tokens, PACKED)
    table = first + tl.load(own) * (_ALIGNMENT * 8 // first.dtype.element_ty.primitive_bitwidth)
    await_inputs(PDL)
    if real:
        hashed, joined, taint = tl.zeros((), tl.int64), tl.full((), 1, tl.int64), 0.0
        for back in tl.static_range(LENGTH):
            number = tl.load(tokens + row * LENGTH + back)
            token = tl.where(number * 0.0 == 0.0, number, 0.0).to(tl.int64) * joined
            hashed ^= (token + separator) * tl.load(own + 2 + back)
            if back == 0:
                taint = number * 0.0
            else:
                joined = (token != 0).to(tl.int64)
        size = tl.load(own + 1)
        x = read_row(table, (hashed % size + size) % size, 0, ROWS, BLOCK, P, PTX) + taint
        at = (row * tl.num_programs(1) + head) * P.columns
        store_float(out + at + column, x, column < P.columns)


def head_weights(op: NgramEmbedding) -> list[Weight]:
    """Each head's part of the table; none if that can be read only by rows."""
    whole = op.table.whole

    def part(whole: Weight, offset: int, size: int) -> Weight:
        return replace(
            whole,
            shape=(size, whole.shape[1]),
            read=lambda start, stop, device: whole.read(offset + start, offset + stop, device),
        )

    return [part(whole, *each) for each in zip(op.offsets, op.sizes, strict=True)] if whole else []


def pin(
    op: NgramEmbedding,
    pinned: Callable[[int], torch.Tensor],
    fill: Callable[[torch.Tensor, Weight], object],
    device: torch.device,
) -> PinnedTable:
    """A head at a time, since nothing else runs while RAM is being pinned."""
    parts, heads = [], []
    for weight, earlier in zip(head_weights(op), op.earlier_tokens, strict=True):
        parts.append(pinned(matrix_bytes(weight)).view(dtype_of(weight)))
        fill(parts[-1], weight)
        distance = (parts[-1].data_ptr() - parts[0].data_ptr()) // ALIGNMENT
        factors = [m * (back <= earlier) for back, m in enumerate(op.multipliers)]
        heads.append([distance, weight.shape[0], *factors])
    return PinnedTable(parts, torch.tensor(heads, device=device))


@LOWERINGS.register(NgramEmbedding)
def lower(op: NgramEmbedding, site: Site) -> None:
    assert op.table.whole
    (first, *_), heads = site.frame.pinned_tables[op.table]
    site.launch(
        ngram_rows,
        (site.shape.rows, len(op.sizes)),
        warps=1,
        eager=True,
        out=op.out,
        tokens=op.tokens,
        first=first,
        heads=heads,
        separator=op.separator,
        LENGTH=len(op.multipliers),
        ROWS=max(op.sizes),
        P=packing_of(op.table.whole),
        BLOCK=max(covering(op.table.shape[1]), 64),
    )
