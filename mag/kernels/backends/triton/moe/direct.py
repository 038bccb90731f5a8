"""Routed experts for a few tokens: each token reads its own experts' bands. Bound by bandwidth."""

from collections.abc import Mapping

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import await_inputs, store_float
from mag.kernels.backends.triton.core.formulas import (
    finished,
    operands_of,
    read_values,
    read_weights,
)
from mag.kernels.backends.triton.core.launch import Pointer, Site, around, cdiv, packing_of
from mag.kernels.backends.triton.core.packing import BAND
from mag.kernels.backends.triton.core.tiles import band_dot, band_inputs, fetch, warp_tiles
from mag.kernels.backends.triton.gemm.bands import (
    band_sums,
    both_sums,
    fetch_round,
    lane_registers,
    spread,
    unrolled,
)
from mag.kernels.ir import ops
from mag.kernels.ir.weights import Weight


@triton.jit
def expert_at(
    stack: tl.tensor, places: tl.tensor, expert: tl.tensor, ROWS: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """Where an expert's matrix begins. It is one contiguous blob.

    `places`, if given, has each expert's distance from `stack`, as int64 multiples of 256 bytes.
    """
    SIZE: tl.constexpr = (ROWS + 15) // 16 * P.stride if P.quantised else ROWS * P.columns
    if places is None:
        offset = expert.to(tl.int64) * SIZE
    else:
        offset = tl.load(places + expert) * (256 * 8 // stack.dtype.element_ty.primitive_bitwidth)
    return stack + offset


@triton.jit
def finished_for(
    out: tl.tuple,
    C: tl.constexpr,
    y: tl.tensor,
    y_up: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """An epilogue on an expert's columns `n`. `out` has its weights from the second place on."""
    return finished(C, y, y_up, read_weights(out, 1, C, expert * WIDTH + n, (expert + 1) * WIDTH))


@triton.jit
def routed_bias(
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
) -> tl.tensor:
    """The weighted sum of the biases of a row's experts."""
    total = tl.zeros(n.shape, tl.float32)
    for rank in tl.static_range(ACTIVE):
        own = bias + tl.load(ids + row * ACTIVE + rank) * WIDTH
        total += tl.load(weights + row * ACTIVE + rank) * tl.load(own + n, n < WIDTH, 0.0)
    return total


@triton.jit
def experts_up(
    hidden: tl.tuple,  # and its formula's weights
    x: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    weight: tl.tensor,
    up: tl.tensor,
    places: tl.tensor,
    INNER: tl.constexpr,
    ACTIVE: tl.constexpr,
    P: tl.constexpr,
    UP: tl.constexpr,
    C: tl.constexpr,
    S: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes each pair's hidden row, times its routing weight."""
    await_inputs(2 if PDL else 0)  # so that `experts_down` may read `ids` as soon as it starts
    band, pair = tl.program_id(0), tl.program_id(1)
    expert, share = tl.load(ids + pair), tl.load(weights + pair)
    if expert >= 0:
        at = expert_at(weight, places, expert, INNER, P) + band * P.stride
        at_up = at if UP is None else expert_at(up, places, expert, INNER, UP) + band * UP.stride
        raws, raws_up = fetch_round(at, 0, P, S), fetch_round(at_up, 0, UP, S)
        row = x + pair // ACTIVE * P.columns + tl.zeros((1, 1), tl.int32)
        sums = band_sums(at, at_up, raws, raws_up, row, (), P, UP, S, PTX)
        n = band * 16 + tl.arange(0, 16)[:, None]
        y, y_up = both_sums(sums, UP)
        y = finished_for(hidden, C, y, y_up, expert, n, INNER)
        store_float(hidden[0] + pair * INNER + n, y * share, n < INNER)


@triton.jit
def experts_down(
    out: tl.tuple,  # and the epilogue's operands
    hidden: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    down: tl.tensor,
    bias: tl.tensor,
    places: tl.tensor,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    P: tl.constexpr,
    S: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A token's experts side by side make one long band, so their sum needs no further pass."""
    TILES: tl.constexpr = ACTIVE * P.tiles
    ROUND: tl.constexpr = S.round
    PIECE: tl.constexpr = S.piece
    WARPS: tl.constexpr = S.warps
    band, row = tl.program_id(0), tl.program_id(1)
    n = band * 16 + tl.arange(0, 16)[:, None]
    if tl.load(ids + row * ACTIVE) < 0:
        await_inputs(PDL)
    else:
        y = tl.zeros((WARPS, 16, 1), tl.float32)
        for start in tl.static_range(0, TILES, ROUND):
            raws: tl.tuple = ()
            for first in tl.static_range(start, min(start + ROUND, TILES), PIECE):
                tile = tl.minimum(first + warp_tiles(S.depth, WARPS), TILES - 1)
                expert = tl.load(ids + row * ACTIVE + tile // P.tiles)
                blob = expert_at(down, places, expert, WIDTH, P)
                raws += (fetch(blob + band * P.stride, tile % P.tiles, P),)
            if start == 0:
                await_inputs(PDL)
                operands = read_values(out, 1, C, row, n, n < WIDTH, WIDTH)
            values: tl.tuple = ()
            for i in tl.static_range(len(raws)):
                place = (start + i * PIECE) * 64 + tl.arange(0, PIECE * 64)[None, :]
                rank, column = place // (P.tiles * 64), place % (P.tiles * 64)
                inside = (rank < ACTIVE) & (column < P.columns)
                values += (
                    tl.load(hidden + (row * ACTIVE + rank) * P.columns + column, inside, 0.0),
                )
            for i in tl.static_range(len(raws)):
                y = band_dot(raws[i], band_inputs(values[i], WARPS, P), y, P, PTX)
        total = tl.sum(y, 0)
        if bias is not None:
            total += routed_bias(bias, ids, weights, row, n, WIDTH, ACTIVE)
        store_float(out[0] + row * WIDTH + n, finished(C, total, total, operands), n < WIDTH)


def first_stacks(op: ops.Experts) -> tuple[Weight, Weight | None]:
    """Those of the first and the second product in `hidden`."""
    return (op.gate, op.up) if op.gate else (op.up, None)


def suits(op: ops.Experts) -> bool:
    return all(weight.layout.quantised for weight in op.stacks)


def candidates(rows: int) -> list[Mapping[str, int]]:
    """Several rows fill the card, and then smaller programs do better."""
    depths = [(4, 4), (4, 8), (2, 4), (8, 4), (8, 8)]
    usual = depths[-1 if rows >= 4 else 0]
    return around(*({"depth": up, "down_depth": down} for up, down in (usual, *depths)))


def lower(op: ops.Experts, site: Site, *, places: Pointer | None = None) -> None:
    _, inner, width = op.up.shape
    weight, up = first_stacks(op)
    rows, active = site.shape.rows, op.ids.width
    hidden = site.temporary("fp16", rows * active * inner)
    shares = spread(packing_of(weight).tiles, site.config["depth"], lane_registers(weight, up), 1)
    site.launch(
        experts_up,
        (cdiv(inner, BAND), rows * active),
        warps=shares.warps,
        hidden=(hidden, *op.hidden.weights),
        x=op.x,
        ids=op.ids,
        weights=op.weights,
        weight=weight,
        up=up,
        places=places,
        INNER=inner,
        ACTIVE=active,
        P=packing_of(weight),
        UP=packing_of(up) if up else None,
        C=op.hidden.code,
        S=shares,
    )
    tiles = active * packing_of(op.down).tiles
    shares = unrolled(tiles, site.config["down_depth"], lane_registers(op.down))
    site.launch(
        experts_down,
        (cdiv(width, BAND), rows),
        warps=shares.warps,
        out=(op.out, *operands_of(op.epilogue)),
        hidden=hidden,
        ids=op.ids,
        weights=op.weights,
        down=op.down,
        bias=op.bias,
        places=places,
        C=op.epilogue.code,
        WIDTH=width,
        ACTIVE=active,
        P=packing_of(op.down),
        S=shares,
    )
