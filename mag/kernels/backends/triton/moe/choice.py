"""The ways in which routed experts can run, and which of them a config means."""

from mag.kernels.backends.triton.core.launch import Card, Pointer, Site
from mag.kernels.backends.triton.core.registry import CANDIDATES, LOWERINGS, Configs
from mag.kernels.backends.triton.moe import direct, dots, grouped, pipelined
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import KvType


@CANDIDATES.register(ops.Experts)
def candidates(op: ops.Experts, shape: Shape, kv: KvType, card: Card) -> Configs:
    few = shape.rows <= 8 or shape.rows * op.ids.width <= op.count
    if few and direct.suits(op):
        portable = direct.candidates(shape.rows)
    else:
        portable = grouped.candidates(op, shape.rows, card)
    if not pipelined.suits(op, card):
        return portable
    each = dots.candidates(op, shape.rows) if shape.rows <= 8 and dots.suits(op) else []
    together = pipelined.candidates(op, shape.rows) if shape.rows >= 8 or not each else []
    return [*each, *together, portable[0]]


@LOWERINGS.register(ops.Experts)
def lower(op: ops.Experts, site: Site, *, places: Pointer | None = None) -> None:
    """`places` is as in `expert_at`."""
    by_key = {"m": grouped, "depth": direct, "runs": dots, "rows": pipelined}
    next(kernels for key, kernels in by_key.items() if key in site.config).lower(
        op, site, places=places
    )
