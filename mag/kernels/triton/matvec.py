"""Products with a few rows of input. Bound by bandwidth: each weight is read once.

A program holds some whole weight rows in registers, and asks for them before its inputs exist.
One launch serves all of a fused op's products, whatever their layouts.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import triton
import triton.language as tl

from mag.kernels import ops
from mag.kernels.triton.codes import fetch_rows, unit_dots
from mag.kernels.triton.common import addends, await_inputs, silu, store_float
from mag.kernels.triton.launch import Site, around, cdiv, covering, packing_of
from mag.kernels.triton.packing import UNIT, Packing
from mag.kernels.triton.rowwise import norm_rows
from mag.kernels.weights import Weight


@dataclass(frozen=True)
class Part:
    """One product's share of the grid, linked to the next product's."""

    weight: Packing
    up: Packing | None
    width: int
    block: int  # rows a program
    programs: int
    following: "Part | None"

    def __repr__(self) -> str:
        return f"{self.weight}_{self.up}_{self.width}_{self.block}_{self.following}"


@triton.jit
def _product(
    program: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    product: tl.tuple,
    rows: tl.tensor,
    eps: tl.tensor,
    PART: tl.constexpr,
    UNITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    P: tl.constexpr = PART.weight
    UP: tl.constexpr = PART.up
    n = program * PART.block + tl.arange(0, PART.block)
    source = tl.minimum(n, PART.width - 1)[:, None]
    lane = tl.arange(0, UNITS)[None, :]
    unit, mask = tl.minimum(lane, P.units - 1), lane < P.units
    raw = fetch_rows(product[0] + source * P.stride, unit, P)
    if UP is not None:
        raw_up = fetch_rows(product[1] + source * UP.stride, unit, UP)
    await_inputs(EARLY)
    for row in range(rows):
        base, gated = addends(product[3], product[4], row, n, n < PART.width, PART.width)
        inputs = x + row * P.columns + unit * 16
        if gain is None:
            dots, _ = unit_dots(raw, unit, inputs, None, mask, P)
            factor = 1.0
        else:
            dots, squares = unit_dots(raw, unit, inputs, gain + unit * 16, mask, P)
            factor = tl.rsqrt(tl.sum(squares, 1) / P.columns + eps)
        y = tl.sum(dots, 1) * factor
        if UP is not None:
            if gain is None:
                dots, _ = unit_dots(raw_up, unit, inputs, None, mask, UP)
            else:
                dots, _ = unit_dots(raw_up, unit, inputs, gain + unit * 16, mask, UP)
            y = silu(y) * tl.sum(dots, 1) * factor
        y = base + y * product[5] * gated
        store_float(product[2] + row * PART.width + n, y, n < PART.width)


@triton.jit
def _dispatch(
    program: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    products: tl.tuple,
    rows: tl.tensor,
    eps: tl.tensor,
    INDEX: tl.constexpr,
    PART: tl.constexpr,
    UNITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    FOLLOWING: tl.constexpr = PART.following
    if program < PART.programs:
        _product(program, x, gain, products[INDEX], rows, eps, PART, UNITS, EARLY)
    elif FOLLOWING is not None:
        rest = program - PART.programs
        _dispatch(rest, x, gain, products, rows, eps, INDEX + 1, FOLLOWING, UNITS, EARLY)


@triton.jit
def matvec(
    x: tl.tensor,
    gain: tl.tensor,
    scaled: tl.tensor,
    products: tl.tuple,  # each: weight, up, out, residual, gate, scale
    rows: tl.tensor,  # None for one
    eps: tl.tensor,
    PARTS: tl.constexpr,
    UNITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    count = 1 if rows is None else rows
    if scaled is None:
        _dispatch(program, x, gain, products, count, eps, 0, PARTS, UNITS, EARLY)
    elif program == 0:
        await_inputs(EARLY)
        WIDTH: tl.constexpr = PARTS.weight.columns
        for row in range(count):
            norm_rows(scaled, x, gain, None, row, eps, WIDTH, WIDTH, 1, UNITS * 16)
    else:
        _dispatch(program - 1, x, gain, products, count, eps, 0, PARTS, UNITS, EARLY)


def tile(config: Mapping[str, int], units: int, *weights: Weight) -> tuple[int, int]:
    """Rows a program and warps, for rows of `units` lanes: `config["load"]` units a thread."""
    warps = min(max(units // 32 // config["spread"], config["warps"]), 16)
    bulk = sum(max(weight.layout.bits // 8, 1) for weight in weights)
    return max(config["load"] * warps * 32 // (units * covering(bulk)), 1), warps


def candidates(rows: int) -> list[Mapping[str, int]]:
    load = 8 if rows == 1 else 4
    return around(
        {"load": load, "spread": 1, "warps": 1},
        {"load": load // 2},
        {"load": load * 2},
        {"spread": 2},
        {"spread": 2, "load": load * 2},
        {"spread": 4, "load": load * 2},
        {"load": load // 4},
    )


def lower(op: ops.Linear, site: Site) -> None:
    rows, units = site.shape.rows_of(op.products[0].out), covering(op.x.width // UNIT)
    # Small products go first, so that they do not trail behind the large ones.
    products = sorted(op.products, key=lambda product: product.weight.size)
    parts, programs = None, int(op.out_scaled is not None)
    for product in reversed(products):
        width = product.out.width
        block, warps = tile(site.config, units, *filter(None, (product.weight, product.up)))
        block = min(block, covering(width))
        up = packing_of(product.up) if product.up else None
        parts = Part(packing_of(product.weight), up, width, block, cdiv(width, block), parts)
        programs += parts.programs
    site.launch(
        matvec,
        (programs,),
        warps=warps,
        x=op.x,
        gain=op.scaling.weight if op.scaling else None,
        scaled=op.out_scaled,
        products=tuple(
            (p.weight, p.up, p.out, p.residual, p.gate, float(p.scale)) for p in products
        ),
        rows=rows if rows > 1 else None,
        eps=float(op.scaling.eps) if op.scaling else 0.0,
        PARTS=parts,
        UNITS=units,
    )
