"""Inputs that lie end to end in a session's row: telling them apart, rotating and pooling them."""

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    await_inputs,
    is_real,
    load_float,
    session_of,
    store_float,
)
from mag.kernels.backends.triton.core.launch import Site, cdiv, covering
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.ir.ops.mean_pooling import MeanPooling
from mag.kernels.ir.ops.packed_inputs import UnpackInputs
from mag.kernels.ir.ops.packed_rotation import PackedRotation

_ROWS, _COLUMNS = 64, 256


@triton.jit
def unpack_inputs(
    ids: tl.tensor,
    types: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    first, base = tl.program_id(0) * ROWS, tl.program_id(1) * step_tokens
    _, count, _ = session_of(batch, tl.program_id(1))
    row, start = first + tl.arange(0, ROWS), tl.zeros((ROWS,), tl.int32)
    for block in range(0, tl.minimum(first + 1, count), ROWS):
        other = block + tl.arange(0, ROWS)
        begins = other * (tl.load(tokens + base + other, other < count, 0) & 1)
        start = tl.maximum(start, tl.max(tl.where(other[None] <= row[:, None], begins[None], 0), 1))
    word = tl.load(tokens + base + row, row < count, 0)
    tl.store(ids + base + row, word >> 2, row < count)
    tl.store(types + base + row, (word >> 1) & 1, row < count)
    tl.store(positions + base + row, row - start, row < count)


@triton.jit
def rotate_packed(
    out: tl.tensor,
    x: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    BH: tl.constexpr,
    BP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, head, i = tl.program_id(0), tl.arange(0, BH)[:, None], tl.arange(0, BP)[None, :]
    if is_real(batch, row, step_tokens):
        angle = tl.load(positions + row).to(tl.float32) * load_float(frequencies + i, i < PAIRS)
        cos, sin = tl.cos(angle), tl.sin(angle)
        at, mask = (row * HEADS + head) * 2 * PAIRS + i, (head < HEADS) & (i < PAIRS)
        a, b = load_float(x + at, mask), load_float(x + at + PAIRS, mask)
        store_float(out + at, a * cos - b * sin, mask)
        store_float(out + at + PAIRS, b * cos + a * sin, mask)


@triton.jit
def pool_mean(
    out: tl.tensor,
    x: tl.tensor,
    positions: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    token = row % step_tokens
    _, count, _ = session_of(batch, row // step_tokens)
    if token < count:
        last = tl.load(positions + row + 1, token + 1 < count, 0) == 0
        rows = 1 + tl.where(last, tl.minimum(tl.load(positions + row), token), 0)
        total = tl.zeros((COLUMNS,), tl.float32)
        for block in range(0, rows, 16):
            back = block + tl.arange(0, 16)[:, None]
            mask = (back < rows) & (column[None, :] < WIDTH)
            total += tl.sum(load_float(x + (row - back) * WIDTH + column[None, :], mask), 0)
        store_float(out + row * WIDTH + column, total / rows.to(tl.float32), column < WIDTH)


@LOWERINGS.register(UnpackInputs)
def lower_unpack(op: UnpackInputs, site: Site) -> None:
    site.launch(
        unpack_inputs,
        (cdiv(site.shape.tokens, _ROWS), site.shape.sessions),
        ids=op.out_ids,
        types=op.out_types,
        positions=op.out_positions,
        tokens=site.frame.tables.tokens,
        ROWS=_ROWS,
    )


@LOWERINGS.register(PackedRotation)
def lower_rotation(op: PackedRotation, site: Site) -> None:
    pairs = op.frequencies.size
    heads = op.x.width // (2 * pairs)
    site.launch(
        rotate_packed,
        (site.shape.rows,),
        out=op.out,
        x=op.x,
        positions=op.positions,
        frequencies=op.frequencies,
        HEADS=heads,
        PAIRS=pairs,
        BH=covering(heads),
        BP=covering(pairs),
    )


@LOWERINGS.register(MeanPooling)
def lower_pooling(op: MeanPooling, site: Site) -> None:
    grid, width = (site.shape.rows, cdiv(op.x.width, _COLUMNS)), op.x.width
    site.launch(
        pool_mean, grid, out=op.out, x=op.x, positions=op.positions, WIDTH=width, COLUMNS=_COLUMNS
    )
