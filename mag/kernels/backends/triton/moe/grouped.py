"""Routed experts for many tokens: (token, rank) pairs are listed by expert, then tiled."""

from collections.abc import Mapping

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    await_inputs,
    is_real,
    load_float,
    store_float,
)
from mag.kernels.backends.triton.core.formulas import finished, operands_of, read_values
from mag.kernels.backends.triton.core.launch import (
    Card,
    Pointer,
    Site,
    around,
    cdiv,
    covering,
    packing_of,
)
from mag.kernels.backends.triton.gemm.matmul import tile_product
from mag.kernels.backends.triton.moe.direct import expert_at, finished_for, first_stacks
from mag.kernels.ir import ops
from mag.kernels.ir.ops.expression import PRODUCT
from mag.kernels.ir.ops.formula import UNCHANGED
from mag.kernels.ir.weights import Weight


@triton.jit
def list_pairs(
    lists: tl.tensor,
    counts: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    ACTIVE: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program an expert. A token routes to an expert at most once."""
    expert, rank, count = tl.program_id(0), tl.arange(0, RANKS)[None, :], 0
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)[:, None]
        pair = row * ACTIVE + rank
        routed = tl.load(ids + pair, (row < rows) & (rank < ACTIVE), -1) == expert
        found = tl.max(tl.where(routed, pair, -1), 1)
        hit = (found >= 0).to(tl.int32)
        tl.store(lists + expert * rows + count + tl.cumsum(hit, 0) - 1, found, found >= 0)
        count += tl.sum(hit, 0)
    tl.store(counts + expert, count)


@triton.jit
def list_tiles(
    tiles: tl.tensor,
    counts: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """For each tile of pairs: its expert, its place in that expert's list, and the pairs left."""
    tile, experts = tl.program_id(0), tl.arange(0, LANES)
    count = tl.load(counts + experts, experts < EXPERTS, 0)
    ends = tl.cumsum(tl.cdiv(count, BM), 0)
    expert = tl.sum((ends <= tile).to(tl.int32), 0)
    first = (tile - tl.max(tl.where(ends <= tile, ends, 0), 0)) * BM
    tl.store(tiles + 4 * tile, expert)
    tl.store(tiles + 4 * tile + 1, first)
    tl.store(tiles + 4 * tile + 2, tl.sum(tl.where(experts == expert, count, 0), 0) - first)


@triton.jit
def _multiply_pairs(
    out: tl.tuple,
    x: tl.tensor,
    weight: tl.tensor,
    up: tl.tensor,
    places: tl.tensor,
    tile: tl.tuple,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,
    P: tl.constexpr,
    UP: tl.constexpr,
    C: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    expert, pairs, left = tile
    m, first_row = tl.arange(0, BM), tl.program_id(0) * BN
    pair = tl.load(pairs + tl.minimum(m, left - 1))[:, None]
    inputs, blob = x + pair // SHARE * P.columns, expert_at(weight, places, expert, WIDTH, P)
    if UP is None:
        y, y_up = tile_product(inputs, blob, None, first_row, WIDTH, P, UP, BN, BK, PTX)
    else:
        up_blob = expert_at(up, places, expert, WIDTH, UP)
        y, y_up = tile_product(inputs, blob, up_blob, first_row, WIDTH, P, UP, BN, BK, PTX)
    n = first_row + tl.arange(0, BN)[None, :]
    y = finished_for(out, C, y, y_up, expert, first_row + tl.arange(0, BN)[:, None], WIDTH)
    store_float(out[0] + pair * WIDTH + n, tl.trans(y), (m < left)[:, None] & (n < WIDTH))


@triton.jit
def grouped_matmul(
    out: tl.tuple,  # and the epilogue's weights
    x: tl.tensor,
    weight: tl.tensor,
    up: tl.tensor,
    places: tl.tensor,
    lists: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,  # pairs that read one row of x
    P: tl.constexpr,
    UP: tl.constexpr,
    C: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """An expert's last few pairs get a narrow tile."""
    entry = tiles + 4 * tl.program_id(1)
    expert, first, left = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    tile = expert, lists + expert * rows + first, left
    FEW: tl.constexpr = BM // 4 if BM >= 64 else 0
    if left > FEW:
        _multiply_pairs(out, x, weight, up, places, tile, WIDTH, SHARE, P, UP, C, BM, BN, BK, PTX)
    elif FEW > 0:  # noqa: SIM102 (the outer test is decided when compiling)
        if left > 0:
            _multiply_pairs(
                out, x, weight, up, places, tile, WIDTH, SHARE, P, UP, C, FEW, BN, BK, PTX
            )


@triton.jit
def sum_pairs(
    out: tl.tuple,  # and the epilogue's operands
    results: tl.tensor,
    weights: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = is_real(batch, row, step_tokens)
    await_inputs(PDL)
    if real:
        values = read_values(out, 1, C, row, column, column < WIDTH, WIDTH)
        y = tl.zeros((BLOCK,), tl.float32)
        for rank in tl.static_range(ACTIVE):
            pair = row * ACTIVE + rank
            y += tl.load(weights + pair) * load_float(
                results + pair * WIDTH + column, column < WIDTH
            )
        store_float(out[0] + row * WIDTH + column, finished(C, y, y, values), column < WIDTH)


def candidates(op: ops.Experts, rows: int, card: Card) -> list[Mapping[str, int]]:
    each = rows * op.ids.width / op.count
    if each <= 12:
        return around(
            {"m": 16, "n": 128, "k": 64, "warps": 4, "stages": 3},
            {"m": 32},
            {"k": 128},
            {"stages": 5},
        )
    if each <= 48 or not card.roomy:
        return around(
            {"m": 64, "n": 128, "k": 64, "warps": 4, "stages": 3 if card.roomy else 2},
            {"n": 256, "warps": 8},
            {"m": 32},
        )
    return around(
        {"m": 128, "n": 128, "k": 64, "warps": 4, "stages": 3},
        {"n": 256, "warps": 8, "stages": 4},
        {"stages": 4},
        {"m": 64},
        {"n": 256, "k": 128, "warps": 8},
        {"m": 64, "n": 256, "warps": 8, "stages": 4},
    )


def lower(op: ops.Experts, site: Site, *, places: Pointer | None = None) -> None:
    _, inner, width = op.up.shape
    rows, active, config = site.shape.rows, op.ids.width, site.config
    lists, tiles, most_tiles = launch_lists(op, site, config["m"])
    hidden = site.temporary("fp16", rows * active * inner)
    results = site.temporary("fp16", rows * active * width)

    def multiply(
        out: Pointer,
        x: ops.Value | Pointer,
        share: int,
        weight: Weight,
        up: Weight | None,
        epilogue: ops.Formula,
    ) -> None:
        n = config["n"] // (2 if up else 1)
        site.launch(
            grouped_matmul,
            (cdiv(weight.shape[1], n), most_tiles),
            warps=config["warps"],
            stages=config["stages"],
            out=(out, *epilogue.weights),
            x=x,
            weight=weight,
            up=up,
            places=places,
            lists=lists,
            tiles=tiles,
            rows=rows,
            WIDTH=weight.shape[1],
            SHARE=share,
            P=packing_of(weight),
            UP=packing_of(up) if up else None,
            C=epilogue.code,
            BM=config["m"],
            BN=n,
            BK=config["k"],
        )

    multiply(hidden, op.x, active, *first_stacks(op), op.hidden)
    multiply(results, hidden, 1, op.down, None, down_epilogue(op))
    launch_sum(op, site, results)


def down_epilogue(op: ops.Experts) -> ops.Formula:
    """For one expert's product, before the sum."""
    return ops.Formula.of(op.bias.size, PRODUCT + op.bias) if op.bias else UNCHANGED


def launch_lists(op: ops.Experts, site: Site, tile: int) -> tuple[Pointer, Pointer, int]:
    """Each expert's pairs, the table of their tiles, and the most tiles that there can be."""
    experts, rows, active = op.count, site.shape.rows, op.ids.width
    most_tiles = rows * active // tile + min(experts, rows * active)
    lists, counts = site.temporary("i32", experts * rows), site.temporary("i32", experts)
    tiles = site.temporary("i32", 4 * most_tiles)
    site.launch(
        list_pairs,
        (experts,),
        warps=8,
        lists=lists,
        counts=counts,
        ids=op.ids,
        rows=rows,
        ACTIVE=active,
        RANKS=covering(active),
        BLOCK=1024,
    )
    site.launch(
        list_tiles,
        (most_tiles,),
        warps=1,
        tiles=tiles,
        counts=counts,
        EXPERTS=experts,
        LANES=covering(experts),
        BM=tile,
    )
    return lists, tiles, most_tiles


def launch_sum(op: ops.Experts, site: Site, results: Pointer) -> None:
    width, active = op.out.width, op.ids.width
    block = 256 if site.pdl else 1024  # few rows are bound by latency
    site.launch(
        sum_pairs,
        (site.shape.rows, cdiv(width, block)),
        eager=True,
        out=(op.out, *operands_of(op.epilogue)),
        results=results,
        weights=op.weights,
        C=op.epilogue.code,
        WIDTH=width,
        ACTIVE=active,
        BLOCK=block,
    )
