"""Chooses each token's experts on the device."""

import triton
import triton.language as tl

from mag.kernels import ops
from mag.kernels.triton.common import await_inputs, is_real, load_float, ordered, sigmoid
from mag.kernels.triton.launch import Site, covering


@triton.jit
def route(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    SCORE: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    LANES: tl.constexpr,
    RANKS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A padding row gets expert -1, which the expert kernels skip."""
    row, expert, rank = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, RANKS)
    real = is_real(batch, row, step_tokens)
    if bias is not None:
        offsets = load_float(bias + expert, expert < EXPERTS)
    await_inputs(EARLY)
    scores = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, 0.0).to(tl.float32)
    if SCORE == "sigmoid":
        scores = sigmoid(scores)
    if bias is not None:
        scores += offsets
    keys = tl.where(expert < EXPERTS, ordered(scores), -(2**31))
    chosen, best = tl.zeros((RANKS,), tl.int32), tl.zeros((RANKS,), tl.int32)
    for i in tl.static_range(ACTIVE):
        top = tl.max(keys, 0)
        winner = tl.min(tl.where(keys == top, expert, LANES), 0)
        keys = tl.where(expert == winner, -(2**31), keys)
        chosen, best = tl.where(rank == i, winner, chosen), tl.where(rank == i, top, best)
    if SCORE == "sigmoid":
        shares = sigmoid(load_float(logits + row * EXPERTS + chosen, rank < ACTIVE))
        shares = tl.where(rank < ACTIVE, shares, 0.0)
        shares /= tl.sum(shares, 0) + eps
    else:
        kept = tl.where(rank < ACTIVE, ordered(best).to(tl.float32, bitcast=True), -float("inf"))
        shares = tl.exp(kept - tl.max(kept, 0))
        shares /= tl.sum(shares, 0)
    if gains is not None:
        shares *= load_float(gains + chosen, rank < ACTIVE)
    if scale is not None:
        shares *= scale
    tl.store(ids + row * ACTIVE + rank, tl.where(real, chosen, -1), rank < ACTIVE)
    tl.store(weights + row * ACTIVE + rank, shares, rank < ACTIVE)


def lower(op: ops.Route, site: Site) -> None:
    site.launch(
        route,
        (site.shape.rows,),
        warps=1,
        ids=op.out_ids,
        weights=op.out_weights,
        logits=op.logits,
        bias=op.bias,
        gains=op.gains,
        scale=None if op.scale == 1 else float(op.scale),
        eps=float(op.eps),
        SCORE=op.score,
        EXPERTS=op.logits.width,
        ACTIVE=op.out_ids.width,
        LANES=covering(op.logits.width),
        RANKS=covering(op.out_ids.width),
    )
