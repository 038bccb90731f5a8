"""Rewrites of the op list that do the same work in fewer passes. Each can be left out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

from mag.kernels.graph import Graph
from mag.kernels.ops import (
    Activate,
    Add,
    Conv,
    Delta,
    Experts,
    Last,
    Linear,
    Norm,
    Op,
    Product,
    Route,
    Scan,
    Value,
    substitute,
)


class _Edit:
    """An op list that is being rewritten, with each value's writer and readers."""

    def __init__(self, ops: tuple[Op, ...]) -> None:
        self.ops = ops
        self.writer = {value: op for op in ops for value in op.outputs}
        self.readers: dict[Value, list[Op]] = defaultdict(list)
        for op in ops:
            for value in op.inputs:
                self.readers[value].append(op)
        self._changes: dict[Op, Op | None] = {}

    def private_writer(self, value: Value) -> Op | None:
        """The op that writes `value` and nothing else, if only one op reads it."""
        op = self.writer.get(value)
        return op if op and len(op.outputs) == 1 and len(self.readers[value]) == 1 else None

    def plain_product(self, value: Value) -> tuple[Linear, Product] | None:
        op = self.private_writer(value)
        if not isinstance(op, Linear):
            return None
        product = op.products[0]
        plain = product.activation == "linear" and not (product.up or product.residual)
        return (op, product) if plain else None

    def put(self, old: Op, new: Op, *absorbed: Op) -> None:
        self._changes |= {old: new, **dict.fromkeys(absorbed)}

    def result(self) -> tuple[Op, ...]:
        return tuple(new for op in self.ops if (new := self._changes.get(op, op)))


def _gate_with_up(edit: _Edit, op: Op) -> None:
    if not isinstance(op, Activate) or not (gate := edit.plain_product(op.x)) or gate[1].scale != 1:
        return
    x, product = gate[0].x, Product(op.out, gate[1].weight, activation=op.activation)
    if not op.up:
        edit.put(op, Linear(x, (product,)), gate[0])
    elif (up := edit.plain_product(op.up)) and up[0].x is x and up[1].scale == 1:
        edit.put(op, Linear(x, (replace(product, up=up[1].weight),)), gate[0], up[0])


def _residual(edit: _Edit, op: Op) -> None:
    if not isinstance(op, Add) or op.gain:
        return
    if found := edit.plain_product(op.x):
        linear, plain = found
        product = Product(op.out, plain.weight, plain.scale * op.scale, None, op.residual, op.gate)
        edit.put(op, replace(linear, products=(product,)), linear)
    elif isinstance(experts := edit.private_writer(op.x), Experts) and not op.gate:
        edit.put(op, replace(experts, out=op.out, scale=op.scale, residual=op.residual), experts)


def _merged_projections(edit: _Edit, op: Op) -> None:
    if isinstance(op, Linear):
        group = [r for r in edit.readers[op.x] if isinstance(r, Linear) and r.inputs == [op.x]]
        if len(group) > 1 and op is group[0]:
            products = tuple(product for linear in group for product in linear.products)
            edit.put(op, replace(op, products=products), *group[1:])


def _norm_into_product(edit: _Edit, op: Op) -> None:
    if isinstance(op, Norm) and op.scaling.run == op.x.width and edit.readers[op.out]:
        first, *others = edit.readers[op.out]
        if isinstance(first, Linear) and first.x is op.out:
            kept = op.out if others else None
            edit.put(first, replace(first, x=op.x, scaling=op.scaling, out_scaled=kept), op)


def _norm_into_sum(edit: _Edit, op: Op) -> None:
    norm = edit.private_writer(op.x) if isinstance(op, Add) else None
    if isinstance(op, Add) and isinstance(norm, Norm) and norm.scaling.run == op.x.width:
        edit.put(op, replace(op, x=norm.x, scaling=norm.scaling), norm)


def _conv_into_recurrence(edit: _Edit, op: Op) -> None:
    if not isinstance(op, Delta | Scan):
        return
    conv = edit.private_writer(op.inputs[0])
    if not isinstance(conv, Conv) or conv.gate or conv.filter.activation != "silu":
        return
    if isinstance(op, Scan):
        edit.put(op, replace(op, xbc=conv.x, filter=conv.filter), conv)
    elif not conv.filter.bias:
        edit.put(op, replace(op, qkv=conv.x, filter=conv.filter), conv)


def _top_k_into_product(edit: _Edit, op: Op) -> None:
    """Into the last product that can take it. Beside one that it does not need, it is free."""
    if isinstance(op, Route) and op.logits in edit.writer and edit.readers[op.out_ids]:
        ends = edit.writer[op.logits], edit.readers[op.out_ids][0]
        between = edit.ops[slice(*map(edit.ops.index, ends))]
        if hosts := [other for other in between if isinstance(other, Linear)]:
            edit.put(hosts[-1], replace(hosts[-1], route=op), op)


FUSIONS: dict[str, Callable[[_Edit, Op], None]] = {  # in the order in which they apply
    "gate-up": _gate_with_up,
    "residual": _residual,
    "merge": _merged_projections,
    "norm": _norm_into_product,
    "post-norm": _norm_into_sum,
    "conv": _conv_into_recurrence,
    "top-k": _top_k_into_product,
}


def fuse(graph: Graph, chosen: Collection[str] = FUSIONS) -> Graph:
    ops = graph.ops
    for name, rule in FUSIONS.items():
        if name in chosen:
            edit = _Edit(ops)
            for op in ops:
                rule(edit, op)
            ops = edit.result()
    return replace(graph, ops=ops)


def without_last(graph: Graph) -> Graph:
    """For steps in which every row is a last one, or all rows get logits."""
    same = {op.out: op.x for op in graph.ops if isinstance(op, Last)}
    ops = (
        substitute(op, same) if any(value in same for value in op.inputs) else op
        for op in graph.ops
        if not isinstance(op, Last)
    )
    return replace(graph, ops=tuple(ops))
