"""The launches of sparse and latent attention, and of the indexer."""

from __future__ import annotations

from dataclasses import replace

from mag.kernels.backends.cpu.attention import append, pages_of
from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.records import Record
from mag.kernels.backends.cpu.registry import LOWERINGS
from mag.kernels.ir.control import PAGE_TOKENS, VERIFY_ROWS, VERIFY_TOKENS
from mag.kernels.ir.ops.indexer import Indexer
from mag.kernels.ir.ops.latent_attention import LatentAttention
from mag.kernels.ir.ops.sparse_attention import SparseAttention

_SCORED_ROWS = 32  # at a time, which bounds the scratch


@LOWERINGS.register(SparseAttention, LatentAttention)
def _attend(b: Builder, op: SparseAttention | LatentAttention) -> list[Record]:
    queries = {"heads": op.heads, "queries": b.floats(op.q.width)}
    value_dim, splits, own = op.out.width // op.heads, 1, {}
    if b.frame.shape.tokens <= VERIFY_TOKENS:
        splits = -(-2 * b.threads // (op.kv_heads * -(-b.rows // VERIFY_ROWS)))
    if isinstance(op, SparseAttention):
        own = b.own("chosen block") | {"count": op.chosen.width}
    launch = b.launch(
        "AttendTokens",
        **b.own("out gate scale"),
        **queries,
        **own,
        pages=pages_of(b, op.kv_cache),
        latent=op.kv_cache.latent,
        value_dim=value_dim,
        splits=splits,
        partial=b.floats(op.heads * splits * (value_dim + 2)) if splits > 1 else None,
    )
    return [append(b, op, **queries, **b.own("q q_norm")), launch]


@LOWERINGS.register(Indexer)
def _index(b: Builder, op: Indexer) -> list[Record]:
    queries = {"heads": op.heads, "queries": b.floats(op.q.width)}
    capacity = b.frame.tables.pages.shape[1] * PAGE_TOKENS // op.kv_cache.pooled
    together = min(b.rows, _SCORED_ROWS)
    launch = b.launch(
        "Indexer",
        **queries,
        out=op.out,
        pages=pages_of(b, op.kv_cache),
        scores=b.frame.temporary(4 * together * capacity),
        count=op.out.width,
        capacity=capacity,
        together=together,
    )
    return [append(replace(b, op=op.queries), op.queries, **queries, **b.own("q q_norm")), launch]
