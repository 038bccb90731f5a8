"""Launches `cuda/attend_pages.cu`: attention for tiles of 64 or 128 queries, on Hopper."""

import math
from collections.abc import Mapping
from typing import Any

from mag.kernels.backends.triton.attention.pages import page_arguments
from mag.kernels.backends.triton.attention.work import WORK_FIELDS, Work, WorkField
from mag.kernels.backends.triton.core.launch import Card, Pointer, Site, cdiv
from mag.kernels.ir import control, ops
from mag.kernels.ir.weights import KvType

WORK = {"FIELDS": WORK_FIELDS} | {field.name: int(field) for field in WorkField}
_STARTING = 4  # pages
_BARRIER_BYTES = 80
_LEAST_TILES = 12  # of a session's queries, for which expanding its pages pays


def suits(op: ops.Attention, kv: KvType, card: Card) -> bool:
    return card.cuda_c and kv != "f16" and op.head_dim in (64, 128, 256)


def plan(op: ops.Attention, site: Site, config: Mapping[str, int], common: bool) -> Work:
    return Work(
        op,
        site,
        pairs=64 * config["consumers"],
        tile=control.PAGE_TOKENS,
        at_once=site.card.processors,
        starting=_STARTING,
        common=common,
    )


def launch(
    op: ops.Attention, site: Site, config: Mapping[str, int], work: Work, queries: Pointer
) -> None:
    consumers, spans = config["consumers"], work.spans
    pages = page_arguments(op, site)
    codes = pages["KEYS"].size + 4 * pages["VALUES"].scales_at
    pages |= {"WORK": WORK, "HEADS": op.heads, "GROUP": spans.group}
    site.launch_cuda(
        "attend_pages",
        (work.items,),
        warps=4 * (2 + consumers),
        shared_bytes=(consumers + 4) * 128 * op.head_dim + codes + _BARRIER_BYTES,
        out=op.out,
        gate=op.gate,
        sinks=op.sinks,
        queries=queries,
        sessions=spans.count,
        step_tokens=site.shape.tokens,
        scale=op.scale * math.log2(math.e),
        **work.arguments,
        **pages,
        **_expanded(op, site, config, work, pages),
        SHARED=spans.common,
        SHARING=spans.sharing,
        CAUSAL=op.sight == "own" and not spans.common,
        CONSUMERS=consumers,
    )


def _expanded(
    op: ops.Attention, site: Site, config: Mapping[str, int], work: Work, pages: Mapping[str, Any]
) -> dict[str, Any]:
    """Launch `cuda/expand_pages.cu` where it can pay. Pages past its room stay coded."""
    spans, page_halves = work.spans, 2 * control.PAGE_TOKENS * op.kv_cache.width
    least = config.get("least_tiles", _LEAST_TILES)
    room = (config.get("expanded_kib", 0) << 10) // (2 * page_halves)
    room = min(room, site.shape.sessions * site.frame.tables.pages.shape[1])
    if not room or op.kv_cache.window or cdiv(site.shape.tokens * spans.group, spans.pairs) < least:
        return {"expanded": None}
    copy: dict[str, Any] = {"room": room, "LEAST_TILES": least}
    copy["expanded"] = site.temporary("fp16", room * page_halves)
    blocks = min(room, cdiv(8 * site.card.processors, op.kv_heads))
    site.launch_cuda(
        "expand_pages",
        (blocks, op.kv_heads),
        warps=8,
        shared_bytes=0,
        blocks=4,
        work=work.table,
        **copy,
        **pages,
        stride=blocks,
        SPANS=site.shape.sessions,
    )
    return copy
