"""A graph as it runs in a prefill step that holds image tokens."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from mag.kernels.ir import ops
from mag.kernels.ir.graph import Graph
from mag.kernels.ir.ops import Op, Value
from mag.kernels.ir.ops.base import ImageMode
from mag.kernels.ir.ops.expression import read
from mag.kernels.ir.ops.indexer import Indexer


class ImageValues(NamedTuple):
    """What the host writes before such a step, with a row for each token."""

    embeddings: Value  # an image token's, or zeros
    is_text: Value  # 1 or 0
    positions: Value | None  # one for each rotated pair
    block_positions: Value | None  # likewise, of the first token of its block of pooled keys

    @property
    def all(self) -> list[Value]:
        return [value for value in self if value]


def with_images(graph: Graph, mode: ImageMode) -> tuple[Graph, ImageValues]:
    """It has the same weights, KV caches and states."""
    assert graph.landmarks
    lookup = graph.landmarks.embedding
    pooled = any(cache.pooled for cache in graph.kv_caches)
    given = ImageValues(
        lookup.out.like(wide=True),
        Value(1, "float"),
        Value(mode.pairs, "float") if mode.pairs else None,
        Value(mode.pairs, "float") if mode.pairs and pooled else None,
    )
    steps: list[Op] = []
    for op in graph.ops:
        if op is lookup:
            text = replace(lookup, out=lookup.out.like(wide=True))
            merged = ops.RowWise.of(read(text.out) * given.is_text + given.embeddings, wide=True)
            steps += [text, replace(merged, outs=(lookup.out,))]
        else:
            steps.append(_adapted(op, mode, given))
    return replace(graph, ops=tuple(steps)), given


def _adapted(op: Op, mode: ImageMode, given: ImageValues) -> Op:
    """A learned drafter may rotate other pairs than its target. Those keep their plain places."""
    if not isinstance(op, ops.Attention | ops.AppendKV | Indexer):
        return op
    whole = mode.bidirectional == "all" or (mode.bidirectional and op.kv_cache.window)
    if whole and isinstance(op, ops.Attention):
        op = replace(op, sight="step")
    if op.frequencies and op.frequencies.size == mode.pairs:
        by_block = isinstance(op, ops.AppendKV) and op.kv_cache.pooled
        op = replace(op, positions=given.block_positions if by_block else given.positions)
    return op
