"""Mamba-2's scan for many tokens, as matrix products over chunks of them.

With G the running log decay within a chunk and S the state before it, token i reads
exp(G_i) C_i S, and exp(G_i - G_j) t_j (C_i . B_j) x_j from each j <= i. A program carries one
head's state through the chunks.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    first_tile,
    load_float,
    saturated,
    session_of,
    silu,
    softplus,
    store_float,
)
from mag.kernels.backends.triton.core.launch import Card, Site, around, cdiv
from mag.kernels.backends.triton.ssm.conv import convolved
from mag.kernels.backends.triton.ssm.scan_short import channels_of, scan_arguments
from mag.kernels.ir import ops

_COLUMNS = 64
COLUMNS = tl.constexpr(_COLUMNS)


@triton.jit
def scan_chunked(
    out: tl.tensor,
    xbc: tl.tensor,
    z: tl.tensor,
    step: tl.tensor,
    decay: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    state_stride: tl.tensor,
    S: tl.constexpr,
    CHUNK: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    head, session = tl.program_id(1), tl.program_id(2)
    slot, count, start = session_of(batch, session)
    t, i = tl.arange(0, CHUNK), tl.arange(0, S.state_block)
    j = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    own = states + slot.to(tl.int64) * state_stride
    cells = own + (head * S.state_dim + i[:, None]) * S.head_dim + j
    in_state = (i[:, None] < S.state_dim) & (j < S.head_dim) & (count > 0)
    state = load_float(cells, in_state & (start > 0))
    x_at, b_at, c_at = channels_of(head, S)
    rate, offset, skipped = tl.load(decay + head), tl.load(bias + head), tl.load(skip + head)
    top = first_tile(batch, session, step_tokens, 1, PACKED)
    for first in range(0, count, CHUNK):
        row, real = top + first + t, first + t < count
        lengths = softplus(load_float(step + row * S.heads + head, real) + offset)
        lengths = tl.where(real, lengths, 0.0)
        g, g_end = rate * tl.cumsum(lengths, 0), rate * tl.sum(lengths, 0)
        inputs = xbc + row[:, None] * S.width
        in_head = real[:, None] & (j < S.head_dim)
        in_group = real[:, None] & (i[None, :] < S.state_dim)
        x = tl.load(inputs + x_at + j, in_head, 0.0).to(tl.float16)
        b = tl.load(inputs + b_at + i[None, :], in_group, 0.0).to(tl.float16)
        c = tl.load(inputs + c_at + i[None, :], in_group, 0.0).to(tl.float16)

        fading = tl.exp(tl.minimum(g[:, None] - g[None, :], 0.0)) * lengths[None, :]
        scores = tl.where(t[:, None] >= t[None, :], tl.dot(c, tl.trans(b)) * fading, 0.0)
        y = tl.dot(saturated(scores), x, tl.dot(c, saturated(state)) * tl.exp(g)[:, None])
        at = row[:, None] * (S.heads * S.head_dim) + x_at + j
        store_float(out + at, (y + skipped * x) * silu(load_float(z + at, in_head)), in_head)
        written = saturated(x * (lengths * tl.exp(tl.minimum(g_end - g, 0.0)))[:, None])
        state = tl.dot(tl.trans(b), written, state * tl.exp(g_end))
    tl.store(cells, state, in_state)


def candidates(card: Card) -> list[Mapping[str, int]]:
    if card.roomy:
        return around({"chunk": 64, "warps": 4, "stages": 2}, {"stages": 1}, {"warps": 8})
    # These cards' tensor cores take both operands from registers, which a longer chunk overflows.
    return around({"chunk": 32, "warps": 8, "stages": 2}, {"stages": 1}, {"warps": 4})


def lower(op: ops.SelectiveScan, site: Site) -> None:
    xbc = convolved(site, op.xbc, op.conv, "fp16")
    site.launch(
        scan_chunked,
        (cdiv(op.head_dim, _COLUMNS), op.heads, site.shape.sessions),
        warps=site.config["warps"],
        stages=site.config["stages"],
        xbc=xbc,
        CHUNK=site.config["chunk"],
        **scan_arguments(op, site),
    )
