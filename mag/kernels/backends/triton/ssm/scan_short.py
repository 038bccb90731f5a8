"""Mamba-2's scan for one token a session, with its convolution, or for a few in turn.

A program keeps some columns of a head's state [state_dim, head_dim] in registers. Bound by latency.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    activated,
    await_inputs,
    load_float,
    session_of,
    silu,
    softplus,
    store_float,
)
from mag.kernels.backends.triton.core.launch import Pointer, Site, around, cdiv, covering
from mag.kernels.backends.triton.ssm.conv import RING, convolved, from_ring
from mag.kernels.ir import ops


@dataclass(frozen=True)
class Sizes:
    """The constants of a selective scan's kernels."""

    heads: int
    groups: int
    head_dim: int
    state_dim: int
    state_block: int  # rounded up for tiles
    width: int  # of xbc

    def __repr__(self) -> str:
        return f"{self.heads}_{self.groups}_{self.head_dim}_{self.state_dim}"


def scan_arguments(op: ops.SelectiveScan, site: Site) -> dict[str, Any]:
    block = max(covering(op.state_dim), 64)  # narrower is miscompiled; see `delta_step.heads_of`
    return {
        "out": op.out,
        "z": op.z,
        "step": op.step,
        "decay": op.decay,
        "bias": op.bias,
        "skip": op.skip,
        "states": Pointer(site.frame.states[op.decay], "fp32"),
        "state_stride": site.frame.state_bytes // 4,
        "S": Sizes(op.heads, op.groups, op.head_dim, op.state_dim, block, op.xbc.width),
    }


@triton.jit
def channels_of(head: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Where a head's x, B and C begin in a row of xbc."""
    b_at = S.heads * S.head_dim + head // (S.heads // S.groups) * S.state_dim
    return head * S.head_dim, b_at, b_at + S.groups * S.state_dim


@triton.jit
def _inputs(
    xbc: tl.tensor,
    z: tl.tensor,
    step: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    channels: tl.tuple,
    masks: tl.tuple,
    real: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    return (
        load_float(xbc + row * S.width + channels[0], masks[0] & real),
        load_float(xbc + row * S.width + channels[1], masks[1] & real),
        load_float(xbc + row * S.width + channels[2], masks[2] & real),
        load_float(z + row * S.heads * S.head_dim + channels[0], masks[0] & real),
        load_float(step + row * S.heads + head, real),
    )


@triton.jit
def scan_short(
    out: tl.tensor,
    xbc: tl.tensor,
    z: tl.tensor,
    step: tl.tensor,
    decay: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    taps: tl.tensor,  # None unless the step has one token
    conv_bias: tl.tensor,
    rings: tl.tensor,
    states: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    state_stride: tl.tensor,
    S: tl.constexpr,
    BV: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    VERIFY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = S.width
    head, session = tl.program_id(1), tl.program_id(2)
    slot, count, start = session_of(batch, session)
    i, j = tl.arange(0, S.state_block), tl.program_id(0) * BV + tl.arange(0, BV)
    in_group, in_head = (i < S.state_dim) & (count > 0), (j < S.head_dim) & (count > 0)
    own = slot.to(tl.int64) * state_stride
    cells = states + own + (head * S.state_dim + i[:, None]) * S.head_dim + j[None, :]
    in_state = in_group[:, None] & in_head[None, :]
    state = load_float(cells, in_state & (start > 0))
    x_at, b_at, c_at = channels_of(head, S)
    channels, masks = (x_at + j, b_at + i, c_at + i), (in_head, in_group, in_group)
    convs: tl.tuple = ()
    if taps is not None:
        for n in tl.static_range(3):
            history, tap = from_ring(rings + own, taps, channels[n], masks[n], start, WIDTH, TAPS)
            if conv_bias is not None:
                history += load_float(conv_bias + channels[n], masks[n])
            convs += (history, tap)
    rate, offset, skipped = tl.load(decay + head), tl.load(bias + head), tl.load(skip + head)
    await_inputs(PDL)

    first = session * step_tokens
    x, b, c, gates, raw = _inputs(xbc, z, step, first, head, channels, masks, count > 0, S)
    if taps is not None:
        # Programs that share a channel write the same input, to a row that none reads now.
        if not VERIFY:
            ring = rings + own + start % RING * WIDTH
            tl.store(ring + channels[0], x, in_head)
            tl.store(ring + channels[1], b, in_group)
            tl.store(ring + channels[2], c, in_group)
        x = activated(convs[0] + convs[1] * x, ACTIVATION)
        b = activated(convs[2] + convs[3] * b, ACTIVATION)
        c = activated(convs[4] + convs[5] * c, ACTIVATION)
    for t in range(count):
        following = _inputs(xbc, z, step, first + t + 1, head, channels, masks, t + 1 < count, S)
        length = softplus(raw + offset)
        state = state * tl.exp(rate * length) + b[:, None] * (x * length)[None, :]
        y = (tl.sum(state * c[:, None], 0) + skipped * x) * silu(gates)
        store_float(out + (first + t) * S.heads * S.head_dim + channels[0], y, in_head)
        x, b, c, gates, raw = following
    if not VERIFY:
        tl.store(cells, state, in_state)


def candidates() -> list[Mapping[str, int]]:
    return around({"columns": 32, "warps": 4}, {"columns": 8, "warps": 1}, {"columns": 64})


def lower(op: ops.SelectiveScan, site: Site) -> None:
    shape, columns = site.shape, site.config["columns"]
    conv = op.conv if shape.tokens == 1 else None
    xbc = op.xbc if conv else convolved(site, op.xbc, op.conv, "fp32")
    site.launch(
        scan_short,
        (cdiv(op.head_dim, columns), op.heads, shape.sessions),
        warps=site.config["warps"],
        xbc=xbc,
        taps=conv.weight if conv else None,
        conv_bias=conv.bias if conv else None,
        rings=Pointer(site.frame.states[conv], "fp32") if conv else None,
        BV=columns,
        TAPS=conv.weight.shape[1] if conv else 0,
        ACTIVATION=conv.activation if conv else None,
        **scan_arguments(op, site),
    )
