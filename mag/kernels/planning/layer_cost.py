"""A graph cut into the pieces that can be placed apart, and what each asks of a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.weights import KvType, Weight
from mag.kernels.planning.state_layout import SessionLayout

STATES = 3  # of a session: the live one and two checkpoints
_FUSED = 0.45  # launches for each op that is traced


@dataclass(frozen=True)
class LayerCost:
    """A layer, or all that is in none. `read` and `flops` are for one token."""

    dense: float = 0  # bytes of weights, but for routed experts
    experts: float = 0
    state: float = 0  # bytes for a session
    token: float = 0  # bytes for a token of context
    dense_read: float = 0
    experts_read: float = 0
    dense_flops: float = 0
    experts_flops: float = 0
    launches: float = 0

    def size(self, context: int) -> float:
        return self.dense + self.experts + self.session(context)

    def session(self, context: int) -> float:
        return STATES * self.state + context * self.token

    @classmethod
    def of(cls, steps: Sequence[ops.Op], kv: KvType) -> LayerCost:
        routed = [op for op in steps if op.routed]
        others = [op for op in steps if not op.routed]
        writing = [op for op in steps if op.recurrent or op.appends_to]
        layout = SessionLayout(writing, lambda s: round(PAGE_TOKENS * s.bytes_per_token(kv)))
        (dense_read, dense_flops), (experts_read, experts_flops) = (
            [sum(op.cost(Shape(1, 1), 0, kv)[i] for op in group) for i in (0, 1)]
            for group in (others, routed)
        )
        return cls(
            _weight_bytes(others),
            _weight_bytes(routed),
            layout.state_bytes,
            layout.page_bytes / PAGE_TOKENS,
            dense_read,
            experts_read,
            dense_flops,
            experts_flops,
            _FUSED * len(steps),
        )


def cut(graph: Graph) -> tuple[list[ops.Op], list[list[ops.Op]]]:
    """The ops that are in no layer, a drafter's among them, and then those of each layer."""
    assert graph.landmarks
    first, *ends = graph.landmarks.streams
    rest: list[ops.Op] = [op for draft in graph.drafts for op in draft.ops]
    layers: list[list[ops.Op]] = []
    inside = False
    for op in graph.ops:
        (layers[-1] if inside and not op.on_main_device else rest).append(op)
        if any(value is first or value in ends for value in op.outputs):
            inside = len(layers) < len(ends)
            layers += [[]] * inside
    return rest, layers


def _weight_bytes(steps: Sequence[ops.Op]) -> int:
    return sum(weight.nbytes for weight in {w for op in steps for w in op.find(Weight)})
