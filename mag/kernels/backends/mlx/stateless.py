"""The ops that keep nothing from one step to the next."""

from __future__ import annotations

import mlx.core as mx
import numpy as np
import torch

from mag.kernels.backends.mlx.formulas import evaluate
from mag.kernels.backends.mlx.registry import LOWERINGS
from mag.kernels.backends.mlx.step import MlxStep
from mag.kernels.ir import ops
from mag.kernels.ir.ops.adapter_number import AdapterNumber
from mag.kernels.ir.ops.attention_temperature import AttentionTemperature
from mag.kernels.ir.ops.head_linear import HeadLinear
from mag.kernels.ir.ops.ngram_embedding import NgramEmbedding
from mag.kernels.ir.ops.streams import AddToStreams, MixStreams
from mag.kernels.ir.ops.token_ids import TokenIds
from mag.kernels.ir.reference import ReferenceSession
from mag.kernels.ir.weights import Weight

_SORTED_FROM = 64  # routed rows; in order of expert, MLX reads an expert once for all of its rows


@LOWERINGS.register(ops.Embedding)
def _embedding(s: MlxStep, op: ops.Embedding) -> None:
    ids = s.values[op.ids][..., 0] if op.ids else s.tokens
    s[op.out] = s.model.weights[op.table].rows(ids) * op.scale


@LOWERINGS.register(TokenIds)
def _token_ids(s: MlxStep, op: TokenIds) -> None:
    assert s.tokens is not None
    s[op.out] = mx.repeat(s.tokens[..., None] - op.origin, op.out.width, -1)


@LOWERINGS.register(NgramEmbedding)
def _on_host(s: MlxStep, op: ops.Op) -> None:
    """It waits for its inputs, so the steps of a graph with such an op are not compiled."""
    inputs = {v: torch.from_numpy(np.array(s[v])).flatten(0, 1) for v in op.inputs}
    for value, rows in op.reference(ReferenceSession(), inputs).items():
        s[value] = mx.array(rows.numpy()).reshape(*s.values[op.inputs[0]].shape[:2], -1)


@LOWERINGS.register(MixStreams)
def _mix_streams(s: MlxStep, op: MixStreams) -> None:
    s[op.out] = mx.unflatten(s[op.streams], -1, (op.count, -1)).mean(-2)


@LOWERINGS.register(AddToStreams)
def _add_to_streams(s: MlxStep, op: AddToStreams) -> None:
    s[op.out] = s[op.streams] + (s[op.shares][..., None] * s[op.x][..., None, :]).flatten(-2)
    if op.out_normed:
        s[op.out_normed] = s.normed(s[op.out], op.norm)


@LOWERINGS.register(HeadLinear)
def _head_linear(s: MlxStep, op: HeadLinear) -> None:
    x = mx.unflatten(s.values[op.x], -1, (op.weight.shape[0], -1))
    rows = x[..., op.passed :].flatten(0, 1).swapaxes(0, 1)
    products = s.model.weights[op.weight].routed(rows, mx.arange(len(rows)), in_order=False)
    products = products.swapaxes(0, 1).reshape(*x.shape[:-1], -1)
    s[op.out] = mx.concatenate([x[..., : op.passed], products], -1).flatten(-2)


@LOWERINGS.register(ops.RowWise)
def _row_wise(s: MlxStep, op: ops.RowWise) -> None:
    for out, result in zip(op.outs, evaluate(s, op.formula, op.result.width), strict=True):
        s[out] = result


@LOWERINGS.register(AttentionTemperature)
def _temperature(s: MlxStep, op: AttentionTemperature) -> None:
    periods = (s.positions // op.period).astype(mx.float32)
    s[op.out] = s[op.x] * (1 + op.beta * mx.log1p(periods))[..., None]


@LOWERINGS.register(AdapterNumber)
def _adapter_number(s: MlxStep, op: AdapterNumber) -> None:
    s[op.out] = (mx.zeros_like(s.positions) + s.adapter)[..., None]


@LOWERINGS.register(ops.Concat)
def _concat(s: MlxStep, op: ops.Concat) -> None:
    parts = [s.values[p.x][..., p.first : p.first + p.count] for p in op.parts]
    s[op.out] = mx.concatenate(parts, -1)


@LOWERINGS.register(ops.Experts)
def _routed_experts(s: MlxStep, op: ops.Experts) -> None:
    s[op.out] = evaluate(s, op.epilogue, op.out.width, [_experts(s, op)])[0]


@LOWERINGS.register(ops.DynamicConv)
def _dynamic_conv(s: MlxStep, op: ops.DynamicConv) -> None:
    s[op.out] = _blend(s, op)


@LOWERINGS.register(ops.GatherRow)
def _gather_row(s: MlxStep, op: ops.GatherRow) -> None:
    x = s.values[op.x]
    row = mx.maximum(s.count - 1, 0) if op.row is None else mx.full_like(s.count, op.row)
    every = s.shape.every_token and op.row is None
    s[op.out] = x if every else x[mx.arange(len(x))[:, None], row]


@LOWERINGS.register(ops.Argmax)
def _argmax(s: MlxStep, op: ops.Argmax) -> None:
    s[op.out] = _pick(s, op)


def wide_matrices(op: ops.Op) -> list[Weight]:
    """Those whose products are in float32, since they may be beyond float16's range."""
    if isinstance(op, ops.Experts):
        return [op.down] if op.out.kind == "float" else []
    return [gemm.weight for gemm in op.find(ops.GEMM) if gemm.out.kind == "float"]


@LOWERINGS.register(ops.Linear)
def _linear(s: MlxStep, op: ops.Linear) -> None:
    made = evaluate(s, op.prologue, op.x.width) if op.prologue else [s.values[op.x]]
    for out, result in zip(op.outs, made, strict=False):
        if out:
            s[out] = result
    for p in op.gemms:
        held = made[0].astype(s.dtype(p.out))
        products = [s.model.weights[weight].times(held) for weight in (p.weight, p.up) if weight]
        s[p.out] = evaluate(s, p.epilogue, p.out.width, products)[0]
    if op.route:
        _route(s, op.route)


def _best_first(x: mx.array, count: int) -> mx.array:
    """MLX's sort is stable, so the lower index wins a tie."""
    return mx.argsort(-x)[..., :count]


@LOWERINGS.register(ops.TopKRouter)
def _route(s: MlxStep, op: ops.TopKRouter) -> None:
    scores = mx.sigmoid(s[op.logits]) if op.score == "sigmoid" else s[op.logits]
    ids = _best_first(scores + s.array(op.bias) if op.bias else scores, op.out_ids.width)
    chosen = mx.take_along_axis(scores, ids, -1)
    if op.score == "sigmoid":
        weights = chosen / (chosen.sum(-1, keepdims=True) + op.eps)
    else:
        weights = mx.softmax(chosen, -1)
    weights = mx.where(mx.isnan(scores).any(-1, keepdims=True), mx.nan, weights)
    s[op.out_ids] = ids
    s[op.out_weights] = weights * op.scale * (s.array(op.gains)[ids] if op.gains else 1)


def _experts(s: MlxStep, op: ops.Experts) -> mx.array:
    shares = s[op.weights]
    x = s.values[op.x].astype(s.model.half).reshape(-1, 1, 1, op.x.width)
    ids = s.values[op.ids].astype(mx.uint32).reshape(-1, op.ids.width)
    if in_order := ids.size >= _SORTED_FROM:
        order = mx.argsort(ids.flatten())
        x, ids = x[order // op.ids.width, 0], ids.flatten()[order]

    def times(x: mx.array, stack: Weight) -> mx.array:
        y: mx.array = s.model.weights[stack].routed(x, ids, in_order=in_order)
        return y.astype(mx.float32)

    products = [times(x, stack) for stack in (op.gate, op.up) if stack]
    (hidden,) = evaluate(s, op.hidden, op.up.shape[1], products, ids[..., None])
    y = times(hidden.astype(s.dtype(op.out)), op.down)
    if op.bias:
        y += s.array(op.bias).reshape(op.count, 1, -1)[ids]
    if in_order:
        y = y[mx.argsort(order)]
    return (y.reshape(*shares.shape, -1) * shares[..., None]).sum(-2)


def _blend(s: MlxStep, op: ops.DynamicConv) -> mx.array:
    x = mx.unflatten(s[op.x], -1, (op.groups, -1))
    change = mx.unflatten(s[op.change], -1, (op.taps, op.groups, 1))
    taps, tokens = s.array(op.base).reshape(op.taps, op.groups, -1) + change, x.shape[1]
    padded = mx.pad(x, [(0, 0), (op.taps, 0), (0, 0), (0, 0)])
    earlier = [padded[:, op.taps - t : op.taps - t + tokens] for t in range(op.taps)]
    return (taps * mx.stack(earlier, 2)).sum(2).flatten(-2)


def _pick(s: MlxStep, op: ops.Argmax) -> mx.array:
    logits = mx.where(mx.isnan(s[op.logits]), -mx.inf, s[op.logits])
    scores = logits + s[op.bonus] if op.bonus else logits
    scores = mx.where(mx.isnan(scores), -mx.inf, scores)
    if not op.among:
        return scores.argmax(-1, keepdims=True)
    ids = mx.sort(_best_first(logits, op.among))
    return mx.take_along_axis(ids, mx.take_along_axis(scores, ids, -1).argmax(-1, True), -1)
