"""The launches that write a KV cache and attend to it."""

from __future__ import annotations

from typing import Any

from mag.kernels.backends.cpu import packing
from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.records import Record, record
from mag.kernels.backends.cpu.registry import CANDIDATES, LOWERINGS, around
from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS, VERIFY_ROWS, VERIFY_TOKENS
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import KV_LAYOUTS
from mag.kernels.memory.frame import Ring
from mag.kernels.runtime.step import Config

_SPLITS = 8  # of one session's context, to a thread. Not tuned: it decides how sums are rounded
_UNEVEN = 2  # further ones, since a window and a step begin and end anywhere


@CANDIDATES.register(ops.Attention)
def _candidates(op: ops.Attention, shape: Shape) -> list[Config]:
    return around(block=[64] if shape.tokens == 1 else [64, 32, 16])


@LOWERINGS.register(ops.AppendKV)
def _append_alone(b: Builder, op: ops.AppendKV) -> list[Record]:
    return [append(b, op)]


def append(b: Builder, op: ops.Attention | ops.AppendKV, **queries: Any) -> Record:
    kv_cache, staged = op.kv_cache, op.kv_cache in b.frame.staged_rings
    return b.launch(
        "AppendKV",
        **b.own("k v frequencies k_norm positions"),
        **b.tables("sessions"),
        **queries,
        pages=pages_of(b, kv_cache),
        lasting=_ring(b.frame.rings[kv_cache], by_row=False) if staged else None,
        keys=op.k and b.floats(kv_cache.width),
        pairs=op.frequencies and op.frequencies.size,
    )


@LOWERINGS.register(ops.Attention)
def attend(b: Builder, op: ops.Attention) -> list[Record]:
    queries = {
        "heads": op.heads,
        "queries": b.floats(op.q.width),
        "blocks": b.blocks([KV_LAYOUTS[b.frame.kv][0]], op.q.width),
    }
    splitting = {}
    if b.frame.shape.tokens <= VERIFY_TOKENS:
        crowding = -(-b.rows // VERIFY_ROWS)  # 1 for all steps that decode or verify
        splits = -(-b.threads * _SPLITS // (op.kv_heads * crowding))
        partial = b.floats(op.heads * (splits + _UNEVEN) * (op.head_dim + 2))
        splitting = {"splits": splits, "room": splits + _UNEVEN, "partial": partial}
    launch = b.launch(
        "Attend",
        **b.own("out gate scale sinks"),
        **queries,
        **splitting,
        tiling=b.tiling,
        pages=pages_of(b, op.kv_cache),
        sees_step=op.sight == "step",
        sees_past=op.sight == "past",
    )
    return [append(b, op, **queries, **b.own("q q_norm")), launch]


def pages_of(b: Builder, kv_cache: ops.KVCache) -> Record:
    frame = b.frame
    if kv_cache in frame.staged_rings:
        places = _ring(frame.staged_rings[kv_cache], by_row=True)
    elif kv_cache.window:
        places = _ring(frame.rings[kv_cache], by_row=False)
    else:
        places = record(
            "Places",
            data=frame.pages[kv_cache],
            table=frame.tables.pages.data_ptr(),
            pages=frame.tables.pages.shape[1],
            page_bytes=frame.page_bytes,
        )
    layouts = kv_cache.layouts(frame.kv)
    keys, values = layouts[0], layouts[-1]
    key_bytes, value_bytes = packing.head_bytes(kv_cache, frame.kv)
    return record(
        "Pages",
        places=places,
        heads=kv_cache.heads,
        dim=kv_cache.head_dim,
        window=kv_cache.window,
        keys=packing.matrix(keys, (PAGE_TOKENS, kv_cache.head_dim), b.isa.panel, None, b.rounds),
        value_bits=values.bits,
        key_bytes=key_bytes,
        value_bytes=value_bytes,
        by_token=kv_cache.by_token,
        pooled=kv_cache.pooled,
    )


def _ring(ring: Ring, *, by_row: bool) -> Record:
    return record(
        "Places",
        data=ring.address,
        pages=ring.pages,
        page_bytes=ring.page_bytes,
        stride=ring.stride,
        by_row=by_row,
    )
