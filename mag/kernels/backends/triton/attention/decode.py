"""Attention for one token a session over quantised pages. Bound by bandwidth.

Each warp is a flash attention of its own over 16 tokens at a time. Its lanes load just the codes
that the tensor cores will want from them, so nothing passes through shared memory. That puts a
head's dimensions in another order, which the queries and the result are made to follow.

A head of 512 would overflow a warp's registers. The warps then take the same 16 tokens, and each
a slice of the head.
"""

import math
from collections.abc import Mapping

import triton
import triton.language as tl

from mag.kernels.backends.triton.attention.flash import absorb
from mag.kernels.backends.triton.attention.pages import (
    decode_runs,
    fetch_runs,
    page_arguments,
    page_at,
    pages_of,
)
from mag.kernels.backends.triton.attention.work import NEVER, Work, item_of
from mag.kernels.backends.triton.core.common import PAGE_TOKENS, await_inputs, session_of
from mag.kernels.backends.triton.core.launch import Pointer, Site, covering
from mag.kernels.ir import ops
from mag.kernels.ir.weights import KvType


@triton.jit
def _fetch(
    head_at: tl.tensor,
    first: tl.tensor,
    token: tl.tensor,
    run: tl.tensor,
    HEAD: tl.constexpr,
) -> tl.tuple:
    """Runs of 16 codes, and their scales, for tokens counted from position `first`."""
    at = first & (PAGE_TOKENS - 1)
    codes = head_at + at * HEAD.code_stride
    scales = head_at + HEAD.scales_at + at * HEAD.scale_stride
    return fetch_runs(codes, scales, token, run, HEAD)


@triton.jit
def attend_decode(
    work: tl.tensor,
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
    S: tl.constexpr,
    W: tl.constexpr,
    SLICED: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    REACH: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    DIM: tl.constexpr = KEYS.dim
    D: tl.constexpr = DIM // W if SLICED else DIM  # a warp's columns
    APART: tl.constexpr = 0 if SLICED else 16  # tokens from one warp's to the next one's
    TILE: tl.constexpr = 16 if SLICED else 16 * W
    GROUP: tl.constexpr = S.group
    M: tl.constexpr = S.pairs
    busy, session, kv_head, _, begin, end, _ = item_of(work, S)
    slot, _, start = session_of(batch, session)
    pages = pages_of(page_table, table_stride, slot, session, REACH)
    offset = page_at(pages, tl.where(busy, begin, 0), page_stride, REACH)
    await_inputs(PDL)
    if busy:
        keys, values = keys + kv_head * HEAD_STRIDE, values + kv_head * HEAD_STRIDE
        # Keys are [runs / 4, 2, W, g, t], and lane (g, t) takes tokens that make its scores
        # those of tokens 4t to 4t + 3. Values are [runs / 8, 4, W, g, t], for those tokens.
        i = tl.arange(0, D * W)
        k_token = i // 32 % W * APART + i // 8 % 4 * 4 + i // (32 * W) % 2 * 2 + i // 4 % 2
        v_token = i // 32 % W * APART + i % 4 * 4 + i // (32 * W) % 4
        k_run, v_run = i // (64 * W) * 4 + i % 4, i // (128 * W) * 8 + i // 4 % 8
        if SLICED:
            k_run, v_run = k_run + i // 32 % W * (D // 16), v_run + i // 32 % W * (D // 16)
        k_codes, k_scales = _fetch(keys + offset, begin, k_token, k_run, KEYS)
        v_codes, v_scales = _fetch(values + offset, begin, v_token, v_run, VALUES)
        head, d = tl.arange(0, M), tl.arange(0, DIM)
        row = (session * S.kv_heads + kv_head) * GROUP + tl.minimum(head, GROUP - 1)
        q = tl.reshape(tl.load(queries + row[:, None] * DIM + d[None, :]), M, DIM // 64, 4, 4, 4)
        q = tl.permute(q, 0, 1, 3, 2, 4)
        if SLICED:
            q = tl.permute(tl.reshape(q, M, W, D), 1, 0, 2)
        else:
            q = tl.broadcast_to(tl.reshape(q, 1, M, D), W, M, D)
        top, total = tl.full((W, M), NEVER, tl.float32), tl.zeros((W, M), tl.float32)
        y = tl.zeros((W, D, M), tl.float32)
        place = tl.arange(0, W)[:, None, None] * APART + tl.arange(0, 16)[None, None, :]
        for first in range(begin, end, TILE):
            following = tl.where(first + TILE < end, first + TILE, first)
            offset = page_at(pages, following, page_stride, REACH)
            k = tl.reshape(decode_runs(k_codes, k_scales, KEYS, PTX), D // 64, 2, W, 8, 4, 4, 4)
            scores = tl.dot(q, tl.reshape(tl.permute(k, 2, 0, 5, 4, 6, 1, 3), W, D, 16))
            k_codes, k_scales = _fetch(keys + offset, following, k_token, k_run, KEYS)
            if SLICED:
                scores = tl.broadcast_to(tl.sum(scores, 0)[None, :, :], W, M, 16)
            scores = tl.permute(tl.reshape(scores, W, M, 2, 4, 2), 0, 1, 3, 2, 4)
            scores, visible = tl.reshape(scores, W, M, 16), first + place < end
            if REACH.window != 0:
                visible &= first + place > start - REACH.window
            shares, kept, top, total = absorb(scores, visible, scale, top, total)
            v = decode_runs(v_codes, tl.where(first + v_token < end, v_scales, 0), VALUES, PTX)
            v = tl.permute(tl.reshape(v, D // 128, 4, W, 8, 4, 16), 2, 0, 5, 3, 4, 1)
            y = tl.dot(tl.reshape(v, W, D, 16), tl.permute(shares, 0, 2, 1), y * kept[:, None, :])
            v_codes, v_scales = _fetch(values + offset, following, v_token, v_run, VALUES)
        highest = tl.max(top, 0)
        if SLICED:  # all warps have the same `top` and `total`
            whole, result = tl.max(total, 0), y / total[:, None, :]
        else:
            weight = tl.exp2(top - highest[None, :])
            whole = tl.sum(total * weight, 0)
            result = tl.sum(y * (weight / whole[None, :])[:, None, :], 0)
        result = tl.permute(tl.reshape(result, DIM // 128, 16, 8, M), 3, 0, 2, 1)
        result = tl.reshape(result, M, DIM)
        at = tl.program_id(0) * M + head
        tl.store(parts + at[:, None] * DIM + d[None, :], result, (head < GROUP)[:, None])
        tl.store(log_sums + at, highest + tl.log2(whole), head < GROUP)


def suits(op: ops.Attention, kv: KvType) -> bool:
    return kv != "f16" and op.head_dim in (128, 256, 512) and op.heads // op.kv_heads <= 16


def plan(op: ops.Attention, site: Site, config: Mapping[str, int], common: bool) -> Work:
    return Work(
        op,
        site,
        pairs=max(covering(op.heads // op.kv_heads), 8),
        tile=16 if op.head_dim > 256 else 16 * config["warps"],
        at_once=config["waves"] * site.card.processors,
        starting=0,
        direct=False,
    )


def launch(
    op: ops.Attention, site: Site, config: Mapping[str, int], work: Work, queries: Pointer
) -> None:
    site.launch(
        attend_decode,
        (work.items,),
        warps=config["warps"],
        queries=queries,
        scale=op.scale * math.log2(math.e),
        S=work.spans,
        W=config["warps"],
        SLICED=op.head_dim > 256,
        **work.arguments,
        **page_arguments(op, site),
    )
