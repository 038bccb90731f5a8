"""Attention for one token a session over quantised pages. Bound by bandwidth.

Each warp is a flash attention of its own over 16 tokens at a time. Its lanes load just the codes
that the tensor cores will want from them, so nothing passes through shared memory. That puts a
head's dimensions in another order, which the queries and the result are made to follow.
"""

import math

import triton
import triton.language as tl

from mag.kernels import ops
from mag.kernels.triton.attention import NEVER, Splits, absorb
from mag.kernels.triton.common import PAGE_TOKENS, await_inputs, session_of
from mag.kernels.triton.launch import Site, covering
from mag.kernels.triton.pages import decode_runs, fetch_runs, launch_append, page_arguments
from mag.kernels.weights import KvType


@triton.jit
def _fetch(
    plane: tl.tensor,
    first: tl.tensor,
    token: tl.tensor,
    run: tl.tensor,
    PLANE: tl.constexpr,
) -> tl.tuple:
    """Runs of 16 codes, and their scales, for tokens counted from position `first`."""
    at = first & (PAGE_TOKENS - 1)
    codes = plane + at * PLANE.code_stride
    scales = plane + PLANE.scales_at + at * PLANE.scale_stride
    return fetch_runs(codes, scales, token, run, PLANE)


@triton.jit
def attend_decode(
    parts: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    batch: tl.tensor,
    table_stride: tl.tensor,
    page_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    M: tl.constexpr,
    W: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PTX: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    D: tl.constexpr = KEYS.dim
    session, kv_head = tl.program_id(0) // (HEADS // GROUP), tl.program_id(0) % (HEADS // GROUP)
    split, splits = tl.program_id(1), tl.num_programs(1)
    slot, count, newest = session_of(batch, session)
    each = tl.cdiv(tl.cdiv(newest + 1, 16 * W), splits) * (16 * W)
    await_inputs(EARLY)
    if (count > 0) & (split * each <= newest):
        keys, values = keys + kv_head * HEAD_STRIDE, values + kv_head * HEAD_STRIDE
        table = page_table + slot * table_stride
        # Keys are [runs / 4, 2, W, g, t], and lane (g, t) takes tokens that make its scores
        # those of tokens 4t to 4t + 3. Values are [runs / 8, 4, W, g, t], for those tokens.
        i = tl.arange(0, D * W)
        k_token = i // 32 % W * 16 + i // 8 % 4 * 4 + i // (32 * W) % 2 * 2 + i // 4 % 2
        v_token = i // 32 % W * 16 + i % 4 * 4 + i // (32 * W) % 4
        k_run, v_run = i // (64 * W) * 4 + i % 4, i // (128 * W) * 8 + i // 4 % 8
        begin, end = split * each, tl.minimum(split * each + each, newest + 1)
        offset = tl.load(table + begin // PAGE_TOKENS).to(tl.int64) * page_stride
        k_codes, k_scales = _fetch(keys + offset, begin, k_token, k_run, KEYS)
        v_codes, v_scales = _fetch(values + offset, begin, v_token, v_run, VALUES)
        head, d = tl.arange(0, M), tl.arange(0, D)
        row = session * HEADS + kv_head * GROUP + tl.minimum(head, GROUP - 1)
        q = tl.reshape(tl.load(queries + row[:, None] * D + d[None, :]), M, D // 64, 4, 4, 4)
        q = tl.broadcast_to(tl.reshape(tl.permute(q, 0, 1, 3, 2, 4), 1, M, D), W, M, D)
        top, total = tl.full((W, M), NEVER, tl.float32), tl.zeros((W, M), tl.float32)
        y = tl.zeros((W, D, M), tl.float32)
        place = tl.arange(0, W)[:, None, None] * 16 + tl.arange(0, 16)[None, None, :]
        for first in range(begin, end, 16 * W):
            following = tl.where(first + 16 * W < end, first + 16 * W, first)
            offset = tl.load(table + following // PAGE_TOKENS).to(tl.int64) * page_stride
            k = tl.reshape(decode_runs(k_codes, k_scales, KEYS, PTX), D // 64, 2, W, 8, 4, 4, 4)
            scores = tl.dot(q, tl.reshape(tl.permute(k, 2, 0, 5, 4, 6, 1, 3), W, D, 16))
            k_codes, k_scales = _fetch(keys + offset, following, k_token, k_run, KEYS)
            scores = tl.permute(tl.reshape(scores, W, M, 2, 4, 2), 0, 1, 3, 2, 4)
            shares, kept, top, total = absorb(
                tl.reshape(scores, W, M, 16), first + place < end, scale, top, total
            )
            v = decode_runs(v_codes, tl.where(first + v_token < end, v_scales, 0), VALUES, PTX)
            v = tl.permute(tl.reshape(v, D // 128, 4, W, 8, 4, 16), 2, 0, 5, 3, 4, 1)
            y = tl.dot(tl.reshape(v, W, D, 16), tl.permute(shares, 0, 2, 1), y * kept[:, None, :])
            v_codes, v_scales = _fetch(values + offset, following, v_token, v_run, VALUES)
        highest = tl.max(top, 0)
        weight = tl.exp2(top - highest[None, :])
        whole = tl.sum(total * weight, 0)
        result = tl.sum(y * (weight / whole[None, :])[:, None, :], 0)
        result = tl.reshape(tl.permute(tl.reshape(result, D // 128, 16, 8, M), 3, 0, 2, 1), M, D)
        at = row * splits + split
        tl.store(parts + at[:, None] * D + d[None, :], result, (head < GROUP)[:, None])
        tl.store(log_sums + at, highest + tl.log2(whole), head < GROUP)


def suits(op: ops.Attention, kv: KvType) -> bool:
    return kv != "f16" and op.head_dim in (128, 256) and op.heads // op.kv_heads <= 16


def lower(op: ops.Attention, site: Site) -> None:
    warps, group, programs = (
        site.config["warps"],
        op.heads // op.kv_heads,
        site.shape.rows * op.kv_heads,
    )
    queries = launch_append(op, site)
    splits = Splits(op, site, programs, least=2)
    site.launch(
        attend_decode,
        (programs, splits.count),
        warps=warps,
        parts=splits.parts,
        log_sums=splits.log_sums,
        queries=queries,
        scale=op.scale * math.log2(math.e),
        HEADS=op.heads,
        GROUP=group,
        M=max(covering(group), 8),
        W=warps,
        **page_arguments(op, site),
    )
    splits.join(16 * warps)
