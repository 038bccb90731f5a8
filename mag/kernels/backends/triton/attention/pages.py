"""A KV cache's part of a KV page, and how it is found and read.

For each KV head a page holds [key codes | key scales | value codes | value scales], each with a
row a token. In a word of codes, members 2i and 2i + 1 sit 16 bits apart. A word of scales is a
group's float16 scale and minimum. A pooled cache has a row for each block of tokens.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import PAGE_TOKENS
from mag.kernels.backends.triton.core.halves import decode, halves_of, load_runs, sixteen, words_of
from mag.kernels.backends.triton.core.launch import Pointer, Site
from mag.kernels.backends.triton.core.tiles import read_columns
from mag.kernels.ir import control, ops
from mag.kernels.ir.weights import KvType, Layout


@dataclass(frozen=True)
class HeadLayout:
    """Keys or values. Strides and offsets count words, or float16 elements."""

    bits: int
    dim: int
    code_stride: int
    scale_stride: int
    scales_at: int
    size: int  # bytes

    def __repr__(self) -> str:
        return f"{self.bits}x{self.dim}"


@dataclass(frozen=True)
class Reach:
    """Which positions a row sees, and where their pages are."""

    window: int
    sight: str
    ring: int  # its pages; 0 where the page table lists them
    staged: bool  # a ring belongs to a row of the step, not to a slot

    def __repr__(self) -> str:
        return f"{self.window}_{self.sight}_{self.ring}_{self.staged}"


def _head_layout(layout: Layout, kv_cache: ops.KVCache) -> HeadLayout:
    tokens, dim = control.PAGE_TOKENS // (kv_cache.pooled or 1), kv_cache.head_dim
    if not layout.quantised:
        return HeadLayout(16, dim, dim, 0, 0, tokens * dim * 2)
    codes, scales = dim * layout.bits // 32, dim // layout.group
    return HeadLayout(
        layout.bits, dim, codes, scales, tokens * codes, tokens * (codes + scales) * 4
    )


def page_bytes(kv_cache: ops.KVCache, kv: KvType) -> int:
    return kv_cache.heads * sum(_head_layout(it, kv_cache).size for it in kv_cache.layouts(kv))


def page_arguments(op: ops.Attention | ops.AppendKV, site: Site) -> dict[str, Any]:
    """What a kernel needs to find a token's keys and values."""
    frame, kv_cache = site.frame, op.kv_cache
    sides = [_head_layout(layout, kv_cache) for layout in kv_cache.layouts(frame.kv)]
    keys, values = sides[0], sides[-1]
    element, size = ("fp16", 2) if keys.bits == 16 else ("i32", 4)
    ring = frame.staged_rings.get(kv_cache) or frame.rings.get(kv_cache)
    address = ring.address if ring else frame.pages[kv_cache]
    return {
        "keys": Pointer(address, element),
        "values": Pointer(address + keys.size, element),
        "page_table": None if ring else frame.tables.pages,
        "table_stride": ring.stride // size if ring else frame.tables.pages.shape[1],
        "page_stride": (ring.page_bytes if ring else frame.page_bytes) // size,
        "HEAD_STRIDE": sum(side.size for side in sides) // size,
        "KEYS": keys,
        "VALUES": values,
        "REACH": reach_of(op, site),
    }


def reach_of(op: ops.Attention | ops.AppendKV, site: Site) -> Reach:
    kv_cache, staged = op.kv_cache, site.frame.staged_rings.get(op.kv_cache)
    ring = staged or site.frame.rings.get(kv_cache)
    sight = op.sight if isinstance(op, ops.Attention) else "own"
    return Reach(kv_cache.window, sight, ring.pages if ring else 0, bool(staged))


@triton.jit
def pages_of(
    page_table: tl.tensor,
    table_stride: tl.tensor,
    slot: tl.tensor,
    session: tl.tensor,
    REACH: tl.constexpr,
) -> tl.tensor:
    """For `page_at`: a session's row of the page table, or the offset of its ring."""
    if REACH.ring == 0:
        pages = page_table + slot * table_stride
    else:
        pages = (session if REACH.staged else slot).to(tl.int64) * table_stride
    return pages


@triton.jit
def page_at(
    pages: tl.tensor, position: tl.tensor, page_stride: tl.tensor, REACH: tl.constexpr
) -> tl.tensor:
    """The offset from `keys` or `values` of the page that holds a position."""
    if REACH.ring == 0:
        offset = tl.load(pages + position // PAGE_TOKENS).to(tl.int64) * page_stride
    else:
        offset = pages + position // PAGE_TOKENS % REACH.ring * page_stride
    return offset


@triton.jit
def first_seen(position: tl.tensor, TILE: tl.constexpr, REACH: tl.constexpr) -> tl.tensor:
    """The start of the first tile that a query at `position` sees any of."""
    return 0 if REACH.window == 0 else tl.maximum(position - REACH.window + 1, 0) // TILE * TILE


@triton.jit
def prefetch_head(head: tl.tensor, WORDS: tl.constexpr, PTX: tl.constexpr) -> None:
    """Have a head's part of a page brought to the L2 cache. It takes no registers meanwhile."""
    if PTX:
        for first in tl.static_range(0, WORDS, 256 * 32):
            lines = head + tl.minimum(first + tl.arange(0, 256) * 32, WORDS - 1)
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1
            )


@triton.jit
def fetch_runs(
    codes: tl.tensor, scales: tl.tensor, token: tl.tensor, run: tl.tensor, HEAD: tl.constexpr
) -> tl.tuple:
    """Runs of 16 codes in tokens' rows, and their scales."""
    WORDS: tl.constexpr = HEAD.bits // 2
    words = load_runs(codes + (token * HEAD.code_stride + run * WORDS), WORDS)
    return words, load_runs(scales + (token * HEAD.scale_stride + run // 2), 1)


@triton.jit
def decode_runs(
    codes: tl.tensor, scales: tl.tensor, HEAD: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    words = words_of(codes)
    scale, minimum = halves_of(scales)
    w = ()
    for pair in tl.static_range(8):
        w += decode(words, words, pair, HEAD.bits, 0, (scale, scale), -minimum, PTX)
    return sixteen(w)


@triton.jit
def read_tokens(
    head_at: tl.tensor,
    token: tl.tensor,
    first: tl.tensor,
    BLOCK: tl.constexpr,
    HEAD: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Tokens [N, 1] from column `first`, as float16 [N, BLOCK], finite past the head's end."""
    if HEAD.bits == 16:
        rows = read_columns(head_at + token * HEAD.code_stride, first, BLOCK, HEAD.dim)
    else:
        run = tl.minimum(first // 16 + tl.arange(0, BLOCK // 16), HEAD.dim // 16 - 1)[None, :]
        codes, scales = fetch_runs(head_at, head_at + HEAD.scales_at, token, run, HEAD)
        rows = tl.reshape(decode_runs(codes, scales, HEAD, PTX), token.shape[0], BLOCK)
    return rows
