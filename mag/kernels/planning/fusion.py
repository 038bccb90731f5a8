"""Rewrites of the op list that do the same work in fewer passes. Each can be left out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

from mag.kernels.ir.graph import Graph
from mag.kernels.ir.ops import (
    GEMM,
    Experts,
    Formula,
    GatherRow,
    Linear,
    Op,
    RowWise,
    TopKRouter,
    Value,
    substitute,
)
from mag.kernels.ir.ops.expression import PRODUCT, UP, Expression
from mag.kernels.ir.ops.formula import MOST_REGISTERS


class _Edit:
    """An op list that is being rewritten. An op is known by its place, which it keeps."""

    def __init__(self, graph: Graph) -> None:
        self.ops: dict[int, Op] = {}
        self.writer: dict[Value, int] = {}
        self.readers: dict[Value, set[int]] = defaultdict(set)
        for place, op in enumerate(graph.ops):
            self.put(place, op)
        self.readers[graph.logits].add(len(graph.ops))
        self.borders = set(graph.landmarks.streams if graph.landmarks else ())

    def put(self, place: int, op: Op, *absorbed: int) -> None:
        for old in {place, *absorbed} & self.ops.keys():
            for value in self.ops.pop(old).inputs:
                self.readers[value].discard(old)
        self.ops[place] = op
        self.writer |= dict.fromkeys(op.outputs, place)
        for value in op.inputs:
            self.readers[value].add(place)

    def apply(self, rule: Callable[[_Edit, int, Op], None]) -> bool:
        """To each op in turn. True if that leaves fewer."""
        places = sorted(self.ops)
        for place in places:
            if op := self.ops.get(place):
                rule(self, place, op)
        return len(self.ops) < len(places)

    def private_writer(self, value: Value) -> Op | None:
        """The op that writes `value` and nothing else, if only one op reads it."""
        op = self.ops[self.writer[value]] if value in self.writer else None
        return op if op and len(op.outputs) == 1 and len(self.readers[value]) == 1 else None

    def first_reader(self, op: Op) -> int:
        return min((at for value in op.outputs for at in self.readers[value]), default=1 << 30)


def _fit(*formulas: Formula) -> bool:
    """Whether they can be one."""
    codes = [formula.code for formula in formulas]
    registers = sum(code.given + len(code.functions) for code in codes)
    return registers <= MOST_REGISTERS and len({code.run for code in codes} - {0}) <= 1


def _epilogue(edit: _Edit, place: int, op: Op) -> None:
    """An elementwise op into the last product that it reads, or into two that share their input."""
    if not isinstance(op, RowWise) or op.formula.code.run or len(op.outs) > 1:
        return
    out, formula = op.result, op.formula
    products = [
        (value, writer)
        for value in sorted(formula.spanning, key=lambda value: edit.writer.get(value, -1))
        if isinstance(writer := edit.private_writer(value), Linear | Experts)
        and (value.kind == "half" or out.kind == "float")
    ]
    if not products:
        return
    value, last = products[-1]
    if isinstance(last, Experts):
        if not formula.weights and _fit(formula, last.epilogue):
            (result,) = formula.expressions({value: last.epilogue.expressions()[0]})
            fused = replace(last, out=out, epilogue=Formula.of(out.width, result))
            edit.put(place, fused, edit.writer[value])
        return
    gemms = [last.gemms[0]]
    if len(products) > 1 and isinstance(other := products[-2][1], Linear) and other.x is last.x:
        gemms = gemms if other.gemms[0].up or gemms[0].up else [other.gemms[0], *gemms]
    if _fit(formula, *(gemm.epilogue for gemm in gemms)):
        given: dict[Value, Expression] = {
            gemm.out: gemm.epilogue.expressions(products=(own, UP))[0]
            for gemm, own in zip(gemms, (PRODUCT, UP), strict=False)
        }
        up = gemms[1].weight if len(gemms) > 1 else gemms[0].up
        gemm = GEMM(out, gemms[0].weight, up, Formula.of(out.width, *formula.expressions(given)))
        edit.put(place, Linear(last.x, (gemm,)), *(edit.writer[value] for value in given))


def _merged_projections(edit: _Edit, place: int, op: Op) -> None:
    """The products of one input, as far as all that they read is there for the first of them."""

    def ready(other: Linear) -> bool:
        return other.x is x and all(edit.writer.get(value, -1) < place for value in other.inputs)

    if isinstance(op, Linear):
        x, readers = op.x, {at: edit.ops.get(at) for at in sorted(edit.readers[op.x])}
        group = {at: r for at, r in readers.items() if isinstance(r, Linear) and ready(r)}
        if len(group) > 1 and place == min(group):
            gemms = tuple(gemm for linear in group.values() for gemm in linear.gemms)
            edit.put(place, replace(op, gemms=gemms), *group)


def _chain(edit: _Edit, place: int, op: Op) -> None:
    """A row-wise op with each one whose result it reads: in its own place, or else in theirs.

    Not from one layer to the next, since those may be on different devices.
    """
    if not isinstance(op, RowWise):
        return
    for value in op.formula.spanning:
        at = -1 if value in edit.borders else edit.writer.get(value, -1)
        if not isinstance(before := edit.ops.get(at), RowWise) or not _fit(
            before.formula, op.formula
        ):
            continue
        if edit.first_reader(before) == place:
            target = place
        elif all(edit.writer.get(each, -1) <= at for each in op.inputs):
            target = at
        else:
            continue
        results = dict(zip(before.outs, before.formula.expressions(), strict=True))
        kept = {out: e for out, e in results.items() if edit.readers[out] != {place}}
        kept |= zip(op.outs, op.formula.expressions(results), strict=True)
        fused = RowWise(tuple(kept), Formula.of(value.width, *kept.values()))
        edit.put(target, fused, at, place)
        return _chain(edit, target, fused)


def _prologue(edit: _Edit, place: int, op: Op) -> None:
    """A row-wise op into the first op that reads it, if that multiplies one of its results."""
    if not isinstance(op, RowWise):
        return
    at = edit.first_reader(op)
    first = edit.ops.get(at)
    if not isinstance(first, Linear) or first.x.kind != "half" or first.prologue:
        return
    if [value for value in first.find(Value) if value in op.outs] == [first.x]:
        results = dict(zip(op.outs, op.formula.expressions(), strict=True))
        outs = [first.x, *(out for out in op.outs if out is not first.x)]
        prologue = Formula.of(first.x.width, *(results[out] for out in outs))
        kept = None if edit.readers[first.x] == {at} else first.x, *outs[1:]
        edit.put(at, replace(first, x=prologue.spanning[0], prologue=prologue, outs=kept), place)


def _conv_into_recurrence(edit: _Edit, place: int, op: Op) -> None:
    producer = edit.private_writer(op.inputs[0]) if op.recurrent else None
    if producer and (fused := op.with_producer(producer)):
        edit.put(place, fused, edit.writer[op.inputs[0]])


def _top_k_into_linear(edit: _Edit, place: int, op: Op) -> None:
    """Into the last `Linear` that can take it. Beside one that it does not need, it is free."""
    if isinstance(op, TopKRouter) and op.logits in edit.writer and edit.readers[op.out_ids]:
        for at in reversed(range(edit.writer[op.logits], edit.first_reader(op))):
            if isinstance(host := edit.ops.get(at), Linear):
                return edit.put(at, replace(host, route=op), place)


FUSIONS: dict[str, Callable[[_Edit, int, Op], None]] = {  # in order; saved tunings hold the names
    "epilogue": _epilogue,
    "merge": _merged_projections,
    "chain": _chain,
    "prologue": _prologue,
    "conv": _conv_into_recurrence,
    "top-k": _top_k_into_linear,
}


def fuse(graph: Graph, chosen: Collection[str] = FUSIONS) -> Graph:
    edit = _Edit(graph)
    for name in FUSIONS:
        if name in chosen:
            edit.apply(FUSIONS[name])
    return replace(graph, ops=tuple(op for _, op in sorted(edit.ops.items())))


def applying(graph: Graph) -> list[str]:
    """The fusions that find something to do, when all are made."""
    edit = _Edit(graph)
    return [name for name, rule in FUSIONS.items() if edit.apply(rule)]


def without_last(graph: Graph) -> Graph:
    """For steps in which every row is a last one, or all rows get logits."""
    same = {op.out: op.x for op in graph.ops if isinstance(op, GatherRow)}
    ops = (
        substitute(op, same) if any(value in same for value in op.inputs) else op
        for op in graph.ops
        if not isinstance(op, GatherRow)
    )
    return replace(graph, ops=tuple(ops))
