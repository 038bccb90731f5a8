"""Routed experts: each token reads its own, or for many tokens each expert is read once."""

from __future__ import annotations

from dataclasses import replace

from mag.kernels.backends.vulkan.formulas import formula
from mag.kernels.backends.vulkan.lowering import products
from mag.kernels.backends.vulkan.lowering.products import Columns, Mode, Product
from mag.kernels.backends.vulkan.site import (
    CANDIDATES,
    LOWERINGS,
    MOST_THREADS,
    Abilities,
    Piece,
    ShaderSite,
)
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import KvType
from mag.kernels.runtime.step import Config

_DIRECT_ROWS = 64  # the most for which tokens may read their own experts


@CANDIDATES.register(ops.Experts)
def _candidates(op: ops.Experts, shape: Shape, kv: KvType, abilities: Abilities) -> list[Config]:
    rows = shape.rows_of(op.out)
    each = rows * op.ids.width / op.count
    direct = products.direct_configs(op.stacks, abilities)
    if rows < 8:
        return direct
    tiled = products.tiled_configs(min(each, 64), abilities)
    if rows > _DIRECT_ROWS:
        return tiled
    return [*direct, *tiled] if each <= 2 else [*tiled, *direct]


@LOWERINGS.register(ops.Experts)
def experts(op: ops.Experts, site: ShaderSite) -> None:
    (_, inner, width), active, rows = op.up.shape, op.ids.width, site.shape.rows_of(op.out)
    pairs = rows * active
    hidden = Columns(site.temporary("half", pairs * inner), inner)
    x, y = Columns(op.x, width), Columns(op.out, width)
    weight, up = op.gate or op.up, op.gate and op.up
    first = Product(hidden, x, pairs, weight, up, op.hidden, Mode.ROUTED_IN, active)
    second = Product(y, hidden, pairs, op.down, mode=Mode.ROUTED_OUT, active=active)
    if "rows" in site.config:
        return _grouped(op, site, first, second)
    routed = site.rows(op.out), Piece(given={"ids": op.ids})
    products.matvec(site, first, *routed, rounded=products.rounded(site, op.x, rows * width))
    products.matvec(
        site,
        replace(second, x=replace(hidden, width=active * inner), rows=rows, epilogue=op.epilogue),
        *routed,
        rounded=products.rounded(site, hidden.data, pairs * inner),
        shares=op.weights,
        bias=op.bias,
    )


def _grouped(op: ops.Experts, site: ShaderSite, first: Product, second: Product) -> None:
    pairs, width, size = first.rows, op.out.width, site.config["rows"]
    tiles = pairs // size + min(op.count, pairs)
    order, owners = site.temporary("int", tiles * size), site.temporary("int", tiles)
    listed, routing = (
        Piece(given={"order": order, "experts": owners}),
        {"ids": op.ids, "active": first.active},
    )
    sizes = {"pairs": pairs, "tiles": tiles, "EXPERTS": op.count, "ROWS": size}
    site.launch("sort_pairs", (1,), MOST_THREADS, site.rows(op.out), listed, **routing, **sizes)
    products.matmul(site, first, listed, row_tiles=tiles)
    each = site.temporary("half", pairs * width)
    second = replace(second, y=Columns(each, width))
    products.matmul(site, second, listed, row_tiles=tiles, shares=op.weights)
    epilogue = formula("epilogue", op.epilogue, width)
    site.elementwise(
        "sum_pairs", op.out, epilogue, y=op.out, x=each, shares=op.weights, bias=op.bias, **routing
    )
