"""The gated delta rule for many tokens, as matrix products over chunks of 64.

With G the running log decay within a chunk and S the state before it, the values that the chunk
writes solve (I + A) N = beta (V - exp(G) K S), where A[i, j] = beta_i exp(G_i - G_j) k_i . k_j for
j < i. `solve_chunks` inverts I + A for all chunks at once, which gives N = U - W S. Only
`scan_chunks`, which carries S, is sequential.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    first_tile,
    load_float,
    session_of,
    sigmoid,
    tile_of,
)
from mag.kernels.backends.triton.core.launch import Card, Pointer, Site, around
from mag.kernels.backends.triton.rows.rowwise import launch_gated_norm
from mag.kernels.backends.triton.ssm.conv import convolved
from mag.kernels.backends.triton.ssm.delta_step import channels_of, heads_of, log_decay
from mag.kernels.ir import ops

_CHUNK = 64
CHUNK = tl.constexpr(_CHUNK)


@triton.jit
def _inverse(a: tl.tensor) -> tl.tensor:
    """(I + a)^-1 for a strictly lower triangle, by doubling the diagonal blocks that are solved."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -a, 0.0))
    for level in tl.static_range(1, 6):
        joining = tl.where((i ^ j) >> level == 1, a, 0.0).to(tl.float16)
        solved = inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(solved, joining).to(tl.float16), solved)
    return inverse


@triton.jit
def _unit_rows(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    rows = load_float(x, mask)
    return rows * tl.rsqrt(tl.sum(rows * rows, 1) + 1e-6)[:, None]


@triton.jit
def solve_chunks(
    w_out: tl.tensor,
    u_out: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    scores_out: tl.tensor,
    kept_out: tl.tensor,
    qkv: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    decay: tl.tensor,
    bias: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    H: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    session, chunk = tile_of(batch, tl.program_id(1), step_tokens, CHUNK, PACKED)
    _, count, _ = session_of(batch, session)
    if chunk * CHUNK < count:
        t = tl.arange(0, CHUNK)
        i, j = tl.arange(0, H.key_block)[None, :], tl.arange(0, H.value_block)[None, :]
        row = first_tile(batch, session, step_tokens, 1, PACKED) + chunk * CHUNK + t
        real, item = chunk * CHUNK + t < count, head * tl.num_programs(1) + tl.program_id(1)
        target = (item * CHUNK + t)[:, None]
        rate, offset = tl.load(decay + head), tl.load(bias + head)
        steps = log_decay(load_float(alpha + row * H.count + head, real), rate, offset)
        steps = tl.where(real, steps, 0.0)
        g, g_end = tl.cumsum(steps, 0), tl.sum(steps, 0)
        strength = tl.where(real, sigmoid(load_float(beta + row * H.count + head, real)), 0.0)
        fading = tl.exp(tl.minimum(g[:, None] - g[None, :], 0.0))
        tl.store(kept_out + item, tl.exp(g_end))

        q_at, k_at, v_at = channels_of(head, H)
        x, in_key = qkv + row[:, None] * H.width, real[:, None] & (i < H.key_dim)
        k = _unit_rows(x + k_at + i, in_key)
        tl.store(k_out + target * H.key_block + i, k * tl.exp(g_end - g)[:, None])
        k = k.to(tl.float16)
        q = _unit_rows(x + q_at + i, in_key)
        tl.store(q_out + target * H.key_block + i, q * tl.exp(g)[:, None])
        scores = tl.dot(q.to(tl.float16), tl.trans(k)) * fading
        tl.store(
            scores_out + target * CHUNK + t[None, :],
            tl.where(t[:, None] >= t[None, :], scores, 0.0),
        )

        a = tl.dot(k, tl.trans(k)) * fading * strength[:, None]
        solver = _inverse(tl.where(t[:, None] > t[None, :], a, 0.0)) * strength[None, :]
        w = tl.dot((solver * tl.exp(g)[None, :]).to(tl.float16), k)
        tl.store(w_out + target * H.key_block + i, w)
        v = tl.load(x + v_at + j, real[:, None] & (j < H.value_dim), 0.0)
        tl.store(u_out + target * H.value_block + j, tl.dot(solver.to(tl.float16), v))


@triton.jit
def scan_chunks(
    out: tl.tensor,
    w_in: tl.tensor,
    u_in: tl.tensor,
    q_in: tl.tensor,
    k_in: tl.tensor,
    scores_in: tl.tensor,
    kept_in: tl.tensor,
    states: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    state_stride: tl.tensor,
    chunks: tl.tensor,
    H: tl.constexpr,
    BV: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    """A program carries BV columns of one head's state through the chunks."""
    head, session = tl.program_id(1), tl.program_id(2)
    slot, count, start = session_of(batch, session)
    t, i = tl.arange(0, CHUNK), tl.arange(0, H.key_block)
    j = tl.program_id(0) * BV + tl.arange(0, BV)[None, :]
    own = states + slot.to(tl.int64) * state_stride
    cells = own + (head * H.key_dim + i[:, None]) * H.value_dim + j
    in_state = (i[:, None] < H.key_dim) & (j < H.value_dim) & (count > 0)
    state = load_float(cells, in_state & (start > 0))
    top = first_tile(batch, session, step_tokens, 1, PACKED)
    first = head * chunks + first_tile(batch, session, step_tokens, CHUNK, PACKED)
    for chunk in range(tl.cdiv(count, CHUNK)):
        item = first + chunk
        source = (item * CHUNK + t)[:, None]
        by_key, before = source * H.key_block + i[None, :], state.to(tl.float16)
        u = tl.load(u_in + source * H.value_block + j).to(tl.float32)
        written = (u - tl.dot(tl.load(w_in + by_key), before)).to(tl.float16)
        y = tl.dot(tl.load(q_in + by_key), before)
        y = tl.dot(tl.load(scores_in + source * CHUNK + t[None, :]), written, y)
        state = tl.dot(tl.trans(tl.load(k_in + by_key)), written, state * tl.load(kept_in + item))
        token = chunk * CHUNK + t[:, None]
        at = ((top + token) * H.count + head) * H.value_dim + j
        tl.store(out + at, y * H.key_dim**-0.5, (token < count) & (j < H.value_dim))
    tl.store(cells, state, in_state)


def candidates(card: Card) -> list[Mapping[str, int]]:
    return around(
        {"columns": 32, "warps": 4, "stages": 3 if card.roomy else 1, "solve_warps": 4},
        {"stages": 2},
        {"columns": 64},
        {"solve_warps": 8},
    )


def lower(op: ops.GatedDeltaRule, site: Site) -> None:
    shape, config, heads = site.shape, site.config, heads_of(op)
    qkv = convolved(site, op.qkv, op.conv, "fp16")
    chunks = site.tiles(_CHUNK)
    items = op.heads * chunks
    widths = dict.fromkeys("wqk", heads.key_block) | {"u": heads.value_block, "scores": _CHUNK}
    solved: dict[str, Any] = {
        name: site.temporary("fp16", items * _CHUNK * n) for name, n in widths.items()
    }
    solved["kept"] = site.temporary("fp32", items)
    site.launch(
        solve_chunks,
        (op.heads, chunks),
        warps=config["solve_warps"],
        qkv=qkv,
        alpha=op.alpha,
        beta=op.beta,
        decay=op.decay,
        bias=op.bias,
        H=heads,
        **{f"{name}_out": pointer for name, pointer in solved.items()},
    )
    result = site.temporary("fp32", shape.rows * op.out.width)
    columns = min(config["columns"], heads.value_block)
    site.launch(
        scan_chunks,
        (heads.value_block // columns, op.heads, shape.sessions),
        warps=config["warps"],
        stages=config["stages"],
        out=result,
        states=Pointer(site.frame.states[op.decay], "fp32"),
        state_stride=site.frame.state_bytes // 4,
        H=heads,
        chunks=chunks,
        BV=columns,
        **{f"{name}_in": pointer for name, pointer in solved.items()},
    )
    launch_gated_norm(op, site, result)
