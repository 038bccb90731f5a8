"""The gated delta rule for one token a session, with its convolution and its norm.

A program holds one head's state [key_dim, value_dim] in registers. Bound by latency.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    await_inputs,
    load_float,
    session_of,
    sigmoid,
    silu,
    softplus,
    store_float,
)
from mag.kernels.backends.triton.core.launch import Card, Pointer, Site, around, covering
from mag.kernels.backends.triton.ssm.conv import RING, from_ring
from mag.kernels.ir import ops


@dataclass(frozen=True)
class DeltaHeads:
    """The sizes of a delta op. Blocks are dimensions rounded up for tiles."""

    count: int
    key_heads: int
    key_dim: int
    value_dim: int
    key_block: int
    value_block: int
    width: int  # of qkv
    tiled: bool

    def __repr__(self) -> str:
        return f"{self.count}_{self.key_heads}_{self.key_dim}_{self.value_dim}_{self.tiled}"


def heads_of(op: ops.GatedDeltaRule) -> DeltaHeads:
    dims = op.key_dim, op.value_dim
    # On Hopper, Triton 3.6 and 3.7 miscompile a chain of products over operands 32 wide.
    blocks = (max(covering(dim), 64) for dim in dims)
    return DeltaHeads(
        op.heads, op.key_heads, *dims, next(blocks), next(blocks), op.qkv.width, op.tiled
    )


@triton.jit
def channels_of(head: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """Where a head's query, key and value begin in a row of qkv."""
    source = head % H.key_heads if H.tiled else head // (H.count // H.key_heads)
    keys_width: tl.constexpr = H.key_heads * H.key_dim
    return source * H.key_dim, keys_width + source * H.key_dim, 2 * keys_width + head * H.value_dim


@triton.jit
def log_decay(alpha: tl.tensor, decay: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return decay * softplus(alpha + bias)


@triton.jit
def delta_step(
    out: tl.tensor,
    qkv: tl.tensor,
    z: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    decay: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    taps: tl.tensor,
    rings: tl.tensor,
    states: tl.tensor,
    batch: tl.tensor,
    state_stride: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    TAPS: tl.constexpr,
    SIGMOID_GATE: tl.constexpr,
    VERIFY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    head, row = tl.program_id(0), tl.program_id(1)
    slot, count, position = session_of(batch, row)
    BLOCK: tl.constexpr = max(H.key_block, H.value_block)
    i, own = tl.arange(0, BLOCK), slot.to(tl.int64) * state_stride
    in_key, in_value = (i < H.key_dim) & (count > 0), (i < H.value_dim) & (count > 0)
    cells = states + own + (head * H.key_dim + i[:, None]) * H.value_dim + i[None, :]
    in_state = in_key[:, None] & in_value[None, :]
    state = load_float(cells, in_state & (position > 0))

    # The query, key and value go through the convolution as one vector [BLOCK, 4], the last unused.
    q_at, k_at, v_at = channels_of(head, H)
    part, d = tl.arange(0, 4 * BLOCK) % 4, tl.arange(0, 4 * BLOCK) // 4
    channel = tl.where(part == 0, q_at, tl.where(part == 2, k_at, v_at)) + d
    used = (d < tl.where(part == 1, H.value_dim, H.key_dim)) & (part < 3) & (count > 0)
    if taps is not None:
        history, tap = from_ring(rings + own, taps, channel, used, position, H.width, TAPS)
    rate, offset = tl.load(decay + head), tl.load(bias + head)
    gains = load_float(gain + i, in_value)
    await_inputs(PDL)

    at = (row * H.count + head) * H.value_dim + i
    x, gates = load_float(qkv + row * H.width + channel, used), load_float(z + at, in_value)
    kept = tl.exp(log_decay(tl.load(alpha + row * H.count + head).to(tl.float32), rate, offset))
    strength = sigmoid(tl.load(beta + row * H.count + head).to(tl.float32))
    if taps is not None:
        # Heads that share a key head write the same inputs, to a row that no head reads now.
        if not VERIFY:
            tl.store(rings + own + position % RING * H.width + channel, x, used)
        x = silu(history + tap * x)
    qk, values = tl.split(tl.reshape(x, BLOCK, 2, 2))
    q, k = tl.split(qk * tl.rsqrt(tl.sum(qk * qk, 0) + 1e-6)[None, :])
    v, _ = tl.split(values)
    state *= kept
    state += k[:, None] * ((v - tl.sum(state * k[:, None], 0)) * strength)[None, :]
    y = tl.sum(state * q[:, None], 0) * H.key_dim**-0.5
    gates = sigmoid(gates) if SIGMOID_GATE else silu(gates)
    y *= tl.rsqrt(tl.sum(y * y, 0) / H.value_dim + eps) * gains * gates
    store_float(out + at, y, in_value)
    if not VERIFY:
        tl.store(cells, state, in_state)


def candidates(op: ops.GatedDeltaRule, card: Card) -> list[Mapping[str, int]]:
    """With "cuda", `cuda/delta_token.cu` does the same."""
    portable = around({"warps": 4}, {"warps": 8})
    if not card.cuda_c or max(op.key_dim, op.value_dim) > 128:
        return portable
    return [*around({"cuda": 1, "warps": 8}, {"warps": 16}), portable[0]]


def lower(op: ops.GatedDeltaRule, site: Site) -> None:
    frame, conv, warps = site.frame, op.conv, site.config["warps"]
    arguments: dict[str, Any] = {
        "out": op.out,
        "qkv": op.qkv,
        "z": op.z,
        "alpha": op.alpha,
        "beta": op.beta,
        "decay": op.decay,
        "bias": op.bias,
        "gain": op.norm.weight,
        "taps": conv.weight if conv else None,
        "rings": Pointer(frame.states[conv], "fp32") if conv else None,
        "states": Pointer(frame.states[op.decay], "fp32"),
        "state_stride": frame.state_bytes // 4,
        "eps": float(op.norm.eps),
        "H": heads_of(op),
        "TAPS": conv.weight.shape[1] if conv else 0,
        "SIGMOID_GATE": op.sigmoid_gate,
        "VERIFY": site.shape.verify,
    }
    grid = op.heads, site.shape.sessions
    if "cuda" not in site.config:
        return site.launch(delta_step, grid, warps=warps, **arguments)
    arguments |= {"WARPS": warps, "RING": ops.CONV_RING, "blocks": 2}
    site.launch_cuda(
        "delta_token", grid, warps=warps, shared_bytes=512 * (3 + 2 * warps), **arguments
    )
