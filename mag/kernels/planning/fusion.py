"""Rewrites of the op list that do the same work in fewer passes. Each can be left out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

from mag.kernels.ir.graph import Graph
from mag.kernels.ir.ops import (
    ActAndMul,
    GatherRow,
    Linear,
    Norm,
    Op,
    ResidualAdd,
    TopKRouter,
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

    def bare_linear(self, value: Value) -> Linear | None:
        """The private writer of `value`, if it is a `Linear` that only multiplies."""
        op = self.private_writer(value)
        return (
            op if isinstance(op, Linear) and op.gemms[0].plain and op.gemms[0].scale == 1 else None
        )

    def put(self, old: Op, new: Op, *absorbed: Op) -> None:
        self._changes |= {old: new, **dict.fromkeys(absorbed)}

    def result(self) -> tuple[Op, ...]:
        return tuple(new for op in self.ops if (new := self._changes.get(op, op)))


def _gate_with_up(edit: _Edit, op: Op) -> None:
    if not isinstance(op, ActAndMul) or not (gate := edit.bare_linear(op.x)):
        return
    if not op.up:
        edit.put(op, Linear(gate.x, (gate.gemms[0].gated(op.out, op.activation, None),)), gate)
    elif (up := edit.bare_linear(op.up)) and up.x is gate.x:
        gemm = gate.gemms[0].gated(op.out, op.activation, up.gemms[0])
        edit.put(op, Linear(gate.x, (gemm,)), gate, up)


def _residual(edit: _Edit, op: Op) -> None:
    if not isinstance(op, ResidualAdd) or op.gain or not (writer := edit.private_writer(op.x)):
        return
    if fused := writer.with_residual(op.out, op.residual, op.scale, op.gate):
        edit.put(op, fused, writer)


def _merged_projections(edit: _Edit, op: Op) -> None:
    if isinstance(op, Linear):
        group = [r for r in edit.readers[op.x] if isinstance(r, Linear) and r.inputs == [op.x]]
        if len(group) > 1 and op is group[0]:
            gemms = tuple(gemm for linear in group for gemm in linear.gemms)
            edit.put(op, replace(op, gemms=gemms), *group[1:])


def _norm_into_linear(edit: _Edit, op: Op) -> None:
    if isinstance(op, Norm) and op.norm.run == op.x.width and edit.readers[op.out]:
        first, *others = edit.readers[op.out]
        if isinstance(first, Linear) and first.x is op.out:
            kept = op.out if others else None
            edit.put(first, replace(first, x=op.x, norm=op.norm, out_normed=kept), op)


def _norm_into_sum(edit: _Edit, op: Op) -> None:
    norm = edit.private_writer(op.x) if isinstance(op, ResidualAdd) else None
    if isinstance(op, ResidualAdd) and isinstance(norm, Norm) and norm.norm.run == op.x.width:
        edit.put(op, replace(op, x=norm.x, norm=norm.norm), norm)


def _conv_into_recurrence(edit: _Edit, op: Op) -> None:
    producer = edit.private_writer(op.inputs[0]) if op.recurrent else None
    if producer and (fused := op.with_producer(producer)):
        edit.put(op, fused, producer)


def _top_k_into_linear(edit: _Edit, op: Op) -> None:
    """Into the last `Linear` that can take it. Beside one that it does not need, it is free."""
    if isinstance(op, TopKRouter) and op.logits in edit.writer and edit.readers[op.out_ids]:
        ends = edit.writer[op.logits], edit.readers[op.out_ids][0]
        between = edit.ops[slice(*map(edit.ops.index, ends))]
        if hosts := [other for other in between if isinstance(other, Linear)]:
            edit.put(hosts[-1], replace(hosts[-1], route=op), op)


FUSIONS: dict[str, Callable[[_Edit, Op], None]] = {  # in order; saved tunings hold the names
    "gate-up": _gate_with_up,
    "residual": _residual,
    "merge": _merged_projections,
    "norm": _norm_into_linear,
    "post-norm": _norm_into_sum,
    "conv": _conv_into_recurrence,
    "top-k": _top_k_into_linear,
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
    same = {op.out: op.x for op in graph.ops if isinstance(op, GatherRow)}
    ops = (
        substitute(op, same) if any(value in same for value in op.inputs) else op
        for op in graph.ops
        if not isinstance(op, GatherRow)
    )
    return replace(graph, ops=tuple(ops))
