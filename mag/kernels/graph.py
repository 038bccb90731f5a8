"""Tracing: a model calls a `Tracer`, which records a flat list of ops."""

from __future__ import annotations

from dataclasses import dataclass

from mag.kernels import ops
from mag.kernels.ops import Op, Scaling, Value
from mag.kernels.weights import Weight


@dataclass(frozen=True)
class Shape:
    """A step's size: `sessions` x `tokens` rows, of which the `batch` table says which are real."""

    sessions: int
    tokens: int
    every_token: bool = False  # logits for all rows, not just each session's last

    @property
    def rows(self) -> int:
        return self.sessions * self.tokens

    def rows_of(self, value: Value) -> int:
        return self.sessions if value.per_session and not self.every_token else self.rows


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    logits: Value

    @property
    def vocabulary(self) -> int:
        return self.logits.width

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for op in self.ops for weight in op.find(Weight)))

    @property
    def recurrent(self) -> bool:
        return any(isinstance(op, ops.Conv | ops.Delta) for op in self.ops)


class Tracer:
    """Each method records one op from `ops.py` and returns its result."""

    def __init__(self) -> None:
        self._ops: list[Op] = []

    def embed(self, table: Weight, scale: float = 1.0) -> Value:
        return self._record(ops.Embed(Value(table.shape[1], "float"), table, scale))

    def rms_norm(self, x: Value, scaling: Scaling) -> Value:
        return self._record(ops.Norm(_like(x), x, scaling))

    def linear(self, x: Value, weight: Weight, *, scale: float = 1.0, wide: bool = False) -> Value:
        """`wide` keeps the result in float32, as logits and gates need."""
        out = Value(weight.shape[0], "float" if wide else "half", x.per_session)
        return self._record(ops.Linear(x, (ops.Product(out, weight, scale),)))

    def swiglu(self, gate: Value, up: Value) -> Value:
        return self._record(ops.Swiglu(_like(gate), gate, up))

    def add(
        self, residual: Value, x: Value, *, scale: float = 1.0, gate: Value | None = None
    ) -> Value:
        out = Value(residual.width, "float", residual.per_session)
        return self._record(ops.Add(out, residual, x, scale, gate))

    def experts(
        self, x: Value, logits: Value, active: int, gate: Weight, up: Weight, down: Weight
    ) -> Value:
        ids, weights = Value(active, "index"), Value(active, "float")
        self._record(ops.Route(ids, weights, logits))
        return self._record(ops.Experts(Value(x.width, "float"), x, ids, weights, gate, up, down))

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        *,
        head_dim: int,
        scale: float,
        frequencies: Weight,
        q_scaling: Scaling | None = None,
        k_scaling: Scaling | None = None,
        gate: Value | None = None,
    ) -> Value:
        out = _like(q)
        return self._record(
            ops.Attention(out, q, k, v, head_dim, scale, frequencies, q_scaling, k_scaling, gate)
        )

    def conv(self, x: Value, weight: Weight) -> Value:
        return self._record(ops.Conv(_like(x), x, ops.Filter(weight)))

    def delta(
        self,
        qkv: Value,
        z: Value,
        alpha: Value,
        beta: Value,
        *,
        decay: Weight,
        bias: Weight,
        scaling: Scaling,
        key_heads: int,
        tiled: bool,
    ) -> Value:
        return self._record(
            ops.Delta(_like(z), qkv, z, alpha, beta, decay, bias, scaling, key_heads, tiled)
        )

    def finish(self, x: Value, scaling: Scaling, head: Weight, scale: float = 1.0) -> Graph:
        """Add the final norm and the head, for each session's last token."""
        last = self._record(ops.Last(Value(x.width, x.kind, per_session=True), x))
        logits = self.linear(self.rms_norm(last, scaling), head, scale=scale, wide=True)
        return Graph(tuple(self._ops), logits)

    def _record(self, op: Op) -> Value:
        self._ops.append(op)
        return op.outputs[0]


def _like(x: Value) -> Value:
    return Value(x.width, "half", x.per_session)
