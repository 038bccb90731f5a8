"""`Argmax`, in two launches: each block of the vocabulary nominates its best, and one of them wins.

A score and its index are one int64 key, so a single reduction finds the best and breaks ties.
"""

from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import await_inputs, load_float, ordered
from mag.kernels.backends.triton.core.launch import Site, cdiv, covering
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.ir import ops

_BLOCK = 2048
ABSENT, LARGEST = tl.constexpr(-(2**63)), tl.constexpr(2**31 - 1)


@triton.jit
def _keys(logits: tl.tensor, bonus: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = load_float(logits + index, mask)
    if bonus is not None:
        x += load_float(bonus + index, mask)
    x = tl.where(x == x, tl.where(x == 0, 0.0, x), -float("inf"))  # -0 ties with 0
    return tl.where(mask, (ordered(x).to(tl.int64) << 32) + (index ^ LARGEST), ABSENT)


@triton.jit
def _index_of(key: tl.tensor) -> tl.tensor:
    return key.to(tl.int32) ^ LARGEST


@triton.jit
def _largest(keys: tl.tensor, COUNT: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    rank, best = tl.arange(0, RANKS), tl.full((RANKS,), ABSENT, tl.int64)
    for i in range(COUNT):
        top = tl.max(keys, 0)
        keys, best = tl.where(keys == top, ABSENT, keys), tl.where(rank == i, top, best)
    return best


@triton.jit
def nominate(
    nominees: tl.tensor,
    logits: tl.tensor,
    bonus: tl.tensor,
    WIDTH: tl.constexpr,
    AMONG: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    block, row = tl.program_id(0), tl.program_id(1)
    index = block * BLOCK + tl.arange(0, BLOCK)
    if bonus is not None:
        bonus += row * WIDTH
    best = _largest(_keys(logits + row * WIDTH, bonus, index, index < WIDTH), AMONG, RANKS)
    tl.store(nominees + (row * tl.num_programs(0) + block) * RANKS + tl.arange(0, RANKS), best)


@triton.jit
def elect(
    out: tl.tensor,
    nominees: tl.tensor,
    logits: tl.tensor,
    bonus: tl.tensor,
    WIDTH: tl.constexpr,
    AMONG: tl.constexpr,
    RANKS: tl.constexpr,
    NOMINEES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    keys = tl.where(i < NOMINEES, tl.load(nominees + row * NOMINEES + i, i < NOMINEES), ABSENT)
    if bonus is not None:
        best = _largest(keys, AMONG, RANKS)
        keys = _keys(logits + row * WIDTH, bonus + row * WIDTH, _index_of(best), best != ABSENT)
    tl.store(out + row, _index_of(tl.max(keys, 0)))


@LOWERINGS.register(ops.Argmax)
def lower(op: ops.Argmax, site: Site) -> None:
    rows, blocks = site.shape.rows_of(op.out), cdiv(op.logits.width, _BLOCK)
    # With `among`, the bonus counts only once the largest logits are known.
    early, late = (None, op.bonus) if op.among else (op.bonus, None)
    among = op.among if late else 1
    count = blocks * covering(among)
    shared: dict[str, Any] = {
        "nominees": site.temporary("i64", rows * count),
        "logits": op.logits,
        "WIDTH": op.logits.width,
        "AMONG": among,
        "RANKS": covering(among),
    }
    site.launch(nominate, (blocks, rows), bonus=early, BLOCK=_BLOCK, **shared)
    site.launch(
        elect, (rows,), out=op.out, bonus=late, NOMINEES=count, BLOCK=covering(count), **shared
    )
