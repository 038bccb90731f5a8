"""A graph cut into the layers that can be placed apart, and what each costs on a device."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.streams import AddToStreams
from mag.kernels.ir.weights import KvType, Weight
from mag.kernels.planning.device import DeviceProfile
from mag.kernels.planning.fusion import fuse, without_last
from mag.kernels.planning.state_layout import SessionLayout

Part = tuple[ops.Op, ...]  # the fused ops of a layer, or of all that is in none

_STATES = 3  # of a session: the live one and two snapshots
_WRITE_STREAMS = ops.Embedding, ops.RowWise, ops.Concat, AddToStreams


class LayerCost(NamedTuple):
    """The memory and the work of a layer, or of all that is in none, for some sessions together."""

    dense: float = 0  # bytes of weights, but for routed experts
    experts: float = 0
    state: float = 0  # bytes of recurrent state and sliding windows
    page: float = 0  # bytes of KV cache for `PAGE_TOKENS` of context
    dense_read: float = 0  # bytes in a decode step with no context
    experts_read: float = 0
    dense_flops: float = 0  # for one token
    experts_flops: float = 0
    heavy_ops: int = 0
    light_ops: int = 0
    # For each window, or 0 for none: the bytes and FLOPs that a token in it adds to a decode step.
    attended: tuple[tuple[int, float, float], ...] = ()

    @classmethod
    def of(cls, run: Part, kv: KvType, sessions: int = 1, held: Part = ()) -> LayerCost:
        """The ops of `held` take memory, but are no part of a plain step."""
        routed, dense = ([op for op in run if op.routed is side] for side in (True, False))
        experts_read, experts_flops = _work(routed, kv, sessions)
        dense_read, dense_flops = _work(dense, kv, sessions)
        every, heavy = (*run, *held), sum(op.heavy for op in run)
        writing = [op for op in every if op.recurrent or op.appends_to]
        layout = SessionLayout(writing, lambda s: round(PAGE_TOKENS * s.bytes_per_token(kv)))
        read, flops = Counter[int](), Counter[int]()
        for each in filter(None, (op.context_cost(kv) for op in run)):
            read[each.window] += sessions * round(each.bytes)
            flops[each.window] += sessions * round(each.flops)
        weights = {weight for op in every for weight in op.find(Weight)}
        stacks = {stack for op in every if isinstance(op, ops.Experts) for stack in op.stacks}
        return cls(
            dense=sum(weight.nbytes for weight in weights - stacks),
            experts=sum(stack.nbytes for stack in stacks),
            state=sessions * layout.state_bytes,
            page=sessions * layout.page_bytes,
            dense_read=dense_read,
            experts_read=experts_read,
            dense_flops=dense_flops,
            experts_flops=experts_flops,
            heavy_ops=heavy,
            light_ops=len(run) - heavy,
            attended=tuple((window, read[window], flops[window]) for window in sorted(read)),
        )

    def session_bytes(self, context: int) -> float:
        """With every session at `context` tokens, and no prefix shared."""
        return _STATES * self.state + math.ceil(context / PAGE_TOKENS) * self.page

    def size(self, context: int) -> float:
        return self.dense + self.experts + self.session_bytes(context)

    def attention(self, context: int) -> ops.Cost:
        """In a decode step."""
        read = flops = 0.0
        for window, token_bytes, token_flops in self.attended:
            seen = min(context, window or context)
            read, flops = read + seen * token_bytes, flops + seen * token_flops
        return ops.Cost(read, flops)

    def decode_seconds(
        self, context: int, device: DeviceProfile, experts: DeviceProfile, missed: float = 0
    ) -> float:
        """Its part of a step. `missed`: the share of its experts that `experts` has no room for."""
        c, attention = device.constants, self.attention(context)
        read = self.dense_read / c.weight_share + attention.bytes / c.cache_share
        read += attention.flops / c.attention_flops_a_byte
        launches = self.heavy_ops * c.heavy_op_seconds + self.light_ops * c.light_op_seconds
        a_byte = 1 / experts.constants.weight_share / experts.read_rate
        a_byte += missed / (experts.link_rate + experts.assist)
        return read / device.read_rate + launches + self.experts_read * a_byte

    def prefill_seconds(
        self, chunk: int, device: DeviceProfile, experts: DeviceProfile, missed: float = 0
    ) -> float:
        """For a token. Each `chunk` of them fetches all the experts that are missing."""
        arithmetic = self.dense_flops / device.flops + self.experts_flops / experts.flops
        return arithmetic + self.experts * missed / experts.link_rate / chunk


def cut(graph: Graph) -> tuple[list[ops.Op], list[list[ops.Op]]]:
    """The ops that are in no layer, and then those of each layer. Its `drafts` are left out."""
    assert graph.landmarks
    ends, count = set(graph.landmarks.streams), len(graph.landmarks.streams) - 1
    rest: list[ops.Op] = []
    layers: list[list[ops.Op]] = []
    inside = False
    for op in graph.ops:
        (layers[-1] if inside and not op.on_main_device else rest).append(op)
        if isinstance(op, _WRITE_STREAMS) and op.result in ends:
            inside = len(layers) < count
            layers += [[]] * inside
    return rest, layers


def fused_parts(graph: Graph, likeness: Callable[[ops.Op], Hashable] = id) -> list[Part]:
    """What `cut` gives, fused. Of layers whose ops have the same `likeness`, the first is used."""
    rest, layers = cut(graph)
    first: dict[Hashable, Part] = {}
    parts = []
    for own in (rest, *layers):
        if (kind := tuple(map(likeness, own))) not in first:
            first[kind] = without_last(fuse(replace(graph, ops=tuple(own)))).ops
        parts.append(first[kind])
    return parts


def _work(steps: Sequence[ops.Op], kv: KvType, sessions: int) -> tuple[float, float]:
    """The bytes of a decode step with no context, and the FLOPs of one of its tokens."""
    costs = [op.cost(Shape(sessions, 1), 0, kv) for op in steps]
    return sum(cost.bytes for cost in costs), sum(cost.flops for cost in costs) / sessions
