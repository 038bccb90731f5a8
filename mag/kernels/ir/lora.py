"""A graph with LoRA adapters, any of which each session of a step may have.

All adapters' first factors are stacked into one matrix for each input, and their second factors lie
side by side. Between the two products, a row keeps only the columns of its own adapter. So it takes
no kernels but those of any linear layer, and the base weights are read once for all sessions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from mag.kernels.ir.graph import Graph
from mag.kernels.ir.ops import GEMM, Linear, Op, Value
from mag.kernels.ir.ops.adapter_number import AdapterNumber
from mag.kernels.ir.ops.expression import PRODUCT, UP, maximum, read
from mag.kernels.ir.weights import F16, F32, Layout, QuantizedTensor, Weight

if TYPE_CHECKING:
    import torch

Floats = npt.NDArray[np.floating]


@dataclass(frozen=True)
class LowRank:
    """What an adapter adds to a matrix: `b() @ a()`."""

    rank: int
    a: Callable[[], Floats]  # [rank, columns]
    b: Callable[[], Floats]  # [rows, rank], with the adapter's scale


Adapter = Mapping[Weight, LowRank]


def with_adapters(graph: Graph, adapters: Sequence[Adapter]) -> Graph:
    """A session names an adapter by its place, from 1. The graph must not be fused yet."""
    if not adapters:
        return graph
    readers: dict[Value, list[Linear]] = defaultdict(list)
    for op in graph.ops:
        if isinstance(op, Linear) and any(op.gemms[0].weight in each for each in adapters):
            readers[op.x].append(op)
    number = AdapterNumber.of()
    steps: list[Op] = [number]
    changes: dict[Op, Value] = {}
    for op in graph.ops:
        if isinstance(op, Linear) and (group := readers.get(op.x)) and op is group[0]:
            first, *seconds = _products(group, adapters, number.out)
            steps += [first, *seconds]
            changes |= {own: second.result for own, second in zip(group, seconds, strict=True)}
        steps.append(_changed(op, changes[op]) if isinstance(op, Linear) and op in changes else op)
    return replace(graph, ops=tuple(steps), base=graph)


def _products(group: Sequence[Linear], adapters: Sequence[Adapter], number: Value) -> list[Linear]:
    """The one product of their common input, and then each one's change."""
    x, weights = group[0].x, [op.gemms[0].weight for op in group]
    pairs = [(n, w, each[w]) for n, each in enumerate(adapters, 1) for w in weights if w in each]
    ends = list(accumulate(pair.rank for _, _, pair in pairs))
    spans = [slice(end - pair.rank, end) for (_, _, pair), end in zip(pairs, ends, strict=True)]
    width, name = -(-ends[-1] // 32) * 32, weights[0].name

    def firsts(whole: Floats) -> None:
        for (_, _, pair), span in zip(pairs, spans, strict=True):
            whole[span] = pair.a()

    def owners(whole: Floats) -> None:
        for (owner, _, _), span in zip(pairs, spans, strict=True):
            whole[span] = owner

    def seconds(of: Weight) -> Weight:
        def fill(whole: Floats) -> None:
            for (_, weight, pair), span in zip(pairs, spans, strict=True):
                if weight is of:
                    whole[:, span] = pair.b()

        return _filled(f"{of.name}.lora_b", (of.shape[0], width), F16, fill)

    apart = read(number) - _filled(f"{name}.lora_owners", (width,), F32, owners)
    stacked = _filled(f"{name}.lora_a", (width, x.width), F16, firsts)
    hidden = Value(width, per_session=x.per_session)
    kept = GEMM.of(hidden, stacked, PRODUCT * maximum(1 - apart * apart, 0))
    changes = (
        Linear.of(hidden, seconds(weight), wide=op.result.kind == "float")
        for op, weight in zip(group, weights, strict=True)
    )
    return [Linear(x, (kept,)), *changes]


def _changed(op: Linear, change: Value) -> Linear:
    (gemm,) = op.gemms
    (result,) = gemm.epilogue.expressions(products=(PRODUCT + change, UP))
    return Linear(op.x, (GEMM.of(gemm.out, gemm.weight, result),))


def _filled(
    name: str, shape: tuple[int, ...], layout: Layout, fill: Callable[[Floats], None]
) -> Weight:
    """Zeros, but for what `fill` writes when the weight is read."""

    def fetch(start: int, stop: int, device: torch.device) -> QuantizedTensor:
        import torch

        fill(whole := np.zeros(shape, np.float16 if layout is F16 else np.float32))
        return QuantizedTensor(layout, torch.from_numpy(whole[start:stop]).to(device))

    return Weight(name, shape, layout, fetch)
