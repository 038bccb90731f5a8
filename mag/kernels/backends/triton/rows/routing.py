"""Chooses each token's experts on the device: in a launch of its own, or in a product's.

A warp takes a row, so that no choice waits for another warp.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    await_inputs,
    is_real,
    load_float,
    ordered,
    sigmoid,
)
from mag.kernels.backends.triton.core.launch import Site, cdiv, covering
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.ir import control, ops

FINISHED = tl.constexpr(int(control.BatchField.FINISHED))
LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


@dataclass(frozen=True)
class Choice:
    """The constants of a kernel that chooses experts."""

    score: str
    experts: int
    active: int
    rows: int
    warps: int
    last: bool  # the logits come from the same launch, so its last program to finish chooses

    def __repr__(self) -> str:
        return f"{self.score}_{self.experts}_{self.active}_{self.rows}_{self.warps}_{self.last}"

    @property
    def ranks(self) -> int:
        return max(covering(self.active), 32)

    @property
    def programs(self) -> int:
        """Of its own."""
        return 0 if self.last else cdiv(self.rows, self.warps)


@triton.jit
def _scores(logits: tl.tensor, mask: tl.tensor, C: tl.constexpr) -> tl.tensor:
    x = tl.load(logits, mask, 0.0, volatile=C.last).to(tl.float32)
    return sigmoid(x) if C.score == "sigmoid" else x


@triton.jit
def choose(
    routing: tl.tuple, batch: tl.tensor, first: tl.tensor, C: tl.constexpr, PDL: tl.constexpr
) -> None:
    """For a row a warp, from `first` on. Padding gets expert -1, which the expert kernels skip."""
    EXPERTS: tl.constexpr = C.experts
    ACTIVE: tl.constexpr = C.active
    RUNS: tl.constexpr = (EXPERTS + 31) // 32
    WARPS: tl.constexpr = C.warps
    RANKS: tl.constexpr = C.ranks
    row = tl.minimum(first + tl.arange(0, WARPS), C.rows - 1)[:, None]
    lane, rank = tl.arange(0, 32)[None, :], tl.arange(0, RANKS)[None, :]
    logits, real = routing[2] + row * EXPERTS, is_real(batch, row, routing[5])
    await_inputs(PDL)
    keys: tl.tuple = ()
    for run in tl.static_range(RUNS):
        expert = 32 * run + lane
        scores = _scores(logits + expert, expert < EXPERTS, C)
        if routing[3] is not None:
            scores += load_float(routing[3] + expert + 0 * row, expert < EXPERTS)
        key = tl.where(scores == scores, ordered(scores), HIGHEST)  # so a NaN reaches the shares
        keys += (tl.where(expert < EXPERTS, key, LOWEST),)
    chosen, best = tl.zeros((WARPS, RANKS), tl.int32), tl.zeros((WARPS, RANKS), tl.int32)
    for i in range(ACTIVE):
        own, owner = keys[0], lane + 0 * row
        for run in tl.static_range(1, RUNS):
            owner = tl.where(keys[run] > own, 32 * run + lane, owner)
            own = tl.maximum(own, keys[run])
        top = tl.max(own, 1)[:, None]
        winner = tl.min(tl.where(own == top, owner, EXPERTS), 1)[:, None]
        chosen, best = tl.where(rank == i, winner, chosen), tl.where(rank == i, top, best)
        left: tl.tuple = ()
        for run in tl.static_range(RUNS):
            left += (tl.where(32 * run + lane == winner, LOWEST, keys[run]),)
        keys = left
    kept = rank < ACTIVE
    if C.score == "sigmoid":
        shares = tl.where(kept, _scores(logits + chosen, kept, C), 0.0)
        shares /= tl.sum(shares, 1)[:, None] + routing[7]
    else:
        shares = tl.where(kept, ordered(best).to(tl.float32, bitcast=True), -float("inf"))
        shares = tl.exp(shares - tl.max(shares, 1)[:, None])
        shares /= tl.sum(shares, 1)[:, None]
    if routing[4] is not None:
        shares *= load_float(routing[4] + chosen, kept)
    tl.store(routing[0] + row * ACTIVE + rank, tl.where(real, chosen, -1), kept)
    tl.store(routing[1] + row * ACTIVE + rank, shares * routing[6], kept)


@triton.jit
def choose_if_last(routing: tl.tuple, batch: tl.tensor, C: tl.constexpr) -> None:
    """Every program of a launch calls this once it has written its part."""
    tl.debug_barrier()
    if tl.atomic_add(batch + FINISHED, 1) == tl.num_programs(0) - 1:
        tl.store(batch + FINISHED, 0)
        for first in range(0, C.rows, C.warps):
            choose(routing, batch, first, C, 0)


@triton.jit
def route(routing: tl.tuple, batch: tl.tensor, C: tl.constexpr, PDL: tl.constexpr) -> None:
    choose(routing, batch, tl.program_id(0) * C.warps, C, PDL)


def routing_of(op: ops.TopKRouter, site: Site) -> tuple[Any, ...]:
    values = op.out_ids, op.out_weights, op.logits, op.bias, op.gains
    return *values, site.shape.tokens, float(op.scale), float(op.eps)


def choice_of(op: ops.TopKRouter, site: Site, warps: int, *, last: bool = False) -> Choice:
    return Choice(op.score, op.logits.width, op.out_ids.width, site.shape.rows, warps, last)


@LOWERINGS.register(ops.TopKRouter)
def lower(op: ops.TopKRouter, site: Site) -> None:
    choice = choice_of(op, site, 1)
    site.launch(route, (choice.programs,), warps=1, routing=routing_of(op, site), C=choice)
