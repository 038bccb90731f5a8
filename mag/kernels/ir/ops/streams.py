"""Hyper-connections: a residual stream that is several streams, side by side in one value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import last_row, wide
from mag.kernels.ir.ops.norm import RMSNorm, normed, random_norm


@dataclass(frozen=True, eq=False)
class MixStreams(Op):
    """The mean of the streams: what a layer reads."""

    out: Value
    streams: Value

    tag = "mix-streams"
    independent_rows = True

    @classmethod
    def of(cls, streams: Value, count: int) -> Self:
        return cls(Value(streams.width // count, "half", streams.per_session), streams)

    @property
    def count(self) -> int:
        return self.streams.width // self.out.width

    def reference(self, s: ReferenceState, v: Values) -> Values:
        return {self.out: v[self.streams].unflatten(-1, (self.count, -1)).mean(-2)}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {
            "mix-streams": Case(cls.of(Value(4 * 1056), 4)),
            "mix-streams-last": Case(cls.of(last_row(3 * 96), 3)),
        }


@dataclass(frozen=True, eq=False)
class AddToStreams(Op):
    """Each stream plus its share of `x`: what a layer writes. `out_normed` is that after `norm`."""

    out: Value
    streams: Value
    x: Value
    shares: Value  # one for each stream
    norm: RMSNorm | None = None  # whose runs are the streams
    out_normed: Value | None = None

    tag = "add-to-streams"
    independent_rows = True

    @classmethod
    def of(cls, streams: Value, x: Value, shares: Value, norm: RMSNorm | None = None) -> Self:
        return cls(
            streams.like(wide=True), streams, x, shares, norm, streams.like() if norm else None
        )

    def reference(self, s: ReferenceState, v: Values) -> Values:
        out = v[self.streams] + (v[self.shares][:, :, None] * v[self.x][:, None]).flatten(1)
        if not self.out_normed:
            return {self.out: out}
        return {self.out: out, self.out_normed: normed(s, out, self.norm)}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        norm = random_norm(4 * 160, group=160)
        return {
            "add-to-streams": Case(cls.of(wide(3 * 96), wide(96), wide(3))),
            "add-to-streams-normed": Case(cls.of(wide(4 * 160), Value(160), wide(4), norm)),
        }
