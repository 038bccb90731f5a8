"""Launches `cuda/attend_token.cu`: attention for one token a session, on Hopper."""

import math
from collections.abc import Mapping

from mag.kernels.backends.triton.attention.hopper import WORK
from mag.kernels.backends.triton.attention.pages import page_arguments
from mag.kernels.backends.triton.attention.work import Work
from mag.kernels.backends.triton.core.launch import Card, Pointer, Site, around, cdiv
from mag.kernels.ir import control, ops
from mag.kernels.ir.weights import KvType


def suits(op: ops.Attention, kv: KvType, card: Card) -> bool:
    sizes = op.head_dim in (64, 128, 256, 512) and op.heads // op.kv_heads <= 16
    return card.cuda_c and kv != "f16" and sizes


def candidates(op: ops.Attention) -> list[Mapping[str, int]]:
    """So many warps run on a processor at once, and ask for the page so far ahead."""
    return around({"resident": 8, "ahead": 1}, {"resident": 12}, {"ahead": 2})


def plan(op: ops.Attention, site: Site, config: Mapping[str, int], common: bool) -> Work:
    processors = site.card.processors  # less a few, so that splits do not just pass a power of two
    return Work(
        op,
        site,
        pairs=8 * cdiv(op.heads // op.kv_heads, 8),
        tile=control.PAGE_TOKENS,
        at_once=config["resident"] * 64 // op.head_dim * (processors // 16 * 16 or processors),
        starting=0,
        direct=False,
    )


def launch(
    op: ops.Attention, site: Site, config: Mapping[str, int], work: Work, queries: Pointer
) -> None:
    warps, spans = op.head_dim // 64, work.spans
    site.launch_cuda(
        "attend_token",
        (work.items,),
        warps=warps,
        shared_bytes=256 * warps * spans.pairs,
        registers=168 if spans.pairs == 8 else 224,
        eager=True,
        queries=queries,
        sessions=spans.count,
        scale=op.scale * math.log2(math.e),
        **work.arguments,
        **page_arguments(op, site),
        AHEAD=config["ahead"],
        WORK=WORK,
        HEADS=op.heads,
        GROUP=spans.group,
    )
