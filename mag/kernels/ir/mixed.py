"""A mixed step: several sessions' prefill chunks and a decode or verify step, in one pass.

Its values hold the decoding sessions' rows, and then the chunks' rows end to end. An op whose rows
are independent runs once over all of them, so weights are read once. Any other runs for each of
the two segments. The chunks' logits come first, one row each, and then the decoding sessions'.

The tables have MIXED_CHUNKS rows for chunks, and then the decoding sessions' rows. Two more rows
count the real rows of the values, and of the logits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mag.kernels.ir.control import MIXED_CHUNKS
from mag.kernels.ir.ops import GatherRow, Op, Value, substitute
from mag.kernels.ir.ops.base import Shape


class Segment(NamedTuple):
    """A part of a step, which kernels take for a step of its own."""

    shape: Shape
    first: int = 0  # of its rows in the tables
    skipped: int = 0  # rows of each value that has one a session, and samples
    attends: bool = True  # False where the rows are not those of sessions


@dataclass(frozen=True)
class MixedShape:
    """A mixed step's size."""

    tokens: int  # rows in all
    decode: Shape  # with `every_token`

    @property
    def sessions(self) -> int:
        return MIXED_CHUNKS + self.decode.sessions

    @property
    def verify(self) -> bool:
        return self.decode.verify

    @property
    def chunks(self) -> Shape:
        return Shape(MIXED_CHUNKS, self.tokens, packed=True)

    def rows_of(self, value: Value) -> int:
        return MIXED_CHUNKS + self.decode.rows if value.per_session else self.tokens

    def first_sample(self, row: int) -> int:
        """As of a `Shape`."""
        return min(row, MIXED_CHUNKS) + self.decode.first_sample(max(row - MIXED_CHUNKS, 0))

    def segments(self, op: Op) -> list[Segment]:
        """Those that the op runs for, in order. Chunks overwrite the decoding rows' padding."""
        values = op.outputs or op.inputs
        if not values:
            return [Segment(Shape(self.sessions + 2, 1), attends=False)]
        if not runs_once(op):
            return [Segment(self.decode, MIXED_CHUNKS, MIXED_CHUNKS), Segment(self.chunks)]
        logits = values[0].per_session
        whole = Shape(1, self.rows_of(values[0]), every_token=logits)
        return [Segment(whole, self.sessions + logits, attends=False)]


StepShape = Shape | MixedShape


def runs_once(op: Op) -> bool:
    """An op that reads the token tables must know each row's session."""
    return op.independent_rows and not op.on_main_device


def with_commits(steps: Sequence[Op]) -> tuple[list[Op], list[Op]]:
    """A mixed verify step's ops, and the recurrent ones that run again after sampling.

    Those read copies of the decoding rows, or every layer's inputs would be held for all rows.
    """
    forward: list[Op] = []
    commits: list[Op] = []
    for op in steps:
        forward.append(op)
        if op.recurrent:
            copies = {value: replace(value, per_session=True) for value in op.find(Value)}
            forward += [GatherRow(copies[value], value) for value in op.inputs]
            commits.append(substitute(op, copies))
    return forward, commits
