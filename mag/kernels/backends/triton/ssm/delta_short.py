"""The gated delta rule for a few tokens a session, one after another, as when verifying drafts.

The columns of a head's state are independent. A program keeps a few in registers, so that a token's
sums stay within a warp, and loads each token's inputs during the one before. Bound by latency.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import await_inputs, load_float, session_of, sigmoid
from mag.kernels.backends.triton.core.launch import Pointer, Site, around, cdiv
from mag.kernels.backends.triton.rows.rowwise import launch_gated_norm
from mag.kernels.backends.triton.ssm.conv import convolved
from mag.kernels.backends.triton.ssm.delta_step import channels_of, heads_of, log_decay
from mag.kernels.ir import ops


@triton.jit
def _inputs(
    qkv: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    j: tl.tensor,
    real: tl.tensor,
    H: tl.constexpr,
) -> tl.tuple:
    q_at, k_at, v_at = channels_of(head, H)
    x, i = qkv + row * H.width, tl.arange(0, H.key_block)
    return (
        load_float(x + q_at + i, real & (i < H.key_dim)),
        load_float(x + k_at + i, real & (i < H.key_dim)),
        load_float(x + v_at + j, real & (j < H.value_dim)),
        load_float(alpha + row * H.count + head, real),
        load_float(beta + row * H.count + head, real),
    )


@triton.jit
def delta_short(
    out: tl.tensor,
    qkv: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    decay: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    state_stride: tl.tensor,
    H: tl.constexpr,
    BV: tl.constexpr,
    VERIFY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    head, session = tl.program_id(1), tl.program_id(2)
    slot, count, start = session_of(batch, session)
    i, j = tl.arange(0, H.key_block), tl.program_id(0) * BV + tl.arange(0, BV)
    own = states + slot.to(tl.int64) * state_stride
    cells = own + (head * H.key_dim + i[:, None]) * H.value_dim + j[None, :]
    in_state = (i[:, None] < H.key_dim) & (j[None, :] < H.value_dim) & (count > 0)
    state = load_float(cells, in_state & (start > 0))
    rate, offset = tl.load(decay + head), tl.load(bias + head)
    await_inputs(PDL)
    first = session * step_tokens
    inputs = _inputs(qkv, alpha, beta, first, head, j, count > 0, H)
    for t in range(count):
        q, k, v, a, b = inputs
        inputs = _inputs(qkv, alpha, beta, first + t + 1, head, j, t + 1 < count, H)
        k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
        state *= tl.exp(log_decay(a, rate, offset))
        state += k[:, None] * ((v - tl.sum(state * k[:, None], 0)) * sigmoid(b))[None, :]
        if VERIFY:
            q *= tl.rsqrt(tl.sum(q * q, 0) + 1e-6) * H.key_dim**-0.5
            at = ((first + t) * H.count + head) * H.value_dim + j
            tl.store(out + at, tl.sum(state * q[:, None], 0), j < H.value_dim)
    if not VERIFY:
        tl.store(cells, state, in_state)


def candidates() -> list[Mapping[str, int]]:
    return around({"columns": 8, "warps": 1}, {"columns": 16}, {"columns": 32, "warps": 4})


def lower(op: ops.GatedDeltaRule, site: Site) -> None:
    """No prefill step is this short, so one that does not verify is wanted for its state alone."""
    shape, columns = site.shape, site.config["columns"]
    qkv = convolved(site, op.qkv, op.conv, "fp32")
    result = site.temporary("fp32", shape.rows * op.out.width)
    site.launch(
        delta_short,
        (cdiv(op.value_dim, columns), op.heads, shape.sessions),
        warps=site.config["warps"],
        out=result,
        qkv=qkv,
        alpha=op.alpha,
        beta=op.beta,
        decay=op.decay,
        bias=op.bias,
        states=Pointer(site.frame.states[op.decay], "fp32"),
        state_stride=site.frame.state_bytes // 4,
        H=heads_of(op),
        BV=columns,
    )
    if shape.verify:
        launch_gated_norm(op, site, result)
