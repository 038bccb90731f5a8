"""The least that an op must move and compute: the basis of speed limits and tuning shares."""

import math
from typing import NamedTuple

from mag.kernels import ops
from mag.kernels.graph import Graph, Shape
from mag.kernels.weights import KV_LAYOUTS, KvType, Weight


class Cost(NamedTuple):
    bytes: float
    flops: float


def kv_bytes_per_token(store: ops.Store, kv: KvType) -> float:
    return store.width * sum(layout.bits_per_weight for layout in KV_LAYOUTS[kv]) / 8


def op_cost(op: ops.Op, shape: Shape, depth: int, kv: KvType) -> Cost:
    """For a full step whose sessions each hold `depth` tokens."""
    values, weights = op.find(ops.Value), op.find(Weight)
    rows = max((shape.rows_of(value) for value in op.outputs or values), default=shape.sessions)
    moved = float(sum(shape.rows_of(v) * v.width * (2 if v.kind == "half" else 4) for v in values))
    stored, size = sum(w.nbytes for w in weights), sum(w.size for w in weights)
    match op:
        case ops.Embed():
            return Cost(moved + rows * stored / op.table.shape[0], 0)
        case ops.Experts():
            share = op.ids.width / op.count
            return Cost(moved + stored * (1 - (1 - share) ** rows), 2 * rows * size * share)
        case ops.Attention():
            window = op.store.window or math.inf
            read, seen = min(depth, window) + shape.tokens, min(depth + shape.tokens / 2, window)
            pages = shape.sessions * read * kv_bytes_per_token(op.store, kv)
            return Cost(moved + pages, 4 * rows * op.q.width * seen)
        case ops.Delta() | ops.Scan():
            state = op.state_size
            return Cost(moved + stored + 8 * shape.sessions * state, 6 * rows * state)
    return Cost(moved + stored, 2 * rows * size)


def step_cost(graph: Graph, shape: Shape, depth: int, kv: KvType) -> Cost:
    costs = [op_cost(op, shape, depth, kv) for op in graph.ops]
    return Cost(sum(cost.bytes for cost in costs), sum(cost.flops for cost in costs))
