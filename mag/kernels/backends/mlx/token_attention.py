"""Sparse and latent attention, and the indexer. They gather the records that they read."""

from __future__ import annotations

import mlx.core as mx

from mag.kernels.backends.mlx.attention import append, rotated_heads, unstored
from mag.kernels.backends.mlx.records import sides
from mag.kernels.backends.mlx.registry import LOWERINGS
from mag.kernels.backends.mlx.step import MlxStep
from mag.kernels.ir import ops
from mag.kernels.ir.control import NOT_FINITE, NOTHING, PAGE_TOKENS, VERIFY_TOKENS
from mag.kernels.ir.ops.indexer import Indexer
from mag.kernels.ir.ops.latent_attention import LatentAttention
from mag.kernels.ir.ops.sparse_attention import SparseAttention

_SCORES_AT_ONCE = 1 << 27


@LOWERINGS.register(Indexer)
def _index(s: MlxStep, op: Indexer) -> None:
    count, size = op.out.width, op.kv_cache.pooled
    q = rotated_heads(s, s[op.q], op.queries, op.q_norm).astype(mx.float16).astype(mx.float32)
    blocks = mx.arange(max(_depth(s) // size, count))
    records = _records_at(s, op.kv_cache, blocks[None] * size + size - 1)[:, :, 0]
    keys = sides(op.kv_cache, s.model.kv)[0].decode(records, mx.float32)
    scores = mx.maximum(q @ keys[:, None].mT, 0).sum(2)
    whole = (s.positions[..., None] + 1) // size
    broken = (~mx.isfinite(scores) & (blocks < whole)).any(-1, keepdims=True) & (whole > count)
    order = mx.argsort(mx.where(blocks < whole, -mx.nan_to_num(scores), 1))  # which is stable
    best = mx.sort(order[..., :count]).astype(mx.int32)
    s[op.out] = mx.where(broken, NOT_FINITE, mx.where(best < whole, best, NOTHING))


@LOWERINGS.register(SparseAttention)
def _attend_sparsely(s: MlxStep, op: SparseAttention) -> None:
    """A long step's rows choose most blocks between them, so it reads all and masks."""
    q, chosen, own = _queries(s, op), s.values[op.chosen], s.positions[..., None]
    whole, beyond = (own + 1) // op.block, _depth(s) // op.block
    blocks = mx.concatenate([mx.where((chosen >= 0) & (chosen < whole), chosen, beyond), whole], -1)
    if s.shape.tokens <= VERIFY_TOKENS:
        positions = (blocks[..., None] * op.block + mx.arange(op.block)).flatten(2)
        records = mx.unflatten(
            _records_at(s, op.kv_cache, positions.flatten(1)), 1, (q.shape[1], -1)
        )
        each = q.flatten(0, 1)[:, None], records.flatten(0, 1), (positions <= own).flatten(0, 1)
        out = _attended(s, op, each[0], each[1], each[2][:, None]).reshape(*q.shape[:2], -1)
    else:
        positions, none = mx.arange(_depth(s)), mx.zeros((*q.shape[:2], beyond + 1), mx.bool_)
        seen = mx.put_along_axis(none, mx.minimum(blocks, beyond), mx.array(True), -1)
        visible = mx.repeat(seen[..., :beyond], op.block, -1) & (positions <= own)
        out = _attended(s, op, q, _records_at(s, op.kv_cache, positions[None]), visible)
    out = mx.where(chosen[..., :1] == NOT_FINITE, mx.nan, out)
    s[op.out] = out * mx.sigmoid(s[op.gate]) if op.gate else out


@LOWERINGS.register(LatentAttention)
def _attend_to_latents(s: MlxStep, op: LatentAttention) -> None:
    q, positions = _queries(s, op), mx.arange(_depth(s))
    records = _records_at(s, op.kv_cache, positions[None])
    s[op.out] = _attended(s, op, q, records, positions <= s.positions[..., None])


def _queries(s: MlxStep, op: ops.Attention) -> mx.array:
    if op.append:
        append(s, op.append)
    return rotated_heads(s, s[op.q], op, op.q_norm) * op.scale


def _depth(s: MlxStep) -> int:
    assert s.paged
    return s.paged.places.shape[1] * PAGE_TOKENS


def _records_at(s: MlxStep, kv_cache: ops.KVCache, positions: mx.array) -> mx.array:
    """[sessions, positions, heads, words]. One that is not written gives zeros."""
    assert s.paged
    (tail, first), stored = unstored(s, kv_cache), s.paged.stored
    session = mx.arange(s.shape.sessions)[:, None]
    places = s.paged.places[session, mx.minimum(positions, _depth(s) - 1) // PAGE_TOKENS]
    rows = mx.where(positions < stored, places * PAGE_TOKENS + positions % PAGE_TOKENS, -1)
    new = (positions >= stored) & (positions < first + tail.shape[1])
    own = tail[session, mx.clip(positions - first, 0, tail.shape[1] - 1)]
    return mx.where(new[..., None, None], own, s.paged.pools[kv_cache][rows])


def _attended(
    s: MlxStep, op: ops.Attention, q: mx.array, records: mx.array, visible: mx.array
) -> mx.array:
    """The heads that share a key head are rows of one product, so that it is not repeated."""
    keys, values = sides(op.kv_cache, s.model.kv)
    records, dtype, group = records.swapaxes(1, 2), s.model.half, op.heads // op.kv_heads
    k = keys.decode(records, dtype)
    v = k[..., -op.kv_cache.latent :] if op.kv_cache.latent else values.decode(records, dtype)
    step = max(1, _SCORES_AT_ONCE // (len(q) * op.heads * records.shape[2]))
    parts = []
    for rows in (slice(at, at + step) for at in range(0, q.shape[1], step)):
        own = mx.unflatten(q[:, rows].astype(dtype), 2, (-1, group)).swapaxes(1, 2).flatten(2, 3)
        scores = mx.unflatten(own @ k.mT, 2, (-1, group)).astype(mx.float32)
        shares = mx.softmax(mx.where(visible[:, None, rows, None], scores, -1e30), -1)
        out = mx.unflatten(shares.flatten(2, 3).astype(dtype) @ v, 2, (-1, group))
        parts.append(out.swapaxes(1, 2).flatten(2))
    return mx.concatenate(parts, 1)
