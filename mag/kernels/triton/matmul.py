"""Products with many rows of input, on the tensor cores. Bound by arithmetic."""

from collections.abc import Mapping

import triton
import triton.language as tl

from mag.kernels import ops
from mag.kernels.triton.codes import read_tile
from mag.kernels.triton.common import await_inputs, is_real, silu, store_sum
from mag.kernels.triton.launch import Card, Pointer, Site, around, cdiv, covering, packing_of
from mag.kernels.triton.packing import Packing, packing
from mag.kernels.triton.rowwise import launch_norm
from mag.kernels.weights import F16, Weight

_EXPANDED_MOST = 1 << 27  # weights; bounds the scratch that a float16 copy takes


@triton.jit
def tile_product(
    x: tl.tensor,
    weight: tl.tensor,
    up: tl.tensor,
    n: tl.tensor,
    P: tl.constexpr,
    UP: tl.constexpr,
    BK: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Input rows at `x` [M, 1] times weight rows `n` [N, 1]; with `up`, silu of that times up's."""
    y = tl.zeros((x.shape[0], n.shape[0]), tl.float32)
    rows = weight + n * P.stride
    if UP is not None:
        y_up = tl.zeros_like(y)
        up_rows = up + n * UP.stride
    for first in range(0, P.columns, BK):
        inputs = tl.load(x + first + tl.arange(0, BK)[None, :]).to(tl.float16)
        y = tl.dot(inputs, tl.trans(read_tile(rows, rows + P.scales_at, first, BK, P, PTX)), y)
        if UP is not None:
            w = read_tile(up_rows, up_rows + UP.scales_at, first, BK, UP, PTX)
            y_up = tl.dot(inputs, tl.trans(w), y_up)
    if UP is not None:
        y = silu(y) * y_up
    return y


@triton.jit
def matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    up: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    P: tl.constexpr,
    UP: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PTX: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BM
    spans_sessions = first % step_tokens + BM > step_tokens
    needed = spans_sessions | is_real(batch, first, step_tokens)
    await_inputs(EARLY)
    if needed:
        m, n = first + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
        row = tl.minimum(m, rows - 1)[:, None]
        source = tl.minimum(n, WIDTH - 1)[:, None]
        y = tile_product(x + row * P.columns, weight, up, source, P, UP, BK, PTX) * scale
        mask = (m < rows)[:, None] & (n < WIDTH)[None, :]
        store_sum(out, y, residual, gate, row, n[None, :], mask, WIDTH)


@triton.jit
def expand(
    out: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    P: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """A matrix in float16, for a step with so many rows that decoding it once is cheaper."""
    n, first = tl.program_id(0) * BN + tl.arange(0, BN)[:, None], tl.program_id(1) * BK
    source = weight + tl.minimum(n, rows - 1) * P.stride
    column = first + tl.arange(0, BK)[None, :]
    tile = read_tile(source, source + P.scales_at, first, BK, P, PTX)
    tl.store(out + n * P.columns + column, tile, (n < rows) & (column < P.columns))


def depth_tile(wanted: int, columns: int) -> int:
    """The widest tile up to `wanted` that divides a row."""
    return min(wanted, columns & -columns)


def candidates(rows: int, card: Card) -> list[Mapping[str, int]]:
    if rows <= 32:
        return around(
            {"m": 16 if rows <= 16 else 32, "n": 32, "k": 128, "warps": 4, "stages": 3},
            {"n": 16, "k": 256, "warps": 2},
            {"n": 64},
            {"k": 256},
        )
    if rows <= 512 or not card.roomy:
        return around(
            {"m": 64, "n": 64, "k": 64, "warps": 4, "stages": 3},
            {"m": 128},
            {"k": 128},
            {"m": 128, "n": 128, "warps": 8},
            {"m": 128, "n": 128, "k": 32, "expand": 1},
        )
    return around(
        {"m": 128, "n": 128, "k": 64, "warps": 4, "stages": 3, "expand": 1},
        {"n": 256, "warps": 8},
        {"warps": 8, "stages": 4},
        {"m": 256, "warps": 8, "expand": 0},
    )


def lower(op: ops.Linear, site: Site) -> None:
    like, config = op.products[0].out, site.config
    rows = site.shape.rows_of(like)
    x: ops.Value | Pointer = op.x
    if op.scaling:
        x = op.out_scaled or site.temporary("fp16", rows * op.x.width)
        launch_norm(site, x, op.x, ops.Value(op.x.width, per_session=like.per_session), op.scaling)
    for product in op.products:
        weight, layout = _operand(site, product.weight)
        up, up_layout = _operand(site, product.up) if product.up else (None, None)
        width = product.out.width
        m, n, warps = config["m"], config["n"] // (2 if product.up else 1), config["warps"]
        if rows > 32 and (width <= 512 or layout.name == "f32"):  # more, smaller programs
            m, n, warps = 64, min(n, 64), 4
        n = max(min(n, covering(width)), 16)
        site.launch(
            matmul,
            (cdiv(rows, m), cdiv(width, n)),
            warps=warps,
            stages=config["stages"],
            out=product.out,
            x=x,
            weight=weight,
            up=up,
            residual=product.residual,
            gate=product.gate,
            step_tokens=rows // site.shape.sessions,
            rows=rows,
            scale=float(product.scale),
            WIDTH=width,
            P=layout,
            UP=up_layout,
            BM=m,
            BN=n,
            BK=depth_tile(config["k"], op.x.width),
        )


def _operand(site: Site, weight: Weight) -> tuple[Weight | Pointer, Packing]:
    if not site.config.get("expand") or weight.layout is F16 or weight.size > _EXPANDED_MOST:
        return weight, packing_of(weight)
    rows, columns = weight.shape
    copy = site.temporary("fp16", weight.size)
    grid = cdiv(rows, 8), cdiv(columns, 512)
    site.launch(
        expand, grid, out=copy, weight=weight, rows=rows, P=packing_of(weight), BN=8, BK=512
    )
    return copy, packing(F16, columns)
