"""Attention over a session's pages or window, and the step's own records."""

from __future__ import annotations

import mlx.core as mx

from mag.kernels.backends.mlx.records import Side, record_words, sides
from mag.kernels.backends.mlx.registry import LOWERINGS
from mag.kernels.backends.mlx.step import MlxStep, rows_in
from mag.kernels.ir import ops
from mag.kernels.ir.control import VERIFY_TOKENS
from mag.kernels.runtime.step import Config

_SCORES_AT_ONCE = 1 << 27  # MLX holds them all, for sizes of head that it has no fused kernel for


@LOWERINGS.register(ops.AppendKV)
def append(s: MlxStep, op: ops.AppendKV) -> None:
    kv_cache, (keys, values) = op.kv_cache, sides(op.kv_cache, s.model.kv)
    key = rotated_heads(s, s[op.k], op, op.k_norm)
    records = keys.encode(key)
    if op.v:
        records = mx.concatenate([records, values.encode(s[op.v].reshape(key.shape))], -1)
    records = s.unpadded(records)
    if s.ahead:
        records = mx.concatenate([_tail(s, kv_cache)[:, : s.ahead], records], 1)
    s.tails[kv_cache], s.ends[kv_cache] = records, s.start + s.ahead + s.count


def slide_window(s: MlxStep, kv_cache: ops.KVCache) -> None:
    s.slide(kv_cache, mx.concatenate([s.states[kv_cache], s.tails[kv_cache]], 1))


@LOWERINGS.register(ops.Attention)
def attend(s: MlxStep, op: ops.Attention) -> None:
    if op.append:
        append(s, op.append)
    q, own = rotated_heads(s, s[op.q], op, op.q_norm) * op.scale, s.positions
    seen = {"own": own + 1, "step": own[:, :1] + s.count, "past": own[:, :1]}[op.sight]
    ends = mx.broadcast_to(mx.minimum(seen, s.ends.get(op.kv_cache, s.start)), own.shape)
    out = _in_place(s, op, q, ends, s.config) if s.config else _gathered(s, op, q, ends)
    out = out.flatten(2)
    s[op.out] = out * mx.sigmoid(s[op.gate]) if op.gate else out


def rotated_heads(
    s: MlxStep, x: mx.array, op: ops.Attention | ops.AppendKV, norm: ops.RMSNorm | None
) -> mx.array:
    """Normalised and rotated. `mx.fast.rope` takes the frequencies' reciprocals, which round."""
    x = s.normed(mx.unflatten(x, -1, (-1, op.kv_cache.head_dim)), norm)
    if op.frequencies is None:
        return x
    block = isinstance(op, ops.AppendKV) and op.kv_cache.pooled
    own = (s.positions // block * block if block else s.positions) + s.shift
    turns = s[op.positions] if op.positions else own[..., None]
    angles, n = turns[:, :, None] * s.array(op.frequencies), op.frequencies.size
    a, b, cos, sin = x[..., :n], x[..., n : 2 * n], mx.cos(angles), mx.sin(angles)
    return mx.concatenate([a * cos - b * sin, b * cos + a * sin, x[..., 2 * n :]], -1)


def _sinks(s: MlxStep, op: ops.Attention) -> mx.array | None:
    return s.array(op.sinks) if op.sinks else None


def _tail(s: MlxStep, kv_cache: ops.KVCache) -> mx.array:
    if kv_cache in s.tails:
        return s.tails[kv_cache]
    shape = s.shape.sessions, max(s.ahead, 1), kv_cache.heads, record_words(kv_cache, s.model.kv)
    return mx.zeros(shape, mx.uint32)


def unstored(s: MlxStep, kv_cache: ops.KVCache) -> tuple[mx.array, mx.array]:
    """The records that the pool may lack, and the position of the first."""
    assert s.paged
    if kv_cache not in s.paged.previous:
        return _tail(s, kv_cache), s.start
    return mx.concatenate([s.paged.previous[kv_cache], _tail(s, kv_cache)], 1), s.start - 1


def _in_place(
    s: MlxStep, op: ops.Attention, q: mx.array, ends: mx.array, config: Config
) -> mx.array:
    assert s.paged and s.model.metal
    tail, first = unstored(s, op.kv_cache)
    bounds = mx.stack([mx.broadcast_to(x, ends.shape) for x in (s.paged.stored, first, ends)], -1)
    pool, bits = (
        s.paged.pools[op.kv_cache],
        [side.layout.bits for side in sides(op.kv_cache, s.model.kv)],
    )
    return s.model.metal.attention(
        q, pool, s.paged.places, tail, bounds, bits, config, _sinks(s, op)
    )


def _gathered(s: MlxStep, op: ops.Attention, q: mx.array, ends: mx.array) -> mx.array:
    kv_cache, paged = op.kv_cache, s.paged
    assert paged
    common = None
    if kv_cache.window:
        records = mx.concatenate([s.states[kv_cache], _tail(s, kv_cache)], 1)
        positions = (s.start - kv_cache.window + mx.arange(records.shape[1]))[:, None]
        oldest = mx.maximum(s.positions - kv_cache.window + 1, 0)
        visible = (positions < ends[..., None]) & (positions >= oldest[..., None])
    else:
        records, (tail, first) = paged.pools[kv_cache][paged.rows], unstored(s, kv_cache)
        at = first + mx.arange(tail.shape[1])
        new = at >= mx.maximum(paged.stored, paged.skipped)
        at = mx.where(new, at - paged.skipped, -1)  # the last position is always a spare one
        records[mx.arange(len(at))[:, None], at] = tail
        visible = paged.positions < ends[..., None]
        if paged.skipped:
            common = paged.pools[kv_cache][rows_in(paged.common)[0]].swapaxes(0, 1)
    (keys, values), sinks = sides(kv_cache, s.model.kv), _sinks(s, op)
    # Where MLX has no fused kernel, scores have the queries' type, and outliers overflow float16.
    dtype = mx.float32 if kv_cache.outliers else s.model.half
    if common is not None or (s.shape.tokens <= VERIFY_TOKENS and keys.layout.quantised):
        q = q.astype(dtype) if kv_cache.outliers else q
        return _from_codes(q, records.swapaxes(1, 2), common, keys, values, visible, sinks)
    return _from_floats(q.astype(dtype), records.swapaxes(1, 2), keys, values, visible, sinks)


def _from_codes(
    q: mx.array,
    records: mx.array,
    common: mx.array | None,
    keys: Side,
    values: Side,
    visible: mx.array,
    sinks: mx.array | None,
) -> mx.array:
    """The query heads that share a key head are rows of one product.

    For the `common` records [heads, positions, words], so are those of all sessions.
    """
    (sessions, tokens, _, dim), (_, heads, depth, _) = q.shape, records.shape

    def together(side: Side, x: mx.array, shared: mx.array) -> mx.array:
        rows = x.swapaxes(0, 1).flatten(1, 2)
        product = side.times(rows, shared, transpose=side is keys)
        return mx.unflatten(product, 1, (sessions, -1)).swapaxes(0, 1)

    rows = q.reshape(sessions, tokens, heads, -1).swapaxes(1, 2).reshape(sessions, heads, -1, dim)
    scores = keys.times(rows, records, transpose=True).reshape(sessions, heads, tokens, -1, depth)
    scores = mx.where(visible[:, None, :, None], scores, -1e30).flatten(2, 3)
    if common is not None:
        scores = mx.concatenate([scores, together(keys, rows, common)], -1)
    shares = mx.softmax(scores, -1)
    out = values.times(shares[..., :depth], records, transpose=False)
    if common is not None:
        out += together(values, shares[..., depth:], common)
    if sinks is not None:
        each = mx.tile(sinks.reshape(heads, -1, 1), (1, tokens, 1))
        out *= mx.sigmoid(mx.logsumexp(scores, -1, keepdims=True) - each)
    return out.reshape(sessions, heads, tokens, -1).swapaxes(1, 2)


def _from_floats(
    q: mx.array,
    records: mx.array,
    keys: Side,
    values: Side,
    visible: mx.array,
    sinks: mx.array | None,
) -> mx.array:
    k, v = keys.decode(records, q.dtype), values.decode(records, q.dtype)
    (sessions, tokens, heads, _), depth = q.shape, records.shape[2]
    sinks = None if sinks is None else sinks.astype(q.dtype)
    step = max(1, _SCORES_AT_ONCE // (sessions * heads * depth))
    parts = [
        mx.fast.scaled_dot_product_attention(
            q[:, rows].swapaxes(1, 2), k, v, scale=1.0, mask=visible[:, None, rows], sinks=sinks
        )
        for rows in (slice(at, at + step) for at in range(0, tokens, step))
    ]
    return mx.concatenate(parts, 2).swapaxes(1, 2)
