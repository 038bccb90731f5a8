"""Every op in plain float32 PyTorch, one session at a time: the oracle for tests and the tuner."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import gelu, silu, softplus

from mag.kernels import ops
from mag.kernels.control import Sampling
from mag.kernels.graph import Graph
from mag.kernels.planes import quantise
from mag.kernels.weights import KV_LAYOUTS, KvType, Weight

Values = dict[ops.Value, Tensor]
_ACTIVATIONS: dict[ops.Activation, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "silu": silu,
    "gelu": lambda x: gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
_READ_AT_ONCE = 1 << 24  # weights; bounds the memory that a product takes


class Session:
    """One session's keys, values and recurrent state, and the ops over them."""

    def __init__(self, kv: KvType = "f16", device: torch.device | None = None) -> None:
        self.length = 0
        self._kv = KV_LAYOUTS[kv]
        self._device = device or torch.device("cpu")
        self._state: dict[object, Tensor] = {}
        self._ahead = 0

    def forward(self, graph: Graph, tokens: Sequence[int]) -> Tensor:
        """Logits [tokens, vocabulary]."""
        return self.step(graph.ops, {}, tokens)[graph.logits]

    def step(
        self,
        steps: Sequence[ops.Op],
        inputs: Values,
        tokens: Sequence[int],
        *,
        tentative: bool = False,
    ) -> Values:
        """Run ops on the next tokens. `Last` keeps every row, so that all positions have logits.

        A tentative step leaves the session as it was.
        """
        values, before, self._ahead = dict(inputs), dict(self._state), 0
        for op in steps:
            values.update(self._run(op, values, tokens))
        if tentative:
            self._state = before
        else:
            self.length += len(tokens)
        return values

    def _run(self, op: ops.Op, v: Values, tokens: Sequence[int]) -> Values:
        match op:
            case ops.Begin():
                self._ahead = op.ahead
                return {}
            case ops.Embed():
                tokens = v[op.ids][:, 0].tolist() if op.ids else tokens
                rows = [op.table.read(t, t + 1, self._device).dequantise() for t in tokens]
                return {op.out: torch.cat(rows) * op.scale}
            case ops.Norm():
                return {op.out: self._scaled(v[op.x], op.scaling)}
            case ops.Activate():
                return {op.out: _ACTIVATIONS[op.activation](v[op.x]) * (v[op.up] if op.up else 1)}
            case ops.Softcap():
                return {op.out: op.limit * (v[op.x] / op.limit).tanh()}
            case ops.Add():
                y = _added(v, self._scaled(v[op.x], op.scaling) * op.scale, op.residual, op.gate)
                return {op.out: y * self._whole(op.gain) if op.gain else y}
            case ops.Join():
                parts = [v[p.x][:, p.first : p.first + p.count] for p in op.parts]
                return {op.out: torch.cat(parts, -1)}
            case ops.Linear():
                return self._linear(op, v)
            case ops.Route():
                return self._route(op, v[op.logits])
            case ops.Experts():
                return {op.out: _added(v, self._experts(op, v) * op.scale, op.residual, None)}
            case ops.Attention():
                return {op.out: self._attention(op, v)}
            case ops.Append():
                self._append(op, v[op.k], v[op.v])
                return {}
            case ops.Conv():
                return {op.out: self._filtered(v[op.x], op.filter) * (v[op.gate] if op.gate else 1)}
            case ops.Delta():
                return {op.out: self._delta(op, v)}
            case ops.Scan():
                return {op.out: self._scan(op, v)}
            case ops.Blend():
                return {op.out: self._blend(op, v)}
            case ops.Last():
                return {op.out: v[op.x] if op.row is None else v[op.x][op.row].expand_as(v[op.x])}
            case ops.Pick():
                return {op.out: _pick(op, v)}
        raise TypeError(f"{type(op).__name__} is not an op of a model")

    def _whole(self, weight: Weight) -> Tensor:
        return weight.read(0, weight.shape[0], self._device).dequantise()

    def _scaled(self, x: Tensor, scaling: ops.Scaling | None) -> Tensor:
        if scaling is None:
            return x
        runs: Tensor = x.unflatten(-1, (-1, scaling.run))
        runs = runs * (runs.square().mean(-1, keepdim=True) + scaling.eps).rsqrt()
        weight = self._whole(scaling.weight)
        return runs.flatten(-2) * weight.repeat(x.shape[-1] // len(weight))

    def _times(self, x: Tensor, weight: Weight) -> Tensor:
        rows, columns = weight.shape
        step = max(1, _READ_AT_ONCE // columns)
        parts = (weight.read(at, min(at + step, rows), self._device) for at in range(0, rows, step))
        return torch.cat([x @ part.dequantise().T for part in parts], -1)

    def _linear(self, op: ops.Linear, v: Values) -> Values:
        x = self._scaled(v[op.x], op.scaling)
        results = {op.out_scaled: x} if op.out_scaled else {}
        for product in op.products:
            y = _ACTIVATIONS[product.activation](self._times(x, product.weight))
            if product.up:
                y = y * self._times(x, product.up)
            results[product.out] = _added(v, y * product.scale, product.residual, product.gate)
        if op.route:
            results |= self._route(op.route, (v | results)[op.route.logits])
        return results

    def _route(self, op: ops.Route, logits: Tensor) -> Values:
        scores = logits.sigmoid() if op.score == "sigmoid" else logits
        ranked = scores + self._whole(op.bias) if op.bias else scores
        ids = ranked.sort(dim=-1, descending=True, stable=True).indices[:, : op.out_ids.width]
        chosen = scores.gather(-1, ids)
        if op.score == "sigmoid":
            weights = chosen / (chosen.sum(-1, keepdim=True) + op.eps)
        else:
            weights = chosen.softmax(-1)
        gains = self._whole(op.gains)[ids] if op.gains else 1
        return {op.out_ids: ids.int(), op.out_weights: weights * op.scale * gains}

    def _experts(self, op: ops.Experts, v: Values) -> Tensor:
        x, ids = v[op.x], v[op.ids]
        out, activation = torch.zeros_like(x), _ACTIVATIONS[op.activation]

        def times(x: Tensor, stack: Weight, e: int) -> Tensor:
            return x @ stack.read(e, e + 1, self._device).dequantise()[0].T

        for e in ids.flatten().unique().tolist():
            rows, ranks = torch.where(ids == e)
            up = times(x[rows], op.up, e)
            hidden = activation(times(x[rows], op.gate, e)) * up if op.gate else activation(up)
            y = times(hidden, op.down, e)
            out.index_add_(0, rows, y * v[op.weights][rows, ranks, None])
        return out

    def _positions(self, count: int) -> Tensor:
        return self.length + self._ahead + torch.arange(count, device=self._device)

    def _heads(
        self, x: Tensor, op: ops.Attention | ops.Append, scaling: ops.Scaling | None
    ) -> Tensor:
        """Normalised and rotated."""
        x = self._scaled(x.unflatten(-1, (-1, op.store.head_dim)), scaling)
        if op.frequencies is None:
            return x
        return _rotated(
            x, (self._positions(len(x))[:, None] * self._whole(op.frequencies))[:, None]
        )

    def _append(self, op: ops.Attention | ops.Append, k: Tensor, v: Tensor) -> None:
        k = self._heads(k, op, op.k_scaling)
        for side, new in enumerate((k, v.reshape(k.shape))):
            kept = self._state.get((op.store, side), new[:0])[: self.length + self._ahead]
            stored = quantise(new, self._kv[side]).dequantise()
            self._state[op.store, side] = torch.cat([kept, stored])

    def _attention(self, op: ops.Attention, v: Values) -> Tensor:
        if op.k and op.v:
            self._append(op, v[op.k], v[op.v])
        q = self._heads(v[op.q], op, op.q_scaling)
        keys, values = self._state[op.store, 0], self._state[op.store, 1]
        scores = torch.einsum("tghd,sgd->ghts", q.unflatten(1, (op.kv_heads, -1)), keys) * op.scale
        own, stored = self._positions(len(q))[:, None], torch.arange(len(keys), device=q.device)
        hidden = stored > {"own": own, "step": own[-1], "past": own[0] - 1}[op.sight]
        if op.store.window:
            hidden = hidden | (stored <= own - op.store.window)
        shares = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
        out = torch.einsum("ghts,sgd->tghd", shares, values).flatten(1)
        return out * v[op.gate].sigmoid() if op.gate else out

    def _filtered(self, x: Tensor, filter: ops.Filter | None) -> Tensor:
        if filter is None:
            return x
        taps = self._whole(filter.weight)
        kept = taps.shape[1] - 1
        window = torch.cat([self._state.get(filter, x.new_zeros(kept, x.shape[1])), x])
        self._state[filter] = window[len(x) :]
        y = (window.unfold(0, kept + 1, 1) * taps).sum(-1)
        return _ACTIVATIONS[filter.activation](y + self._whole(filter.bias) if filter.bias else y)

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
        state = self._state.get(op.decay, q.new_zeros(op.heads, op.key_dim, op.value_dim))
        out = []
        for t in range(len(mixed)):
            state = state * decay[t, :, None, None]
            error = value[t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + k[t, :, :, None] * (error * strength[t, :, None])[:, None]
            out.append(torch.einsum("hk,hkv->hv", q[t] * op.key_dim**-0.5, state))
        self._state[op.decay] = state
        return self._scaled(torch.stack(out), op.scaling).flatten(1) * silu(v[op.z])

    def _scan(self, op: ops.Scan, v: Values) -> Tensor:
        mixed = self._filtered(v[op.xbc], op.filter)
        x = mixed[:, : op.z.width].unflatten(-1, (op.heads, -1))
        both = mixed[:, op.z.width :].unflatten(-1, (2, op.groups, -1))
        b, c = both.repeat_interleave(op.heads // op.groups, 2).unbind(1)
        step = softplus(v[op.step] + self._whole(op.bias))
        decay = (self._whole(op.decay) * step).exp()
        state = self._state.get(op.decay, x.new_zeros(op.heads, op.state_dim, op.head_dim))
        out = []
        for t in range(len(mixed)):
            written = b[t, :, :, None] * (x[t] * step[t, :, None])[:, None]
            state = state * decay[t, :, None, None] + written
            out.append(torch.einsum("hn,hnd->hd", c[t], state))
        self._state[op.decay] = state
        y: Tensor = torch.stack(out) + self._whole(op.skip)[:, None] * x
        return y.flatten(1) * silu(v[op.z])

    def _blend(self, op: ops.Blend, v: Values) -> Tensor:
        x, change = v[op.x], v[op.change].unflatten(-1, (op.taps, -1))
        taps = self._whole(op.base).view(op.taps, -1)
        taps = taps + change.repeat_interleave(x.shape[1] // op.groups, -1)
        padded = torch.cat([x.new_zeros(op.taps, x.shape[1]), x])
        earlier = [padded[op.taps - t : len(padded) - t] for t in range(op.taps)]
        return torch.sum(taps * torch.stack(earlier, 1), 1)


def _pick(op: ops.Pick, v: Values) -> Tensor:
    logits = v[op.logits].masked_fill(v[op.logits].isnan(), -torch.inf)
    scores = logits + v[op.bonus] if op.bonus else logits
    if op.among:
        others = logits.sort(dim=-1, descending=True, stable=True).indices[:, op.among :]
        scores = scores.scatter(-1, others, -torch.inf)
    return scores.argmax(-1, keepdim=True).int()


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
