"""Guesses a layer's experts one layer early, so that the link need not rest between two layers.

The guess is that layer's own router, run on the input of the experts before. A layer changes the
residual stream little, so the experts that lead the guess are nearly always chosen.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mag.kernels.backends.triton.core.launch import Pointer, Site
from mag.kernels.backends.triton.core.registry import CANDIDATES, LOWERINGS
from mag.kernels.ir import ops


def router_of(layer: ops.Experts, steps: Sequence[ops.Op]) -> ops.Linear | None:
    """Among unfused ops. It has a `route`, for the better half of the experts.

    None unless the router is one product of the experts' own input.
    """
    writers = {value: op for op in steps for value in op.outputs}
    route = writers.get(layer.ids)
    if not isinstance(route, ops.TopKRouter):
        return None
    linear, leading = writers.get(route.logits), (layer.ids.width + 1) // 2
    if not isinstance(linear, ops.Linear) or linear.inputs != [layer.x]:
        return None
    half = ops.TopKRouter.of(route.logits, leading, score=route.score, bias=route.bias)
    return replace(linear, route=half)


def guess(router: ops.Linear, x: ops.Value, site: Site, ids: Pointer) -> None:
    """Adds the launches that write its choice for `x` to `ids`."""
    assert router.route
    op, rows = ops.substitute(router, {router.x: x}), site.shape.rows
    values = {value: site.temporary("fp32", rows * value.width) for value in op.outputs}
    config = CANDIDATES[op](op, site.shape, site.frame.kv, site.card)[0]
    LOWERINGS[op](op, site.with_values(values | {router.route.out_ids: ids}, config))
