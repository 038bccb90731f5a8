"""Attention over a session's pages or window, and the step's own records."""

from __future__ import annotations

import mlx.core as mx

from mag.kernels import ops
from mag.kernels.backend import Config
from mag.kernels.control import TENTATIVE_TOKENS
from mag.kernels.mlx.records import Side, record_words, sides
from mag.kernels.mlx.step import Step

_SCORES_AT_ONCE = 1 << 27  # MLX holds them all, for sizes of head that it has no fused kernel for


def append(s: Step, op: ops.Attention | ops.Append, k: ops.Value, v: ops.Value) -> None:
    store, (keys, values) = op.store, sides(op.store, s.model.kv)
    key = _heads(s, s[k], op, op.k_scaling)
    records = mx.concatenate([keys.encode(key), values.encode(s[v].reshape(key.shape))], -1)
    records = s.unpadded(records)
    if s.ahead:
        records = mx.concatenate([_tail(s, store)[:, : s.ahead], records], 1)
    s.tails[store], s.ends[store] = records, s.start + s.ahead + s.count


def slide_window(s: Step, store: ops.Store) -> None:
    s.slide(store, mx.concatenate([s.states[store], s.tails[store]], 1))


def attend(s: Step, op: ops.Attention, config: Config) -> None:
    if op.k and op.v:
        append(s, op, op.k, op.v)
    q, own = _heads(s, s[op.q], op, op.q_scaling) * op.scale, s.positions
    seen = {"own": own + 1, "step": own[:, :1] + s.count, "past": own[:, :1]}[op.sight]
    ends = mx.broadcast_to(mx.minimum(seen, s.ends.get(op.store, s.start)), own.shape)
    out = _in_place(s, op, q, ends, config) if config else _gathered(s, op, q, ends)
    out = out.flatten(2)
    s[op.out] = out * mx.sigmoid(s[op.gate]) if op.gate else out


def _heads(
    s: Step, x: mx.array, op: ops.Attention | ops.Append, scaling: ops.Scaling | None
) -> mx.array:
    """Normalised and rotated. `mx.fast.rope` takes the frequencies' reciprocals, which round."""
    x = s.scaled(mx.unflatten(x, -1, (-1, op.store.head_dim)), scaling)
    if op.frequencies is None:
        return x
    angles, n = s.positions[:, :, None, None] * s.array(op.frequencies), op.frequencies.size
    a, b, cos, sin = x[..., :n], x[..., n : 2 * n], mx.cos(angles), mx.sin(angles)
    return mx.concatenate([a * cos - b * sin, b * cos + a * sin, x[..., 2 * n :]], -1)


def _tail(s: Step, store: ops.Store) -> mx.array:
    if store in s.tails:
        return s.tails[store]
    shape = s.shape.sessions, max(s.ahead, 1), store.heads, record_words(store, s.model.kv)
    return mx.zeros(shape, mx.uint32)


def _unstored(s: Step, store: ops.Store) -> tuple[mx.array, mx.array]:
    """The records that the pool may lack, and the position of the first."""
    assert s.paged
    if store not in s.paged.previous:
        return _tail(s, store), s.start
    return mx.concatenate([s.paged.previous[store], _tail(s, store)], 1), s.start - 1


def _in_place(s: Step, op: ops.Attention, q: mx.array, ends: mx.array, config: Config) -> mx.array:
    assert s.paged and s.model.metal
    tail, first = _unstored(s, op.store)
    bounds = mx.stack([mx.broadcast_to(x, ends.shape) for x in (s.paged.stored, first, ends)], -1)
    pool, bits = s.paged.pools[op.store], [side.layout.bits for side in sides(op.store, s.model.kv)]
    return s.model.metal.attention(q, pool, s.paged.places, tail, bounds, bits, config)


def _gathered(s: Step, op: ops.Attention, q: mx.array, ends: mx.array) -> mx.array:
    store, paged = op.store, s.paged
    assert paged
    if store.window:
        records = mx.concatenate([s.states[store], _tail(s, store)], 1)
        positions = (s.start - store.window + mx.arange(records.shape[1]))[:, None]
        oldest = mx.maximum(s.positions - store.window + 1, 0)
        visible = (positions < ends[..., None]) & (positions >= oldest[..., None])
    else:
        records, (tail, first) = paged.pools[store][paged.rows], _unstored(s, store)
        at = first + mx.arange(tail.shape[1])
        at = mx.where(at >= paged.stored, at, -1)  # the last position is always a spare one
        records[mx.arange(len(at))[:, None], at] = tail
        visible = paged.positions < ends[..., None]
    keys, values = sides(store, s.model.kv)
    few = s.shape.tokens <= TENTATIVE_TOKENS and keys.layout.quantised
    if few:
        return _from_codes(q, records.swapaxes(1, 2), keys, values, visible)
    return _from_floats(q.astype(s.model.half), records.swapaxes(1, 2), keys, values, visible)


def _from_codes(
    q: mx.array, records: mx.array, keys: Side, values: Side, visible: mx.array
) -> mx.array:
    """The query heads that share a key head are rows of one product."""
    (sessions, tokens, _, dim), (_, heads, depth, _) = q.shape, records.shape
    rows = q.reshape(sessions, tokens, heads, -1).swapaxes(1, 2).reshape(sessions, heads, -1, dim)
    scores = keys.times(rows, records, transpose=True).reshape(sessions, heads, tokens, -1, depth)
    shares = mx.softmax(mx.where(visible[:, None, :, None], scores, -1e30), -1)
    out = values.times(shares.flatten(2, 3), records, transpose=False)
    return out.reshape(sessions, heads, tokens, -1).swapaxes(1, 2)


def _from_floats(
    q: mx.array, records: mx.array, keys: Side, values: Side, visible: mx.array
) -> mx.array:
    k, v = keys.decode(records, q.dtype), values.decode(records, q.dtype)
    (sessions, tokens, heads, _), depth = q.shape, records.shape[2]
    step = max(1, _SCORES_AT_ONCE // (sessions * heads * depth))
    parts = [
        mx.fast.scaled_dot_product_attention(
            q[:, rows].swapaxes(1, 2), k, v, scale=1.0, mask=visible[:, None, rows]
        )
        for rows in (slice(at, at + step) for at in range(0, tokens, step))
    ]
    return mx.concatenate(parts, 2).swapaxes(1, 2)
