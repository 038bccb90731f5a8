"""The least that a step must move and compute: the basis of speed limits and tuning shares."""

from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops import Cost
from mag.kernels.ir.weights import KvType


def step_cost(graph: Graph, shape: Shape, depth: int, kv: KvType) -> Cost:
    costs = [op.cost(shape, depth, kv) for op in graph.ops]
    return Cost(sum(cost.bytes for cost in costs), sum(cost.flops for cost in costs))
