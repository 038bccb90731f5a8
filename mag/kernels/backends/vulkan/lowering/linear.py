"""Linear layers. The products of a fused one are dispatches with no barrier between them."""

from __future__ import annotations

from mag.kernels.backends.vulkan.formulas import formula
from mag.kernels.backends.vulkan.lowering import products
from mag.kernels.backends.vulkan.lowering.products import MOST_TOKENS, Columns, Product
from mag.kernels.backends.vulkan.lowering.rows import copy_columns, rowwise
from mag.kernels.backends.vulkan.site import CANDIDATES, LOWERINGS, Abilities, ShaderSite
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops.head_linear import HeadLinear
from mag.kernels.ir.weights import KvType, Weight
from mag.kernels.runtime.step import Config

_STAGED_BYTES = 24 << 10  # of a prologue's result, in each workgroup's shared memory


@CANDIDATES.register(ops.Linear, HeadLinear)
def _candidates(
    op: ops.Linear | HeadLinear, shape: Shape, kv: KvType, abilities: Abilities
) -> list[Config]:
    rows = shape.rows_of(op.result)
    tiled = products.tiled_configs(rows, abilities)
    if rows > 2 * MOST_TOKENS:
        return tiled
    direct = products.direct_configs(op.find(Weight), abilities)
    if isinstance(op, ops.Linear) and op.prologue and rows <= 2:
        whole_rows = op.prologue.code.run in (0, op.x.width)
        if whole_rows and 2 * rows * op.x.width <= _STAGED_BYTES:
            direct = [*products.direct_configs(op.find(Weight), abilities, inline=1), direct[0]]
    if rows < 4:
        return direct
    return [*direct, *tiled] if rows <= MOST_TOKENS else [*tiled, *direct]


@LOWERINGS.register(ops.Linear)
def _linear(op: ops.Linear, site: ShaderSite) -> None:
    x, rows, inline = op.x, site.shape.rows_of(op.result), site.config.get("inline")
    pieces = [formula("prologue", op.prologue, x.width, op.outs)] if op.prologue and inline else []
    if op.prologue and not inline:
        x = op.outs[0] or site.value(x)
        rowwise(ops.RowWise((x, *filter(None, op.outs[1:])), op.prologue), site)
    rounded = products.rounded(site, x, rows * x.width)
    for number, gemm in enumerate(op.gemms):
        y, beside = Columns(gemm.out, gemm.out.width), number > 0
        product = Product(y, Columns(x, x.width), rows, gemm.weight, gemm.up, gemm.epilogue)
        if "rows" in site.config:
            products.matmul(site, product, site.rows(gemm.out), beside=beside)
        else:
            own = {"PROLOGUE": bool(pieces), "stores": not beside}
            products.matvec(site, product, *pieces, rounded=rounded, beside=beside, **own)
    if op.route:
        _route(op.route, site, beside=all(gemm.out is not op.route.logits for gemm in op.gemms))


@LOWERINGS.register(HeadLinear)
def _head_linear(op: HeadLinear, site: ShaderSite) -> None:
    heads, rows = op.weight.shape[0], site.shape.rows_of(op.out)
    y, x = (Columns(value, value.width, op.passed, heads) for value in (op.out, op.x))
    product = Product(y, x, rows, op.weight)
    if "rows" in site.config:
        products.matmul(site, product, site.rows(op.out))
    else:
        products.matvec(site, product, rounded=products.rounded(site, op.x, rows * op.x.width))
    if op.passed:
        copy_columns(site, op.out, op.x, op.passed, heads=heads, beside=True)


@LOWERINGS.register(ops.TopKRouter)
def _route(op: ops.TopKRouter, site: ShaderSite, *, beside: bool = False) -> None:
    site.launch(
        "route",
        (site.shape.rows_of(op.logits),),
        site.subgroup,
        site.rows(op.logits),
        beside=beside,
        ids=op.out_ids,
        shares=op.out_weights,
        logits=op.logits,
        bias=op.bias,
        gains=op.gains,
        scale=float(op.scale),
        eps=float(op.eps),
        EXPERTS=op.logits.width,
        ACTIVE=op.out_ids.width,
        SIGMOID=op.score == "sigmoid",
    )
