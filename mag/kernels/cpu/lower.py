"""Turns an op into the records of `c/launch.h`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mag.errors import MagError
from mag.kernels import ops
from mag.kernels.backend import Config, Frame
from mag.kernels.control import PAGE_TOKENS
from mag.kernels.cpu import packing
from mag.kernels.cpu.build import InstructionSet
from mag.kernels.cpu.records import Record, array, pointer, record
from mag.kernels.weights import KV_LAYOUTS, Layout, Weight

_GROUP, _BLOCK_BYTES = 32, 48  # of `Block` in c/rows.c
_SPLIT_TOKENS = 16  # steps up to this long may split attention over the context


@dataclass(frozen=True)
class Lowering:
    op: ops.Op
    frame: Frame
    config: Config
    isa: InstructionSet
    threads: int
    rounds: bool  # whether quantised weights and keys multiply activations rounded to 8 bits

    def launches(self) -> list[Record]:
        op, tables = self.op, self.frame.tables
        match op:
            case ops.Begin():
                steering = self._tables("plan", "sessions", "batch")
                return [record("Begin", rows=self.frame.shape.sessions, ahead=op.ahead, **steering)]
            case ops.Embed():
                table, tokens = self._matrix(op.table), self._tables("tokens", "sessions")
                return [self._launch("Embed", out=op.out, table=table, scale=op.scale, **tokens)]
            case ops.Norm():
                return self._prepare(op.x, [], op.scaling, op.out)[0]
            case ops.Activate():
                return [
                    self._launch("Swiglu", **self._own("out up"), gate=op.x, width=op.out.width)
                ]
            case ops.Add():
                own = self._own("out residual x gate scale")
                return [self._launch("Add", **own, width=op.out.width)]
            case ops.Last():
                return [self._launch("Last", **self._own("out x"), width=op.out.width)]
            case ops.Linear():
                return self._linear(op)
            case ops.Route():
                values = {"ids": op.out_ids, "weights": op.out_weights, "logits": op.logits}
                sizes = {"experts": op.logits.width, "active": op.out_ids.width}
                return [self._launch("Route", **values, **sizes)]
            case ops.Experts():
                return self._experts(op)
            case ops.Attention():
                return self._attention(op)
            case ops.Conv():
                return [self._conv(op.out, op.x, op.filter)]
            case ops.Delta():
                return self._delta(op)
            case ops.Sample():
                size = 4 * self.frame.shape.sessions * op.logits.width
                launch = self._launch(
                    "Sample",
                    logits=op.logits,
                    vocabulary=tables.seen.shape[1],
                    scores=self.frame.temporary(size),
                    candidates=self.frame.temporary(size),
                    **self._tables("plan", "tokens", "batch", "sessions"),
                    **self._tables("seen", "bias", "masks", "drawn"),
                )
                return [launch]
        raise TypeError(f"the CPU backend has no kernel for {type(op).__name__}")

    def _linear(self, op: ops.Linear) -> list[Record]:
        weights = [w for product in op.products for w in (product.weight, product.up) if w]
        before, inputs = self._prepare(op.x, weights, op.scaling, op.out_scaled)
        products = [
            self._record(
                "Product",
                out=product.out,
                weight=self._matrix(product.weight),
                up=self._matrix(product.up) if product.up else None,
                residual=product.residual,
                gate=product.gate,
                scale=product.scale,
            )
            for product in op.products
        ]
        listed = {"products": pointer(array(products)), "count": len(products)}
        return [*before, self._launch("Linear", tiling=self._tiling, **inputs, **listed)]

    def _experts(self, op: ops.Experts) -> list[Record]:
        experts, inner, _ = op.gate.shape
        choices = self._row_count * op.ids.width
        before, inputs = self._prepare(op.x, [op.gate, op.up])
        launch = self._launch(
            "Experts",
            **self._own("out ids weights residual scale"),
            **inputs,
            tiling=self._tiling,
            gate=self._matrix(op.gate),
            up=self._matrix(op.up),
            down=self._matrix(op.down),
            experts=experts,
            active=op.ids.width,
            order=self.frame.temporary(4 * choices),
            hidden=self.frame.temporary(4 * choices * inner),
            hidden_blocks=self._blocks([op.down.layout], choices * inner),
        )
        return [*before, launch]

    def _prepare(
        self,
        x: ops.Value,
        weights: list[Weight],
        scaling: ops.Scaling | None = None,
        scaled: ops.Value | int | None = None,
    ) -> tuple[list[Record], dict[str, Any]]:
        """What readies `x` for products with `weights`, and where they then find it."""
        size = self._row_count * x.width
        if scaling and not scaled:
            scaled = self.frame.temporary(4 * size)
        blocks = self._blocks([weight.layout for weight in weights], size)
        out = scaled if scaling else None
        launch = self._launch(
            "Prepare", out=out, blocks=blocks, x=x, scaling=scaling, width=x.width
        )
        return [launch] if out or blocks else [], {"x": out or x, "blocks": blocks}

    def _attention(self, op: ops.Attention) -> list[Record]:
        frame, dim = self.frame, op.head_dim
        keys, values = KV_LAYOUTS[frame.kv]
        key_bytes, value_bytes = packing.head_bytes(op.store, frame.kv)
        pages = record(
            "Pages",
            data=frame.pages[op.store],
            table=frame.tables.pages.data_ptr(),
            table_width=frame.tables.pages.shape[1],
            page_bytes=frame.page_bytes,
            heads=op.kv_heads,
            dim=dim,
            keys=packing.matrix(keys, (PAGE_TOKENS, dim), self.isa.panel, None, self.rounds),
            value_bits=values.bits,
            key_bytes=key_bytes,
            value_bytes=value_bytes,
        )
        rows = frame.shape.rows
        shared = {
            "pages": pages,
            "heads": op.heads,
            "queries": frame.temporary(4 * rows * op.q.width),
            "blocks": self._blocks([keys], rows * op.q.width),
        }
        append = self._launch(
            "Append",
            **shared,
            **self._own("q k v frequencies q_scaling k_scaling"),
            keys=frame.temporary(4 * rows * op.k.width),
            pairs=op.frequencies.size,
        )
        splits, partial = 1, None
        if frame.shape.tokens <= _SPLIT_TOKENS:
            splits = -(-self.threads * self.config["pieces"] // op.kv_heads)
            partial = frame.temporary(4 * rows * op.heads * splits * (dim + 2))
        own = self._own("out gate scale")
        attend = self._launch(
            "Attend", **shared, **own, tiling=self._tiling, splits=splits, partial=partial
        )
        return [append, attend]

    def _conv(self, out: ops.Value | int, x: ops.Value, filter: ops.Filter) -> Record:
        width, taps = filter.weight.shape
        state = self._state(filter)
        return self._launch(
            "Conv", out=out, x=x, weight=filter.weight, width=width, taps=taps, **state
        )

    def _delta(self, op: ops.Delta) -> list[Record]:
        if op.key_dim % 4 or op.value_dim % self.isa.lanes:
            raise MagError(
                f"the CPU kernels cannot run delta-rule heads of {op.key_dim} x {op.value_dim}: "
                f"they take multiples of 4 x {self.isa.lanes}"
            )
        before: list[Record] = []
        qkv: ops.Value | int = op.qkv
        if op.filter:
            qkv = self.frame.temporary(4 * self._row_count * op.qkv.width)
            before.append(self._conv(qkv, op.qkv, op.filter))
        own = self._own("out z alpha beta decay bias scaling")
        sizes = self._own("heads key_heads key_dim value_dim tiled")
        return [*before, self._launch("Delta", qkv=qkv, **own, **sizes, **self._state(op.decay))]

    @property
    def _row_count(self) -> int:
        return self.frame.shape.rows_of((self.op.outputs or self.op.inputs)[0])

    @property
    def _tiling(self) -> Record:
        return record("Tiling", **self.config)

    def _launch(self, kind: str, /, **fields: Any) -> Record:
        shape = self.frame.shape
        rows = record(
            "Rows",
            batch=self.frame.tables.batch.data_ptr(),
            sessions=shape.sessions,
            tokens=shape.tokens,
            per_session=self._row_count < shape.rows,
            tentative=shape.tentative,
        )
        return self._record(kind, rows=rows, **fields)

    def _record(self, kind: str, /, **fields: Any) -> Record:
        return record(kind, **{k: self._field(v) for k, v in fields.items() if v is not None})

    def _field(self, item: Any) -> Any:
        match item:
            case ops.Value():
                return self.frame.values[item]
            case Weight():
                return self.frame.weights[item].data_ptr()
            case ops.Scaling(weight, eps):
                return self._record("Scaling", weight=weight, width=weight.size, eps=eps)
        return item

    def _own(self, names: str) -> dict[str, Any]:
        """Fields that have the same name in the op and in its record."""
        return {name: getattr(self.op, name) for name in names.split()}

    def _tables(self, *names: str) -> dict[str, int]:
        return {name: getattr(self.frame.tables, name).data_ptr() for name in names}

    def _state(self, owner: Weight | ops.Filter) -> dict[str, int]:
        return {"state": self.frame.states[owner], "state_floats": self.frame.state_bytes // 4}

    def _matrix(self, weight: Weight) -> Record:
        address = self.frame.weights[weight].data_ptr()
        return packing.matrix(weight.layout, weight.shape, self.isa.panel, address, self.rounds)

    def _blocks(self, layouts: list[Layout], size: int) -> int | None:
        """Room for `size` rounded activations, if a matrix of any of `layouts` wants them."""
        if self.rounds and any(layout.quantised for layout in layouts):
            return self.frame.temporary(size // _GROUP * _BLOCK_BYTES)
        return None
