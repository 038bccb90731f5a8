"""Attention of every kind, and the indexer.

A config with `rows` means `flash.slang`, and any other `attend_token.slang`. `spread` multiplies
the workgroups among which a short step's keys are shared out.
"""

from __future__ import annotations

from typing import Any

from mag.kernels.backends.vulkan.kernel import defines
from mag.kernels.backends.vulkan.lowering import tiles
from mag.kernels.backends.vulkan.lowering.pages import append, pages_of
from mag.kernels.backends.vulkan.site import (
    CANDIDATES,
    LOWERINGS,
    MOST_THREADS,
    Abilities,
    Piece,
    ShaderSite,
    cdiv,
    power_of_two,
)
from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops.indexer import Indexer
from mag.kernels.ir.ops.latent_attention import LatentAttention
from mag.kernels.ir.ops.packed_attention import PackedAttention
from mag.kernels.ir.ops.sparse_attention import SparseAttention
from mag.kernels.ir.weights import KvType
from mag.kernels.runtime.step import Config

_SIGHTS = {"OWN": 0, "STEP": 1, "PAST": 2}
_MOST_SPLITS = MOST_THREADS
_MOST_SUMS = 64  # that a thread keeps in registers
_SCORE_BYTES = 32 << 20  # for the rows that the indexer takes at a time


@CANDIDATES.register(ops.Attention, LatentAttention, SparseAttention)
def _candidates(op: ops.Attention, shape: Shape, kv: KvType, abilities: Abilities) -> list[Config]:
    by_token: list[Config] = [{}, {"spread": 1}, {"spread": 4}, *abilities.subgroups]
    if isinstance(op, SparseAttention):
        return by_token
    pairs = shape.tokens * op.heads // op.kv_heads
    flash = _flash_configs(pairs, op.out.width // op.heads, abilities)
    if shape.tokens == 1:
        tiled: list[Config] = [{**flash[0], "spread": n} for n in (1, 2, 4)]
        return [*tiled, by_token[0]] if abilities.adapter.fragment else [*by_token, tiled[0]]
    return [*flash, *by_token[:1]] if shape.tokens <= 4 else flash


@CANDIDATES.register(PackedAttention)
def _packed_candidates(
    op: PackedAttention, shape: Shape, kv: KvType, abilities: Abilities
) -> list[Config]:
    return _flash_configs(min(shape.tokens, 32) * op.heads // op.kv_heads, op.head_dim, abilities)


@LOWERINGS.register(ops.Attention, LatentAttention, SparseAttention)
def _attention(op: ops.Attention, site: ShaderSite) -> None:
    shape, group, width = site.shape, op.heads // op.kv_heads, op.out.width // op.heads
    queries, tile = append(op, site), site.config.get("rows")
    team = max(n for n in range(1, 9) if not group % n and 4 * n * op.head_dim <= 20 << 10)
    if tile:
        row_tiles = cdiv(shape.tokens * group, tile)
        groups = row_tiles * op.kv_heads * (1 if shape.packed else shape.sessions)
    else:
        groups = shape.rows * op.heads // team
    seen = op.most_seen if isinstance(op, SparseAttention) else op.kv_cache.window
    pages = cdiv(seen, PAGE_TOKENS) + 1 if seen else _MOST_SPLITS
    wanted = site.abilities.workgroups * site.config.get("spread", 2) // 2
    splits = max(min(wanted // groups, pages, _MOST_SPLITS), 1)
    parts = shape.rows * op.heads * splits
    own: dict[str, Any] = {"y": op.out, "gate": op.gate, "sinks": op.sinks}
    own |= {"window": op.kv_cache.window, "splits": splits, "SPLIT": splits > 1}
    own |= {"HEADS": op.heads, "KV_HEADS": op.kv_heads, "VALUE_DIM": width}
    if splits > 1:
        own["parts"] = site.temporary("float", parts * width)
        own["softmaxes"] = site.temporary("float", parts * 2)
    shared = site.rows(op.out), Piece(defines(_SIGHTS), {**own, "SIGHT": _SIGHTS[op.sight.upper()]})
    reading = (
        pages_of(site, op.kv_cache),
        Piece(given={"queries": queries, "scale": float(op.scale)}),
    )
    if tile:
        grid = row_tiles, op.kv_heads * splits, shape.sessions
        sizes = tiles.constants(site, tile, 1)
        site.launch(
            "attend_pages", grid, tiles.threads_for(tile), *shared, *reading, **sizes, RESCALES=1
        )
    else:
        sparse: dict[str, Any] = {}
        if isinstance(op, SparseAttention):
            sparse = {"chosen": op.chosen, "CHOSEN": op.chosen.width, "BLOCK": op.block}
        grid = splits, op.heads // team, shape.rows
        site.launch("attend_token", grid, MOST_THREADS, *shared, *reading, TEAM=team, **sparse)
    if splits > 1:
        grid = width // 32, op.heads, shape.rows
        site.launch("combine", grid, _MOST_SPLITS, *shared)


@LOWERINGS.register(PackedAttention)
def _packed(op: PackedAttention, site: ShaderSite) -> None:
    tile, shape = site.config["rows"], site.shape
    site.launch(
        "attend_packed",
        (cdiv(shape.tokens * op.heads // op.kv_heads, tile), op.kv_heads, shape.sessions),
        tiles.threads_for(tile),
        site.rows(op.out),
        Piece(defines({**_SIGHTS, "SIGHT": 0}), {"window": 0, "splits": 1}),
        y=op.out,
        queries=op.q,
        k=op.k,
        v=op.v,
        positions=op.positions,
        scale=float(op.scale),
        HEADS=op.heads,
        KV_HEADS=op.kv_heads,
        DIM=op.head_dim,
        VALUE_DIM=op.head_dim,
        CAUSAL=op.causal,
        RESCALES=1,
        **tiles.constants(site, tile, 1),
    )


@LOWERINGS.register(Indexer)
def _indexer(op: Indexer, site: ShaderSite) -> None:
    queries, rows = append(op.queries, site), site.shape.rows
    room = site.tables.pages.shape[1] * PAGE_TOKENS // op.kv_cache.pooled
    at_once = min(max(_SCORE_BYTES // (4 * room), 1), rows)
    spread = max(min(site.abilities.workgroups // at_once, cdiv(room, 128)), 1)
    scores = {
        "scores": site.temporary("float", at_once * room),
        "room": room,
        "count": op.out.width,
    }
    for first in range(0, rows, at_once):
        count, shared = min(at_once, rows - first), Piece(given={**scores, "first": first})
        reading = site.rows(op.out), shared, pages_of(site, op.kv_cache)
        own = {"queries": queries, "spread": spread, "HEADS": op.heads}
        site.launch("score_blocks", (spread, count), 128, *reading, **own)
        pooled = op.kv_cache.pooled
        site.launch("choose_blocks", (count,), MOST_THREADS, *reading[:2], y=op.out, POOLED=pooled)


def _flash_configs(pairs: int, width: int, abilities: Abilities) -> list[Config]:
    """For so many (token, head) pairs of a key head, whose values have that width."""
    sizes = [
        rows
        for rows in (64, 32, 16)
        if rows <= power_of_two(pairs, 16, 64)
        and tiles.fits(abilities.adapter, rows, 1, rescales=True)
        and (rows == 16 or rows * width <= _MOST_SUMS * tiles.threads_for(rows))
    ]
    return tiles.forms([{"rows": rows} for rows in sizes[:2]], abilities)
