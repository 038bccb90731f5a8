"""Convolutions, the delta rule and the selective scan. Padding neither decays nor writes."""

from __future__ import annotations

import mlx.core as mx

from mag.kernels.backends.mlx.registry import LOWERINGS
from mag.kernels.backends.mlx.step import MlxStep, silu
from mag.kernels.ir import ops
from mag.kernels.runtime.step import Config

_CHUNK = 64  # tokens of a scan that are worked out as one product


@LOWERINGS.register(ops.ShortConv)
def _short_conv(s: MlxStep, op: ops.ShortConv) -> None:
    y = _convolved(s, s[op.x], op.conv)
    s[op.out] = y * s[op.gate] if op.gate else y


@LOWERINGS.register(ops.GatedDeltaRule)
def _gated_delta_rule(s: MlxStep, op: ops.GatedDeltaRule) -> None:
    y = s.normed(_delta(s, op, s.config), op.norm)
    s[op.out] = y.flatten(2) * (mx.sigmoid if op.sigmoid_gate else silu)(s[op.z])


@LOWERINGS.register(ops.SelectiveScan)
def _selective_scan(s: MlxStep, op: ops.SelectiveScan) -> None:
    s[op.out] = _scan(s, op, s.config).flatten(2) * silu(s[op.z])


def _convolved(s: MlxStep, x: mx.array, conv: ops.CausalConv1d | None) -> mx.array:
    if conv is None:
        return x
    taps, inputs = s.array(conv.weight), mx.concatenate([s.states[conv], x], 1)
    s.slide(conv, inputs)
    y = mx.conv1d(inputs, taps[:, :, None], dilation=conv.dilation, groups=len(taps))
    y = y + s.array(conv.bias) if conv.bias else y
    return silu(y) if conv.activation == "silu" else y


def _delta(s: MlxStep, op: ops.GatedDeltaRule, config: Config) -> mx.array:
    mixed, width = s.unpadded(_convolved(s, s[op.qkv], op.conv)), op.qkv.width - op.z.width
    both = mx.unflatten(mixed[..., :width], -1, (2, op.key_heads, op.key_dim))
    both = mx.fast.rms_norm(both, None, 1e-6 / op.key_dim)  # sqrt(key_dim) times the unit vectors
    q, k = both[:, :, 0] / op.key_dim, both[:, :, 1] * op.key_dim**-0.5
    v = mx.unflatten(mixed[..., width:], -1, (op.heads, -1))
    rate = s.array(op.decay) * mx.logaddexp(s[op.alpha] + s.array(op.bias), 0)
    decay, strength = mx.exp(s.unpadded(rate)), s.unpadded(mx.sigmoid(s[op.beta]))
    if op.tiled:  # the state has those value heads side by side that share a key head
        v, decay, strength = (_regrouped(x, op.key_heads) for x in (v, decay, strength))
    inputs = q, k, v, decay, strength, s.states[op.decay]
    if config and s.model.metal:
        y, s.states[op.decay] = s.model.metal.recurrence(inputs, config, delta=True)
    else:
        y, s.states[op.decay] = mx.fast.gated_delta_update(*inputs)
    return _regrouped(y, op.heads // op.key_heads) if op.tiled else y


def _regrouped(x: mx.array, period: int) -> mx.array:
    """Heads that are `period` apart become neighbours."""
    return mx.unflatten(x, 2, (-1, period)).swapaxes(2, 3).flatten(2, 3)


def _scan(s: MlxStep, op: ops.SelectiveScan, config: Config) -> mx.array:
    mixed = s.unpadded(_convolved(s, s[op.xbc], op.conv))
    x = mx.unflatten(mixed[..., : op.z.width], -1, (op.heads, -1))
    both = mx.unflatten(mixed[..., op.z.width :], -1, (2, op.groups, -1))
    b, c = both[:, :, 0], both[:, :, 1]
    step = s.unpadded(mx.logaddexp(s[op.step] + s.array(op.bias), 0))
    rate, state = s.array(op.decay) * step, s.states[op.decay]
    if config and s.model.metal:
        inputs = c, b, x, mx.exp(rate), step, state
        y, state = s.model.metal.recurrence(inputs, config, delta=False)
    else:
        parts, whole = [], (c, b, x * step[..., None], rate[..., None])
        for at in range(0, s.shape.tokens, _CHUNK):
            part, state = _scan_chunk(state, *(each[:, at : at + _CHUNK] for each in whole))
            parts.append(part)
        y = mx.concatenate(parts, 1)
    s.states[op.decay] = state
    return y + s.array(op.skip)[:, None] * x


def _scan_chunk(state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
    """Arrays here are [sessions, groups, heads of a group or 1, tokens, width]."""
    tokens, groups = inputs[0].shape[1:3]
    c, b, x, rate = (mx.unflatten(each.swapaxes(1, 2), 1, (groups, -1)) for each in inputs)
    state, total = mx.unflatten(state, 1, (groups, -1)), mx.cumsum(rate, -2)
    earlier = mx.arange(tokens)[:, None] >= mx.arange(tokens)
    carried = mx.exp(mx.where(earlier, total - total.mT, -mx.inf))
    y = (c @ b.mT * carried) @ x + mx.exp(total) * (c @ state.mT)
    last = total[..., -1:, :]
    state = state * mx.exp(last) + (x * mx.exp(last - total)).mT @ b
    return y.flatten(1, 2).swapaxes(1, 2), state.flatten(1, 2)
