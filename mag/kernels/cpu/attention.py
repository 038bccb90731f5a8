"""The launches that write a store and attend to it."""

from __future__ import annotations

from typing import Any

from mag.kernels import ops
from mag.kernels.backend import Ring
from mag.kernels.control import PAGE_TOKENS, TENTATIVE_ROWS, TENTATIVE_TOKENS
from mag.kernels.cpu import packing
from mag.kernels.cpu.builder import Builder
from mag.kernels.cpu.records import Record, record
from mag.kernels.weights import KV_LAYOUTS

_SPLITS = 8  # of one session's context, to a thread. Not tuned: it decides how sums are rounded
_UNEVEN = 2  # further ones, since a window and a step begin and end anywhere


def append(b: Builder, op: ops.Attention | ops.Append, **queries: Any) -> Record:
    store, staged = op.store, op.store in b.frame.stages
    return b.launch(
        "Append",
        **b.own("k v frequencies k_scaling"),
        **queries,
        pages=_pages(b, store),
        lasting=_ring(b.frame.rings[store], by_row=False) if staged else None,
        keys=op.k and b.floats(store.width),
        pairs=op.frequencies and op.frequencies.size,
    )


def attend(b: Builder, op: ops.Attention) -> list[Record]:
    queries = {
        "heads": op.heads,
        "queries": b.floats(op.q.width),
        "blocks": b.blocks([KV_LAYOUTS[b.frame.kv][0]], op.q.width),
    }
    splitting = {}
    if b.frame.shape.tokens <= TENTATIVE_TOKENS:
        crowding = -(-b.rows // TENTATIVE_ROWS)  # 1 for all steps that decode or verify
        splits = -(-b.threads * _SPLITS // (op.kv_heads * crowding))
        partial = b.floats(op.heads * (splits + _UNEVEN) * (op.head_dim + 2))
        splitting = {"splits": splits, "room": splits + _UNEVEN, "partial": partial}
    launch = b.launch(
        "Attend",
        **b.own("out gate scale"),
        **queries,
        **splitting,
        tiling=b.tiling,
        pages=_pages(b, op.store),
        sees_step=op.sight == "step",
        sees_past=op.sight == "past",
    )
    return [append(b, op, **queries, **b.own("q q_scaling")), launch]


def _pages(b: Builder, store: ops.Store) -> Record:
    frame = b.frame
    if store in frame.stages:
        places = _ring(frame.stages[store], by_row=True)
    elif store.window:
        places = _ring(frame.rings[store], by_row=False)
    else:
        places = record(
            "Places",
            data=frame.pages[store],
            table=frame.tables.pages.data_ptr(),
            pages=frame.tables.pages.shape[1],
            page_bytes=frame.page_bytes,
        )
    keys, values = KV_LAYOUTS[frame.kv]
    key_bytes, value_bytes = packing.head_bytes(store, frame.kv)
    return record(
        "Pages",
        places=places,
        heads=store.heads,
        dim=store.head_dim,
        window=store.window,
        keys=packing.matrix(keys, (PAGE_TOKENS, store.head_dim), b.isa.panel, None, b.rounds),
        value_bits=values.bits,
        key_bytes=key_bytes,
        value_bytes=value_bytes,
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
