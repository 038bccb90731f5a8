"""Products with many rows of input, on the tensor cores. Bound by arithmetic."""

from collections.abc import Mapping

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    await_inputs,
    is_real,
    store_float,
)
from mag.kernels.backends.triton.core.formulas import (
    finished,
    joined,
    operands_of,
    read_values,
    read_weights,
)
from mag.kernels.backends.triton.core.launch import Card, Pointer, Site, around, cdiv, packing_of
from mag.kernels.backends.triton.core.packing import Packing, packing
from mag.kernels.backends.triton.core.tiles import read_block, read_columns
from mag.kernels.backends.triton.rows.rowwise import prologue_result
from mag.kernels.ir import ops
from mag.kernels.ir.weights import F16, Weight

_EXPANDED_MOST = 1 << 27  # weights; bounds the scratch that a float16 copy takes


@triton.jit
def _awaited(y: tl.tensor, P: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """A use of `y` that costs nothing, but makes Triton wait for the product.

    On Hopper it would otherwise leave a product running into the next turn of the loop, whose
    decoding can then overwrite the registers that the tensor cores are still reading.
    """
    if PTX and P.name != "f16":
        y = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [y], tl.float32, True, 1)
    return y


@triton.jit
def tile_product(
    x: tl.tensor,
    weight: tl.tensor,
    up: tl.tensor,
    first_row: tl.tensor,
    WIDTH: tl.constexpr,
    P: tl.constexpr,
    UP: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    """BN rows of `weight`, and of `up`, times the input rows at `x` [M, 1], each as [BN, M].

    The weights come first because only that operand can stay in registers.
    """
    y = tl.zeros((BN, x.shape[0]), tl.float32)
    y_up = y
    for first in range(0, P.columns, BK):
        inputs = tl.trans(read_columns(x, first, BK, P.columns))
        block = read_block(weight, first_row, first, WIDTH, BN, BK, P, PTX)
        if UP is not None:
            up_block = read_block(up, first_row, first, WIDTH, BN, BK, UP, PTX)
        y = _awaited(tl.dot(block, inputs, y), P, PTX)
        if UP is not None:
            y_up = _awaited(tl.dot(up_block, inputs, y_up), UP, PTX)
    return y, y_up


@triton.jit
def matmul(
    out: tl.tuple,  # and the epilogue's operands
    x: tl.tensor,
    weight: tl.tensor,
    up: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    P: tl.constexpr,
    UP: tl.constexpr,
    C: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BM
    spans_sessions = first % step_tokens + BM > step_tokens
    needed = spans_sessions | is_real(batch, first, step_tokens)
    await_inputs(PDL)
    if needed:
        m, first_row = first + tl.arange(0, BM), tl.program_id(1) * BN
        row, n = tl.minimum(m, rows - 1)[:, None], first_row + tl.arange(0, BN)[None, :]
        inputs = x + row * P.columns
        y, y_up = tile_product(inputs, weight, up, first_row, WIDTH, P, UP, BN, BK, PTX)
        mask = (m < rows)[:, None] & (n < WIDTH)
        values = read_values(out, 1, C, row, n, mask, WIDTH)
        operands = joined(read_weights(out, 1, C, n, WIDTH), values)
        y = finished(C, tl.trans(y), tl.trans(y_up), operands)
        store_float(out[0] + row * WIDTH + n, y, mask)


@triton.jit
def expand(
    out: tl.tensor,
    weight: tl.tensor,
    ROWS: tl.constexpr,
    P: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """A matrix in float16, for a step with so many rows that decoding it once is cheaper."""
    first_row, first = tl.program_id(0) * BN, tl.program_id(1) * BK
    n, column = first_row + tl.arange(0, BN)[:, None], first + tl.arange(0, BK)[None, :]
    block = read_block(weight, first_row, first, ROWS, BN, BK, P, PTX)
    tl.store(out + n * P.columns + column, block, (n < ROWS) & (column < P.columns))


def candidates(rows: int, card: Card) -> list[Mapping[str, int]]:
    if rows <= 32:
        return around({"m": max(rows, 16), "n": 64, "k": 64, "warps": 4, "stages": 3}, {"k": 128})
    if rows <= 512 or not card.roomy:
        return around(
            {"m": 64, "n": 64, "k": 64, "warps": 4, "stages": 3},
            {"m": 128},
            {"k": 128},
            {"m": 128, "n": 128, "warps": 8},
        )
    return around(
        {"m": 128, "n": 128, "k": 64, "warps": 4, "stages": 3, "expand": 1},
        {"m": 256, "warps": 8, "stages": 4, "expand": 0},
        {"m": 256, "warps": 8},
        {"expand": 0},
        {"warps": 8, "stages": 4, "expand": 0},
    )


def lower(op: ops.Linear, site: Site) -> None:
    rows, config = site.shape.rows_of(op.gemms[0].out), site.config
    x = prologue_result(op, site)
    for gemm in op.gemms:
        weight, layout = _operand(site, gemm.weight)
        up, up_layout = _operand(site, gemm.up) if gemm.up else (None, None)
        width = gemm.out.width
        m, n, warps = config["m"], config["n"], config["warps"]
        if width <= 512 or layout.name == "f32":  # more, smaller programs
            m, n, warps = min(m, 128 if width > 256 else 64), 64, 4
        elif gemm.up:
            m = min(m, 64 * warps // 4)
        stages = config["stages"]
        if site.card.gfx and gemm.up and layout.name == "f32":  # three overfill AMD's 64 KiB
            stages = min(stages, 2)
        site.launch(
            matmul,
            (cdiv(rows, m), cdiv(width, n)),
            warps=warps,
            stages=stages,
            out=(gemm.out, *operands_of(gemm.epilogue)),
            x=x,
            weight=weight,
            up=up,
            step_tokens=rows // site.shape.sessions,
            rows=rows,
            WIDTH=width,
            P=layout,
            UP=up_layout,
            C=gemm.epilogue.code,
            BM=m,
            BN=n,
            BK=config["k"],
        )


def _operand(site: Site, weight: Weight) -> tuple[Weight | Pointer, Packing]:
    if not site.config.get("expand") or weight.layout is F16 or weight.size > _EXPANDED_MOST:
        return weight, packing_of(weight)
    rows, columns = weight.shape
    copy = site.temporary("fp16", weight.size)
    grid = cdiv(rows, 64), cdiv(columns, 128)
    site.launch(
        expand, grid, out=copy, weight=weight, ROWS=rows, P=packing_of(weight), BN=64, BK=128
    )
    return copy, packing(F16, columns)
