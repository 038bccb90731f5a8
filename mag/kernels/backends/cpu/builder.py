"""Makes the records of `c/launch.h` for one op, from its values, weights and parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mag.kernels.backends.cpu import packing
from mag.kernels.backends.cpu.build import FUNCTIONS, InstructionSet
from mag.kernels.backends.cpu.records import Record, array, integers, pointer, record
from mag.kernels.ir import ops
from mag.kernels.ir.weights import Layout, Weight
from mag.kernels.memory.frame import StepFrame
from mag.kernels.runtime.step import Config

_GROUP = 32  # activations to a `Block` of c/rows.c


@dataclass(frozen=True)
class Builder:
    """The maker of one op's launch records."""

    op: ops.Op
    frame: StepFrame
    config: Config
    isa: InstructionSet
    threads: int
    rounds: bool  # whether quantised weights and keys multiply activations rounded to 8 bits

    @property
    def rows(self) -> int:
        return self.frame.shape.rows_of((self.op.outputs or self.op.inputs)[0])

    @property
    def tiling(self) -> Record:
        return record("Tiling", **self.config)

    def launch(self, kind: str, /, **fields: Any) -> Record:
        """A record that begins with the op's `Rows`."""
        shape = self.frame.shape
        rows = record(
            "Rows",
            batch=self.frame.tables.batch.data_ptr(),
            sessions=shape.sessions,
            tokens=shape.tokens,
            per_session=self.rows < shape.rows,
            verify=shape.verify,
            packed=shape.packed,
        )
        return self.record(kind, rows=rows, **fields)

    def record(self, kind: str, /, **fields: Any) -> Record:
        return record(kind, **{k: self._field(v) for k, v in fields.items() if v is not None})

    def own(self, names: str) -> dict[str, Any]:
        """Fields that have the same name in the op and in its record."""
        return {name: getattr(self.op, name) for name in names.split()}

    def tables(self, names: str) -> dict[str, int]:
        return {name: getattr(self.frame.tables, name).data_ptr() for name in names.split()}

    def state(self, owner: Weight | ops.CausalConv1d) -> dict[str, int]:
        return {"state": self.frame.states[owner], "state_floats": self.frame.state_bytes // 4}

    def matrix(self, weight: Weight | None) -> Record | None:
        if weight is None:
            return None
        address = self.frame.weights[weight].data_ptr()
        return packing.matrix(weight.layout, weight.shape, self.isa.panel, address, self.rounds)

    def formula(self, formula: ops.Formula) -> Record:
        return formula_record(formula, self._field)

    def floats(self, width: int) -> int:
        """Temporary room for so many numbers to a row."""
        return self.frame.temporary(4 * self.rows * width)

    def blocks(self, layouts: list[Layout], width: int) -> int | None:
        """Likewise for rounded activations, if a matrix of any of `layouts` wants them."""
        if self.rounds and any(layout.quantised for layout in layouts):
            return self.frame.temporary(self.rows * width // _GROUP * self.isa.block_bytes)
        return None

    def _field(self, item: Any) -> Any:
        match item:
            case ops.Value():
                return self.frame.values[item]
            case Weight():
                return self.frame.weights[item].data_ptr()
            case ops.RMSNorm(weight, eps):
                return self.record(
                    "RMSNorm", weight=weight, width=weight.size, run=item.run, eps=eps
                )
        return item


def formula_record(formula: ops.Formula, address_of: Callable[[Any], int]) -> Record:
    """`address_of` finds its weights and values."""
    code, operands = formula.code, (*formula.weights, *formula.values)
    registers = [
        record(
            "Register",
            data=address_of(operand),
            row_stride=operand.width if isinstance(operand, ops.Value) else 0,
            period=period,
            uniform=period == 1,
        )
        for operand, period in zip(operands, code.weight_periods + code.value_periods, strict=True)
    ]
    number = FUNCTIONS.index("number")
    registers += [record("Register", function=number, number=n, uniform=1) for n in code.numbers]
    for function, first, second in code.instructions:
        uniform = all(at >= 2 and registers[at - 2].uniform for at in (first, second))
        own = {"function": FUNCTIONS.index(function), "first": first, "second": second}
        registers.append(record("Register", uniform=uniform or function == "mean", **own))
    return record(
        "Formula",
        registers=pointer(array(registers)) if registers else None,
        results=integers(code.results),
        count=2 + len(registers),
        result_count=len(code.results),
        run=code.run,
    )
