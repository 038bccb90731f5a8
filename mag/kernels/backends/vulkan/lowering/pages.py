"""Writing a KV cache, as `pages.slang` lays it out."""

from __future__ import annotations

from mag.errors import MagError
from mag.kernels.backends.vulkan.site import (
    LOWERINGS,
    MOST_THREADS,
    Address,
    Piece,
    ShaderSite,
    cdiv,
)
from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.ir.weights import KvType


def page_bytes(kv_cache: ops.KVCache, kv: KvType) -> int:
    return kv_cache.heads * sum(_side_bytes(kv_cache, kv))


def pages_of(site: ShaderSite, kv_cache: ops.KVCache) -> Piece:
    frame, layouts = site.frame, kv_cache.layouts(site.frame.kv)
    sides = _side_bytes(kv_cache, frame.kv)
    sizes = {
        "DIM": kv_cache.head_dim,
        "KV_HEADS": kv_cache.heads,
        "POOLED": kv_cache.pooled or 1,
        "KEY_BITS": layouts[0].bits,
        "VALUE_BITS": layouts[-1].bits,
        "VALUES_AT": sum(sides[:-1]),
        "HEAD_BYTES": sum(sides),
    }
    if not kv_cache.window:
        table = frame.tables.pages
        where = {"pages": Address(frame.pages[kv_cache]), "page_bytes": frame.page_bytes}
        return Piece(given={**sizes, **where, "table": table, "page_count": table.shape[1]})
    ring = frame.staged_rings.get(kv_cache) or frame.rings[kv_cache]
    where = {"pages": Address(ring.address), "stride": Address(ring.stride)}
    where |= {"page_bytes": ring.page_bytes, "page_count": ring.pages}
    owners = {"by_row": kv_cache in frame.staged_rings, "slot_offsets": frame.slot_offsets}
    return Piece(given={**sizes, **where, **owners})


@LOWERINGS.register(ops.AppendKV)
def append(op: ops.AppendKV | ops.Attention, site: ShaderSite) -> ops.Value | None:
    """Of attention, it also gives the queries after their norm and rotation."""
    kv_cache, attention = op.kv_cache, op if isinstance(op, ops.Attention) else None
    queries = site.value(attention.q) if attention else None
    like, heads = queries or op.k, attention.heads if attention else 0
    assert like
    norms = {"q": attention.q_norm if attention else None, "k": op.k_norm if op.k else None}
    if any({n.weight.size, n.run} != {kv_cache.head_dim} for n in norms.values() if n):
        raise MagError("Vulkan's kernels normalise queries and keys only by whole heads")
    staged = op.k and kv_cache in site.frame.staged_rings
    if staged:
        _copy_ring(site, kv_cache, like, back=False)
    site.launch(
        "append",
        (heads + kv_cache.heads * (bool(op.k) + bool(op.v)), site.shape.rows_of(like)),
        64,
        site.rows(like),
        pages_of(site, kv_cache),
        queries=queries,
        q=attention and attention.q,
        k=op.k,
        v=op.v,
        heads=heads,
        sessions=site.tables.sessions,
        frequencies=op.frequencies,
        positions=op.positions,
        pairs=op.frequencies.size if op.frequencies else 0,
        **{f"{side}_norm": norm and norm.weight for side, norm in norms.items()},
        **{f"{side}_eps": float(norm.eps) for side, norm in norms.items() if norm},
    )
    if staged:
        _copy_ring(site, kv_cache, like, back=True)
    return queries


def _copy_ring(site: ShaderSite, kv_cache: ops.KVCache, like: ops.Value, *, back: bool) -> None:
    rings = {"ring": site.frame.rings[kv_cache], "staged": site.frame.staged_rings[kv_cache]}
    size, pages = rings["ring"].page_bytes, rings["ring"].pages
    site.launch(
        "copy_ring",
        (cdiv(size, 16 * MOST_THREADS), pages, site.shape.sessions),
        MOST_THREADS,
        site.rows(like),
        **{name: Address(ring.address) for name, ring in rings.items()},
        slot_offsets=site.frame.slot_offsets,
        staged_stride=Address(rings["staged"].stride),
        **{f"{name}_pages": ring.pages for name, ring in rings.items()},
        page_bytes=size,
        window=kv_cache.window,
        back=back,
    )


def _side_bytes(kv_cache: ops.KVCache, kv: KvType) -> list[int]:
    numbers = PAGE_TOKENS // (kv_cache.pooled or 1) * kv_cache.head_dim
    return [int(numbers * layout.bits_per_weight) // 8 for layout in kv_cache.layouts(kv)]
