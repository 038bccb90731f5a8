"""Products with a few rows of input. Bound by bandwidth: each weight is read once.

A program takes one band of a matrix, and asks for it before its inputs exist. One launch serves all
of a fused op's products, whatever their layouts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import triton
import triton.language as tl

from mag.kernels import ops
from mag.kernels.triton.common import activated, addends, await_inputs, load_float, store_float
from mag.kernels.triton.launch import Pointer, Site, around, cdiv, covering, packing_of
from mag.kernels.triton.packing import BAND, Packing
from mag.kernels.triton.rowwise import launch_norm, norm_rows
from mag.kernels.triton.tiles import band_dot, band_inputs, fetch, warp_tiles


@dataclass(frozen=True)
class Part:
    """One product's share of the grid, linked to the next product's."""

    weight: Packing
    up: Packing | None
    activation: ops.Activation
    width: int
    block: int  # weight rows a program
    depth: int  # tiles a warp at a time
    programs: int
    following: "Part | None"

    def __repr__(self) -> str:
        return "_".join(str(getattr(self, field.name)) for field in fields(self))


@triton.jit
def _normalised(x: tl.tensor, gains: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return x * gains * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]


@triton.jit
def _quantised(
    program: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    product: tl.tuple,
    eps: tl.tensor,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    PTX: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """With a `gain`, the warps cover a whole row at once."""
    P: tl.constexpr = PART.weight
    UP: tl.constexpr = PART.up
    ACTIVATION: tl.constexpr = PART.activation
    SPAN: tl.constexpr = PART.depth * WARPS
    TILES: tl.constexpr = P.tiles
    row, n = tl.arange(0, ROWS), program * 16 + tl.arange(0, 16)[:, None]
    mask = (n < PART.width) & (row < ROWS)[None, :]
    y = tl.zeros((WARPS, 16, ROWS), tl.float32)
    y_up = y
    for first in tl.static_range(0, TILES, SPAN):
        tile = tl.minimum(first + warp_tiles(PART.depth, WARPS), P.tiles - 1)
        column = first * 64 + tl.arange(0, SPAN * 64)[None, :]
        raw = fetch(product[0] + program * P.stride, tile, P)
        if UP is not None:
            raw_up = fetch(product[1] + program * UP.stride, tile, UP)
        if gain is not None:
            gains = load_float(gain + column, column < P.columns)
        if first == 0:
            await_inputs(EARLY)
            base, gated = addends(product[3], product[4], row[None, :], n, mask, PART.width)
        values = tl.load(x + row[:, None] * P.columns + column, column < P.columns, 0.0)
        if gain is not None:
            values = _normalised(values.to(tl.float32), gains, eps, P.columns)
        inputs = band_inputs(values, WARPS)
        y = band_dot(raw, inputs, y, P, PTX)
        if UP is not None:
            y_up = band_dot(raw_up, inputs, y_up, UP, PTX)
    if UP is None:
        result = activated(tl.sum(y, 0), ACTIVATION)
    else:
        gate, up = tl.split(tl.sum(tl.join(y, y_up), 0))
        result = activated(gate, ACTIVATION) * up
    store_float(
        product[2] + row[None, :] * PART.width + n, base + result * product[5] * gated, mask
    )


@triton.jit
def _floats(
    program: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    product: tl.tuple,
    eps: tl.tensor,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """In float32. Neighbouring programs take the same weights, each for one row of input."""
    COLUMNS: tl.constexpr = PART.weight.columns
    ACTIVATION: tl.constexpr = PART.activation
    row, n = program % ROWS, program // ROWS * PART.block + tl.arange(0, PART.block)
    column = tl.arange(0, BLOCK)[None, :]
    at, inside = tl.minimum(n, PART.width - 1)[:, None] * COLUMNS + column, column < COLUMNS
    w = tl.load(product[0] + at, inside, 0.0)
    if PART.up is not None:
        up = tl.load(product[1] + at, inside, 0.0)
    if gain is not None:
        gains = load_float(gain + column, inside)
    await_inputs(EARLY)
    base, gated = addends(product[3], product[4], row, n, n < PART.width, PART.width)
    values = load_float(x + row * COLUMNS + column, inside)
    if gain is not None:
        values = _normalised(values, gains, eps, COLUMNS)
    y = activated(tl.sum(w.to(tl.float32) * values, 1), ACTIVATION)
    if PART.up is not None:
        y *= tl.sum(up.to(tl.float32) * values, 1)
    store_float(product[2] + row * PART.width + n, base + y * product[5] * gated, n < PART.width)


@triton.jit
def _dispatch(
    program: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    products: tl.tuple,
    eps: tl.tensor,
    INDEX: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WARPS: tl.constexpr,
    PTX: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    NEXT: tl.constexpr = PART.following
    if program < PART.programs:
        if PART.weight.quantised:
            _quantised(program, x, gain, products[INDEX], eps, PART, ROWS, WARPS, PTX, EARLY)
        else:
            _floats(program, x, gain, products[INDEX], eps, PART, ROWS, BLOCK, EARLY)
    elif NEXT is not None:
        rest = program - PART.programs
        _dispatch(rest, x, gain, products, eps, INDEX + 1, NEXT, ROWS, BLOCK, WARPS, PTX, EARLY)


@triton.jit
def matvec(
    x: tl.tensor,
    gain: tl.tensor,
    scaled: tl.tensor,
    products: tl.tuple,  # each: weight, up, out, residual, gate, scale
    eps: tl.tensor,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WARPS: tl.constexpr,
    PTX: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if scaled is None:
        _dispatch(program, x, gain, products, eps, 0, PARTS, ROWS, BLOCK, WARPS, PTX, EARLY)
    elif program < ROWS:
        await_inputs(EARLY)
        WIDTH: tl.constexpr = PARTS.weight.columns
        norm_rows(scaled, x, gain, None, program, eps, WIDTH, WIDTH, 1, BLOCK)
    else:
        _dispatch(program - ROWS, x, gain, products, eps, 0, PARTS, ROWS, BLOCK, WARPS, PTX, EARLY)


def suits(op: ops.Linear) -> bool:
    """A gate and its up matrix must both be quantised, or neither."""
    return all(p.up.layout.quantised == p.weight.layout.quantised for p in op.products if p.up)


def spread(tiles: int, depth: int) -> tuple[int, int]:
    """Warps, and tiles a warp, to cover a band with about `depth` tiles a warp."""
    warps = min(max(covering(tiles) // depth, 1), 16)
    return warps, min(covering(tiles) // warps, max(depth, 8))


def candidates(op: ops.Linear, rows: int) -> list[Mapping[str, int]]:
    fused = int(op.scaling is not None and rows == 1)
    return around(
        {"depth": 4, "norm": fused},
        {"depth": 8},
        {"depth": 2},
        {"norm": 0},
        {"depth": 8, "norm": 0},
    )


def lower(op: ops.Linear, site: Site) -> None:
    rows, tiles = site.shape.rows_of(op.products[0].out), packing_of(op.products[0].weight).tiles
    warps, depth = spread(tiles, site.config["depth"])
    if rows > 4:  # the inputs pass through shared memory
        depth = max(min(depth, 256 // (rows * warps)), 1)
    x: ops.Value | Pointer = op.x
    scaling, scaled, block = op.scaling, op.out_scaled, covering(op.x.width)
    if scaling and not (site.config["norm"] and warps * depth >= tiles):
        x = scaled or site.temporary("fp16", rows * op.x.width)
        launch_norm(site, x, op.x, op.x.width, scaling, rows=rows)
        scaling = scaled = None
    # Small products go first, so that they do not trail behind the large ones.
    products = sorted(op.products, key=lambda product: product.weight.size)
    parts, programs = None, rows if scaled else 0
    for product in reversed(products):
        width, weight = product.out.width, packing_of(product.weight)
        each = BAND
        if not weight.quantised:  # about 32 registers a thread
            each = min(
                max(warps * 32768 // (block * product.weight.layout.bits), 1), covering(width)
            )
        count = cdiv(width, each) * (1 if weight.quantised else rows)
        up = packing_of(product.up) if product.up else None
        parts = Part(weight, up, product.activation, width, each, depth, count, parts)
        programs += count
    site.launch(
        matvec,
        (programs,),
        warps=warps,
        x=x,
        gain=scaling.weight if scaling else None,
        scaled=scaled,
        products=tuple(
            (p.weight, p.up, p.out, p.residual, p.gate, float(p.scale)) for p in products
        ),
        eps=float(scaling.eps) if scaling else 0.0,
        PARTS=parts,
        ROWS=rows,
        BLOCK=block,
        WARPS=warps,
    )
