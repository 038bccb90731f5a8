"""Which kernels serve an op, and the ways in which they can."""

from collections.abc import Mapping

from mag.kernels import ops
from mag.kernels.graph import Shape
from mag.kernels.triton import (
    attention,
    conv,
    delta_chunked,
    delta_step,
    experts_direct,
    experts_grouped,
    matmul,
    matvec,
    routing,
    rowwise,
    sampling,
)
from mag.kernels.triton.launch import Card, Site


def candidates(op: ops.Op, shape: Shape, card: Card) -> list[Mapping[str, int]]:
    """The default first. Near the crossing of two implementations, each competes."""
    match op:
        case ops.Linear():
            rows = shape.rows_of(op.products[0].out)
            if rows > 8:
                return matmul.candidates(rows, card)
            direct = matvec.candidates(rows)
            return direct if rows < 4 else [*direct[:3], *matmul.candidates(rows, card)[:2]]
        case ops.Experts() if shape.rows * op.ids.width <= op.gate.shape[0] or shape.rows <= 8:
            return experts_direct.candidates()
        case ops.Experts():
            return experts_grouped.candidates(op, shape.rows, card)
        case ops.Attention():
            return attention.candidates(op, shape, card)
        case ops.Delta():
            return delta_step.candidates() if shape.tokens == 1 else delta_chunked.candidates(card)
    return [{}]


def lower(op: ops.Op, site: Site) -> None:
    tiled = "m" in site.config
    match op:
        case ops.Begin():
            sampling.lower_begin(op, site)
        case ops.Embed():
            rowwise.lower_embed(op, site)
        case ops.Norm():
            rowwise.lower_norm(op, site)
        case ops.Swiglu() | ops.Add():
            rowwise.lower_elementwise(op, site)
        case ops.Linear():
            (matmul if tiled else matvec).lower(op, site)
        case ops.Route():
            routing.lower(op, site)
        case ops.Experts():
            (experts_grouped if tiled else experts_direct).lower(op, site)
        case ops.Attention():
            attention.lower(op, site)
        case ops.Conv():
            conv.lower(op, site)
        case ops.Delta():
            (delta_step if site.shape.tokens == 1 else delta_chunked).lower(op, site)
        case ops.Last():
            rowwise.lower_last(op, site)
        case ops.Sample():
            sampling.lower_sample(op, site)
        case _:
            raise TypeError(f"the triton backend has no kernel for {type(op).__name__}")
