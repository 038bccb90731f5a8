"""Launches `cuda/delta_solve.cu` and `cuda/delta_scan.cu`: the chunked delta rule on Hopper.

The maths are those of `delta_chunked.py`, but neither W nor U is stored. With the solver
T = (I + A)^-1 beta, a chunk writes N = T (V - exp(G) K S). Keys and queries then need no decay of
their own, so the heads that read them share one copy. That halves the bytes between the kernels.
"""

from typing import Any

from mag.kernels.backends.triton.core.launch import Card, Pointer, Site
from mag.kernels.backends.triton.rows.rowwise import launch_gated_norm
from mag.kernels.backends.triton.ssm.delta_step import heads_of
from mag.kernels.ir import ops

# As in `cuda/delta_chunks.cuh`.
_CHUNK, _DIM, _BLOCK_BYTES = 64, 128, 8192
_KEY_HEAD_BYTES, _HEAD_BYTES = 4 * _BLOCK_BYTES, 4 * _BLOCK_BYTES + 8 * _CHUNK
_SCAN_BYTES = 3 * (7 * _BLOCK_BYTES + 1024 + 8)


def suits(op: ops.GatedDeltaRule, card: Card) -> bool:
    return card.cuda_c and op.key_dim == op.value_dim == _DIM and op.heads <= 4 * op.key_heads


def lower(op: ops.GatedDeltaRule, site: Site) -> None:
    frame, shape, conv = site.frame, site.shape, op.conv
    chunks, group = site.tiles(_CHUNK), op.heads // op.key_heads
    both: dict[str, Any] = {
        "of_keys": site.temporary("fp16", chunks * op.key_heads * _KEY_HEAD_BYTES // 2),
        "of_heads": site.temporary("fp16", chunks * op.heads * _HEAD_BYTES // 2),
        "step_tokens": shape.tokens,
        "state_stride": frame.state_bytes // 4,
        "H": heads_of(op),
        "PACKED": shape.sessions * shape.packed,
    }
    site.launch_cuda(
        "delta_solve",
        (op.key_heads, chunks),
        warps=4 * group,
        shared_bytes=_KEY_HEAD_BYTES + group * (3 * _BLOCK_BYTES + 8 * _CHUNK),
        blocks=max(4 // group, 1),
        qkv=op.qkv,
        alpha=op.alpha,
        beta=op.beta,
        decay=op.decay,
        bias=op.bias,
        taps=conv.weight if conv else None,
        rings=Pointer(frame.states[conv], "fp32") if conv else None,
        TAPS=conv.weight.shape[1] if conv else 0,
        RING=ops.CONV_RING,
        **both,
    )
    result = site.temporary("fp32", shape.rows * op.out.width)
    site.launch_cuda(
        "delta_scan",
        (2 * op.heads, shape.sessions),
        warps=4,
        shared_bytes=_SCAN_BYTES,
        out=result,
        states=Pointer(frame.states[op.decay], "fp32"),
        scale=_DIM**-0.5,
        **both,
    )
    launch_gated_norm(op, site, result)
