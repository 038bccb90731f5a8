"""Turns an op into launches."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate
from typing import Any

from mag.errors import MagError
from mag.kernels import ops
from mag.kernels.cpu.attention import append, attend
from mag.kernels.cpu.builder import Builder
from mag.kernels.cpu.records import Record, array, pointer, record
from mag.kernels.weights import Weight


def launches(b: Builder) -> list[Record]:
    match op := b.op:
        case ops.Begin():
            tables = b.tables("plan sessions batch")
            return [record("Begin", rows=b.frame.shape.sessions, ahead=op.ahead, **tables)]
        case ops.Embed():
            tokens = {"tokens": op.ids} if op.ids else b.tables("tokens sessions")
            return [b.launch("Embed", **b.own("out scale"), table=b.matrix(op.table), **tokens)]
        case ops.Norm():
            return _prepare(b, op.x, [], op.scaling, op.out)[0]
        case ops.Activate():
            return [b.launch("Activate", **b.own("out x up activation"), width=op.out.width)]
        case ops.Softcap():
            return [b.launch("Softcap", **b.own("out x limit"), width=op.out.width)]
        case ops.Add():
            own = b.own("out residual x gate gain scaling scale")
            return [b.launch("Add", **own, width=op.out.width)]
        case ops.Join():
            return _join(b, op)
        case ops.Blend():
            own = b.own("out x base change taps groups")
            return [b.launch("Blend", **own, width=op.out.width)]
        case ops.Last():
            row = -1 if op.row is None else op.row
            return [b.launch("Last", **b.own("out x"), width=op.out.width, row=row)]
        case ops.Linear():
            return _linear(b, op) + (launches(replace(b, op=op.route)) if op.route else [])
        case ops.Route():
            return [_route(b, op)]
        case ops.Pick():
            return [b.launch("Pick", **b.own("out logits bonus among"), width=op.logits.width)]
        case ops.Experts():
            return _experts(b, op)
        case ops.Attention():
            return attend(b, op)
        case ops.Append():
            return [append(b, op)]
        case ops.Conv():
            return [_conv(b, op.out, op.x, op.filter, op.gate)]
        case ops.Delta():
            before, qkv = _recurrence(b, op.qkv, op.filter, op.key_dim, op.value_dim)
            own = b.own("out z alpha beta decay bias scaling")
            sizes = b.own("heads key_heads key_dim value_dim tiled")
            return [*before, b.launch("Delta", qkv=qkv, **own, **sizes, **b.state(op.decay))]
        case ops.Scan():
            before, xbc = _recurrence(b, op.xbc, op.filter, op.state_dim, op.head_dim)
            own = b.own("out z step decay bias skip heads groups state_dim head_dim")
            return [*before, b.launch("Scan", xbc=xbc, **own, **b.state(op.decay))]
        case ops.Sample():
            return [_sample(b, op)]
    raise TypeError(f"the CPU backend has no kernel for {type(op).__name__}")


def _join(b: Builder, op: ops.Join) -> list[Record]:
    places = accumulate((part.count for part in op.parts), initial=0)
    return [
        b.launch(
            "Copy",
            out=b.frame.values[op.out] + 4 * place,
            x=b.frame.values[part.x] + 4 * part.first,
            out_width=op.out.width,
            width=part.x.width,
            count=part.count,
        )
        for part, place in zip(op.parts, places, strict=False)
    ]


def _linear(b: Builder, op: ops.Linear) -> list[Record]:
    weights = [w for product in op.products for w in (product.weight, product.up) if w]
    before, inputs = _prepare(b, op.x, weights, op.scaling, op.out_scaled)
    products = [
        b.record(
            "Product",
            out=product.out,
            weight=b.matrix(product.weight),
            up=b.matrix(product.up),
            residual=product.residual,
            gate=product.gate,
            activation=product.activation,
            scale=product.scale,
        )
        for product in op.products
    ]
    listed = {"products": pointer(array(products)), "count": len(products)}
    return [*before, b.launch("Linear", tiling=b.tiling, **inputs, **listed)]


def _route(b: Builder, op: ops.Route) -> Record:
    return b.launch(
        "Route",
        **b.own("logits bias gains scale eps"),
        ids=op.out_ids,
        weights=op.out_weights,
        experts=op.logits.width,
        active=op.out_ids.width,
        sigmoid=op.score == "sigmoid",
    )


def _experts(b: Builder, op: ops.Experts) -> list[Record]:
    active, inner = op.ids.width, op.up.shape[1]
    before, inputs = _prepare(b, op.x, [w for w in (op.gate, op.up) if w])
    launch = b.launch(
        "Experts",
        **b.own("out ids weights residual scale activation"),
        **inputs,
        tiling=b.tiling,
        weight=b.matrix(op.gate or op.up),
        up=b.matrix(op.gate and op.up),
        down=b.matrix(op.down),
        experts=op.count,
        active=active,
        order=b.floats(active),
        hidden=b.floats(active * inner),
        hidden_blocks=b.blocks([op.down.layout], active * inner),
    )
    return [*before, launch]


def _prepare(
    b: Builder,
    x: ops.Value,
    weights: list[Weight],
    scaling: ops.Scaling | None = None,
    scaled: ops.Value | None = None,
) -> tuple[list[Record], dict[str, Any]]:
    """What readies `x` for products with `weights`, and where they then find it."""
    out = (scaled or b.floats(x.width)) if scaling else None
    blocks = b.blocks([weight.layout for weight in weights], x.width)
    launch = b.launch("Prepare", out=out, blocks=blocks, x=x, scaling=scaling, width=x.width)
    return [launch] if out or blocks else [], {"x": out or x, "blocks": blocks}


def _conv(
    b: Builder, out: ops.Value | int, x: ops.Value, filter: ops.Filter, gate: ops.Value | None
) -> Record:
    width, taps = filter.weight.shape
    own = {"weight": filter.weight, "bias": filter.bias, "activation": filter.activation}
    return b.launch(
        "Conv", out=out, x=x, gate=gate, width=width, taps=taps, **own, **b.state(filter)
    )


def _recurrence(
    b: Builder, x: ops.Value, filter: ops.Filter | None, depth: int, width: int
) -> tuple[list[Record], ops.Value | int]:
    """What readies `x` for heads whose state is `depth` x `width`, and where they find it."""
    if depth % 4 or width % b.isa.lanes:
        raise MagError(
            f"the CPU kernels cannot run recurrent heads of {depth} x {width}: "
            f"they take multiples of 4 x {b.isa.lanes}"
        )
    if filter is None:
        return [], x
    filtered = b.floats(x.width)
    return [_conv(b, filtered, x, filter, None)], filtered


def _sample(b: Builder, op: ops.Sample) -> Record:
    size = 4 * b.frame.shape.sessions * op.logits.width
    return b.launch(
        "Sample",
        **b.tables("plan tokens batch sessions seen bias masks drawn"),
        logits=op.logits,
        vocabulary=b.frame.tables.seen.shape[1],
        scores=b.frame.temporary(size),
        candidates=b.frame.temporary(size),
    )
