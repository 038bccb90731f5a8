"""Every op in plain float32 PyTorch, one session at a time: the oracle for tests and the tuner."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from mag.kernels import ops
from mag.kernels.control import Sampling
from mag.kernels.graph import Graph
from mag.kernels.planes import quantise
from mag.kernels.weights import KV_LAYOUTS, KvType, Weight

Values = dict[ops.Value, Tensor]
_READ_AT_ONCE = 1 << 24  # weights; bounds the memory that a product takes


class Session:
    """One session's keys, values and recurrent state, and the ops over them."""

    def __init__(self, kv: KvType = "f16", device: torch.device | None = None) -> None:
        self.length = 0
        self._kv = KV_LAYOUTS[kv]
        self._device = device or torch.device("cpu")
        self._state: dict[object, Tensor] = {}

    def forward(self, graph: Graph, tokens: Sequence[int]) -> Tensor:
        """Logits [tokens, vocabulary]."""
        return self.step(graph.ops, {}, tokens)[graph.logits]

    def step(self, steps: Sequence[ops.Op], inputs: Values, tokens: Sequence[int]) -> Values:
        """Run ops on the next tokens. `Last` keeps every row, so that all positions have logits."""
        values = dict(inputs)
        for op in steps:
            values.update(self._run(op, values, tokens))
        self.length += len(tokens)
        return values

    def _run(self, op: ops.Op, v: Values, tokens: Sequence[int]) -> Values:
        match op:
            case ops.Embed():
                rows = [op.table.read(t, t + 1, self._device).dequantise() for t in tokens]
                return {op.out: torch.cat(rows) * op.scale}
            case ops.Norm():
                return {op.out: self._scaled(v[op.x], op.scaling)}
            case ops.Swiglu():
                return {op.out: silu(v[op.gate]) * v[op.up]}
            case ops.Add():
                return {op.out: _added(v, v[op.x] * op.scale, op.residual, op.gate)}
            case ops.Linear():
                return self._linear(op, v)
            case ops.Route():
                best = v[op.logits].sort(dim=-1, descending=True, stable=True)
                ids, logits = (t[:, : op.out_ids.width] for t in (best.indices, best.values))
                return {op.out_ids: ids.int(), op.out_weights: logits.softmax(-1)}
            case ops.Experts():
                return {op.out: _added(v, self._experts(op, v) * op.scale, op.residual, None)}
            case ops.Attention():
                return {op.out: self._attention(op, v)}
            case ops.Conv():
                return {op.out: self._filtered(v[op.x], op.filter)}
            case ops.Delta():
                return {op.out: self._delta(op, v)}
            case ops.Last():
                return {op.out: v[op.x]}
        raise TypeError(f"{type(op).__name__} is not an op of a model")

    def _whole(self, weight: Weight) -> Tensor:
        return weight.read(0, weight.shape[0], self._device).dequantise()

    def _scaled(self, x: Tensor, scaling: ops.Scaling | None) -> Tensor:
        if scaling is None:
            return x
        runs: Tensor = x.unflatten(-1, (-1, scaling.weight.size))
        runs = runs * (runs.square().mean(-1, keepdim=True) + scaling.eps).rsqrt()
        return (runs * self._whole(scaling.weight)).flatten(-2)

    def _times(self, x: Tensor, weight: Weight) -> Tensor:
        rows, columns = weight.shape
        step = max(1, _READ_AT_ONCE // columns)
        parts = (weight.read(at, min(at + step, rows), self._device) for at in range(0, rows, step))
        return torch.cat([x @ part.dequantise().T for part in parts], -1)

    def _linear(self, op: ops.Linear, v: Values) -> Values:
        x = self._scaled(v[op.x], op.scaling)
        results = {op.out_scaled: x} if op.out_scaled else {}
        for product in op.products:
            y = self._times(x, product.weight)
            if product.up:
                y = silu(y) * self._times(x, product.up)
            results[product.out] = _added(v, y * product.scale, product.residual, product.gate)
        return results

    def _experts(self, op: ops.Experts, v: Values) -> Tensor:
        x, ids = v[op.x], v[op.ids]
        out = torch.zeros_like(x)
        for e in ids.flatten().unique().tolist():
            rows, ranks = torch.where(ids == e)
            gate, up, down = (
                w.read(e, e + 1, self._device).dequantise()[0] for w in (op.gate, op.up, op.down)
            )
            y = (silu(x[rows] @ gate.T) * (x[rows] @ up.T)) @ down.T
            out.index_add_(0, rows, y * v[op.weights][rows, ranks, None])
        return out

    def _appended(self, key: object, new: Tensor) -> Tensor:
        self._state[key] = torch.cat([self._state.get(key, new[:0]), new])
        return self._state[key]

    def _attention(self, op: ops.Attention, v: Values) -> Tensor:
        q, k, value = (v[x].unflatten(-1, (-1, op.head_dim)) for x in (op.q, op.k, op.v))
        positions = torch.arange(self.length, self.length + len(q), device=self._device)
        angles = (positions[:, None] * self._whole(op.frequencies))[:, None]
        q = _rotated(self._scaled(q, op.q_scaling), angles)
        k = _rotated(self._scaled(k, op.k_scaling), angles)
        keys = self._appended((op, "k"), quantise(k, self._kv[0]).dequantise())
        values = self._appended((op, "v"), quantise(value, self._kv[1]).dequantise())
        scores = torch.einsum("tghd,sgd->ghts", q.unflatten(1, (op.kv_heads, -1)), keys) * op.scale
        future = torch.arange(len(keys), device=self._device) > positions[:, None]
        shares = scores.masked_fill_(future, -torch.inf).softmax(-1)
        out = torch.einsum("ghts,sgd->tghd", shares, values).flatten(1)
        return out * v[op.gate].sigmoid() if op.gate else out

    def _filtered(self, x: Tensor, filter: ops.Filter | None) -> Tensor:
        if filter is None:
            return x
        taps = self._whole(filter.weight)
        kept = taps.shape[1] - 1
        window = torch.cat([self._state.get(filter, x.new_zeros(kept, x.shape[1])), x])
        self._state[filter] = window[len(x) :]
        return silu((window.unfold(0, kept + 1, 1) * taps).sum(-1))

    def _delta(self, op: ops.Delta, v: Values) -> Tensor:
        mixed = self._filtered(v[op.qkv], op.filter)
        keys_width = op.key_heads * op.key_dim
        heads = torch.arange(op.heads, device=self._device)
        source = heads % op.key_heads if op.tiled else heads // (op.heads // op.key_heads)
        qk = mixed[:, : 2 * keys_width].unflatten(-1, (2, op.key_heads, op.key_dim))[:, :, source]
        q, k = (qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).unbind(1)
        value = mixed[:, 2 * keys_width :].unflatten(-1, (op.heads, -1))
        decay = (self._whole(op.decay) * softplus(v[op.alpha] + self._whole(op.bias))).exp()
        strength = v[op.beta].sigmoid()
        state = self._state.get(op, q.new_zeros(op.heads, op.key_dim, op.value_dim))
        out = []
        for t in range(len(mixed)):
            state = state * decay[t, :, None, None]
            error = value[t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + k[t, :, :, None] * (error * strength[t, :, None])[:, None]
            out.append(torch.einsum("hk,hkv->hv", q[t] * op.key_dim**-0.5, state))
        self._state[op] = state
        return self._scaled(torch.stack(out), op.scaling).flatten(1) * silu(v[op.z])


def _added(v: Values, y: Tensor, residual: ops.Value | None, gate: ops.Value | None) -> Tensor:
    if gate:
        y = y * v[gate].sigmoid()
    return v[residual] + y if residual else y


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    n = angles.shape[-1]
    a, b, cos, sin = x[..., :n], x[..., n : 2 * n], angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., 2 * n :]], -1)


def sample(
    logits: Tensor,
    sampling: Sampling,
    position: int,
    seen: Tensor | None = None,
    allowed: Tensor | None = None,
) -> int:
    """The token at `position`: the best of the kept logits after adding seeded Gumbel noise.

    `seen` is as in `control.py`. Tokens tied with the last one kept are kept too, and of equal
    results the lowest token wins.
    """
    x = logits.float().cpu().clone()
    if seen is not None:
        penalty = sampling.repetition_penalty
        x = torch.where(seen > 0, torch.where(x > 0, x / penalty, x * penalty), x)
        x -= (seen > 1) * sampling.presence_penalty + (seen // 2) * sampling.frequency_penalty
    for token, bias in sampling.logit_bias.items():
        x[token] += bias
    if allowed is not None:
        x[~allowed] = -torch.inf
    if sampling.temperature == 0:
        return int(x.argmax())
    x /= sampling.temperature
    ranked = x.sort(descending=True).values
    if sampling.top_k:
        ranked = ranked[ranked >= ranked[min(sampling.top_k, len(x)) - 1]]
    if sampling.top_p < 1:
        shares = ranked.double().softmax(0)
        ranked = ranked[: max(1, int((shares.cumsum(0) - shares < sampling.top_p).sum()))]
    kept = (x >= ranked[-1]) & ((x - ranked[0]).exp() >= sampling.min_p)
    return int(
        (x + _noise(sampling.seed, position, len(x))).masked_fill(~kept, -torch.inf).argmax()
    )


def _noise(seed: int, position: int, count: int) -> Tensor:
    low, high = (np.array([seed >> shift & 0xFFFFFFFF], np.uint32) for shift in (0, 32))
    key = _mix(_mix(low ^ _mix(high)) + np.uint32(position))
    bits = _mix(_mix(np.arange(count, dtype=np.uint32) + np.uint32(0x9E3779B9)) ^ key)
    uniform = ((bits >> 9).astype(np.float32) + 0.5) / 2**23
    return torch.from_numpy(-np.log(-np.log(uniform)))


def _mix(h: npt.NDArray[np.uint32]) -> npt.NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    return (h ^ h >> 16).astype(np.uint32)
