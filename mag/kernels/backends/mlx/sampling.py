"""`Sample`, for all of a step's samples at once. See `control.py` and `reference.sample`."""

from __future__ import annotations

from collections.abc import Mapping

import mlx.core as mx

from mag.kernels.ir.control import NOT_FINITE, NOTHING, SessionField


def sample(
    logits: mx.array,
    sessions: mx.array,
    count: mx.array,
    wanted: mx.array,
    tokens: mx.array,
    extras: Mapping[str, mx.array],
    *,
    random: bool,
    truncated: bool,
) -> tuple[mx.array, mx.array, mx.array]:
    """The samples [sessions, places], the rows of `sessions` after them, and the counts accepted.

    `count` and `wanted` are [sessions, 1]. `extras` has `seen`, `bias` and `unseen` (a token that
    `seen` lacks) if any session is adjusted, and `masks` if any is masked. The flags say whether
    any has a temperature, and a top-k or top-p.
    """
    places, sampling = logits.shape[1], wanted & (count > 0)
    place, length = mx.arange(places), _field(sessions, SessionField.LENGTH)
    positions = length + (count if places == 1 else place + 1)
    x = _adjusted(logits, sessions, tokens, extras)
    sampled = _sample(x, sessions, positions, truncated) if random else x.argmax(-1)
    finite = mx.isfinite(logits).all(-1)
    sampled = mx.where(finite, sampled.astype(mx.int32), NOT_FINITE)

    stopped = (sampled[..., None] == sessions[:, None, SessionField.STOPS :]).any(-1)
    halts = stopped | ~finite | (positions >= _field(sessions, SessionField.LIMIT))
    last = mx.zeros_like(count)
    if places > 1:
        ends = halts | (place + 1 >= count) | (sampled != mx.roll(tokens, -1, 1))
        last = mx.where(ends, place, places).min(-1, keepdims=True)
        count = mx.where(sampling, last + 1, count)
    fields = mx.maximum(sampled, 0), halts.astype(mx.int32)
    outcome = [mx.take_along_axis(each, last, 1) for each in fields]
    before = sessions[:, SessionField.TOKEN : SessionField.LIMIT]
    changed = [length + count, mx.where(sampling, mx.concatenate(outcome, 1), before)]
    sessions = mx.concatenate([*changed, sessions[:, SessionField.LIMIT :]], 1)
    return mx.where(sampling & (place <= last), sampled, NOTHING), sessions, count


def _field(sessions: mx.array, field: SessionField) -> mx.array:
    return sessions[:, field : field + 1]


def _setting(sessions: mx.array, field: SessionField) -> mx.array:
    return _field(sessions.view(mx.float32), field)[..., None]


def _adjusted(
    x: mx.array, sessions: mx.array, tokens: mx.array, extras: Mapping[str, mx.array]
) -> mx.array:
    ids = mx.arange(x.shape[-1])
    if "seen" in extras:  # a sample counts only if the drafts before it were all sampled
        newer = mx.concatenate([extras["unseen"], tokens[:, 1 : x.shape[1]]], 1)
        seen = extras["seen"][:, None] + 2 * mx.cumsum(
            (newer[..., None] == ids).astype(mx.int32), 1
        )
        penalty = _setting(sessions, SessionField.REPETITION)
        y = mx.where(seen > 0, mx.where(x > 0, x / penalty, x * penalty), x)
        presence = (seen > 1) * _setting(sessions, SessionField.PRESENCE)
        y = y - (presence + (seen >> 1) * _setting(sessions, SessionField.FREQUENCY))
        adjusted = _field(sessions, SessionField.ADJUSTED)[..., None] != 0
        x = mx.where(adjusted, y + extras["bias"][:, None], x)
    if "masks" in extras:
        bits = (extras["masks"][..., None] >> mx.arange(32)) & 1
        x = mx.where(bits.flatten(2)[..., : len(ids)] != 0, x, -mx.inf)
    return mx.where(mx.isnan(x), -mx.inf, x)


def _sample(x: mx.array, sessions: mx.array, positions: mx.array, truncated: bool) -> mx.array:
    temperature = _setting(sessions, SessionField.TEMPERATURE)
    x = x / mx.where(temperature > 0, temperature, 1)
    top = x.max(-1, keepdims=True)
    kept = mx.exp(x - top) >= _setting(sessions, SessionField.MIN_P)
    if truncated:
        kept = kept & (x >= _floor(x, sessions))
    noisy = mx.where(kept, x + _noise(sessions, positions, x.shape[-1]), -mx.inf)
    return mx.where((temperature > 0) & mx.isfinite(top), noisy, x).argmax(-1)


def _floor(x: mx.array, sessions: mx.array) -> mx.array:
    """The least score that top-k and top-p keep."""
    ranked, top_p = -mx.sort(-x), _setting(sessions, SessionField.TOP_P)
    top_k = _field(sessions, SessionField.TOP_K)[..., None]
    kth = mx.take_along_axis(ranked, mx.where(top_k > 0, top_k, x.shape[-1]) - 1, -1)
    shares = mx.softmax(mx.where(ranked >= kth, ranked, -mx.inf), -1)
    within = (mx.cumsum(shares, -1, inclusive=False) < top_p).sum(-1, keepdims=True)
    pth = mx.take_along_axis(ranked, mx.maximum(within, 1) - 1, -1)
    return mx.where(top_p < 1, mx.maximum(kth, pth), kth)


def _noise(sessions: mx.array, positions: mx.array, count: int) -> mx.array:
    words = sessions.view(mx.uint32)
    low, high = _field(words, SessionField.SEED_LOW), _field(words, SessionField.SEED_HIGH)
    key = _mix(_mix(low ^ _mix(high)) + positions.astype(mx.uint32))
    bits = _mix(_mix(mx.arange(count, dtype=mx.uint32) + _word(0x9E3779B9)) ^ key[..., None])
    uniform = ((bits >> 9).astype(mx.float32) + 0.5) / 2**23
    return -mx.log(-mx.log(uniform))


def _mix(h: mx.array) -> mx.array:
    h = (h ^ h >> 16) * _word(0x85EBCA6B)
    h = (h ^ h >> 13) * _word(0xC2B2AE35)
    return h ^ h >> 16


def _word(value: int) -> mx.array:
    return mx.array(value, mx.uint32)
