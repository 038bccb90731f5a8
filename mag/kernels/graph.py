"""Tracing: a model calls a `Tracer`, which records a flat list of ops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from mag.kernels import ops
from mag.kernels.ops import Activation, Op, Scaling, Store, Value
from mag.kernels.weights import Weight


@dataclass(frozen=True)
class Shape:
    """A step's size: `sessions` x `tokens` rows, of which the `batch` table says which are real."""

    sessions: int
    tokens: int
    every_token: bool = False  # logits for all rows, not just each session's last
    tentative: bool = False  # recurrent ops write no state; see `control.py`

    @property
    def rows(self) -> int:
        return self.sessions * self.tokens

    def rows_of(self, value: Value) -> int:
        return self.sessions if value.per_session and not self.every_token else self.rows


@dataclass(frozen=True)
class Landmarks:
    """What a learned drafter takes from its target."""

    embedding: ops.Embed
    streams: tuple[Value, ...]  # the residual stream before each layer, and after the last
    scaling: Scaling  # the final norm
    head: Weight


@dataclass(frozen=True, eq=False)
class Draft:
    """A tentative step in which a learned drafter guesses tokens, over its target's stores."""

    ops: tuple[Op, ...]
    tokens: tuple[int, ...]  # each session's, starting with `control.PREVIOUS`
    picks: tuple[Value, ...]  # the guesses in order: one from a value by session, else one a row
    first_row: int = 0  # of those that hold a guess
    passes: int = 1  # through the drafter's layers

    @property
    def length(self) -> int:
        rows = len(self.tokens) - self.first_row
        return sum(1 if pick.per_session else rows for pick in self.picks)

    @property
    def reach(self) -> int:
        """How many positions past a session's end it may write."""
        return len(self.tokens) + max(
            (op.ahead for op in self.ops if type(op) is ops.Begin), default=0
        )


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    logits: Value
    landmarks: Landmarks | None = None
    drafts: tuple[Draft, ...] = ()  # from short to long

    @property
    def vocabulary(self) -> int:
        return self.logits.width

    @property
    def weights(self) -> list[Weight]:
        every = (*self.ops, *(op for draft in self.drafts for op in draft.ops))
        return list(dict.fromkeys(weight for op in every for weight in op.find(Weight)))

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def recurrent(self) -> bool:
        """Whether a session has state that cannot be rewound, as a sliding window also is."""
        windows = any(store.window for store in self.stores)
        return windows or any(isinstance(op, ops.Recurrent) for op in self.ops)

    @property
    def stores(self) -> list[Store]:
        return list(dict.fromkeys(store for op in self.ops for store in op.find(Store)))


class Tracer:
    """Each method records one op from `ops.py` and returns its result."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._streams: list[Value] = []

    def embed(self, table: Weight, scale: float = 1.0, ids: Value | None = None) -> Value:
        out = Value(table.shape[1], "float", bool(ids and ids.per_session))
        return self._record(ops.Embed(out, table, scale, ids))

    def layer_input(self, x: Value) -> None:
        """Note the residual stream at the start of each layer, for `Landmarks`."""
        self._streams.append(x)

    def rms_norm(self, x: Value, scaling: Scaling, *, wide: bool = False) -> Value:
        return self._record(ops.Norm(_like(x, wide=wide), x, scaling))

    def linear(self, x: Value, weight: Weight, *, scale: float = 1.0, wide: bool = False) -> Value:
        """`wide` keeps the result in float32, as logits and gates need."""
        out = Value(weight.shape[0], "float" if wide else "half", x.per_session)
        self.ops.append(ops.Linear(x, (ops.Product(out, weight, scale),)))
        return out

    def activate(self, x: Value, activation: Activation, up: Value | None = None) -> Value:
        return self._record(ops.Activate(_like(x), x, activation, up))

    def add(
        self,
        residual: Value,
        x: Value,
        *,
        scale: float = 1.0,
        gate: Value | None = None,
        gain: Weight | None = None,
    ) -> Value:
        return self._record(ops.Add(_like(residual, wide=True), residual, x, scale, gate, gain))

    def columns(self, x: Value, first: int, count: int) -> Value:
        out = Value(count, "half", x.per_session)
        return self._record(ops.Join(out, (ops.Columns(x, first, count),)))

    def join(self, *values: Value, wide: bool = False) -> Value:
        width, per_session = sum(x.width for x in values), values[0].per_session
        out = Value(width, "float" if wide else "half", per_session)
        return self._record(ops.Join(out, tuple(ops.Columns(x, 0, x.width) for x in values)))

    def route(self, logits: Value, active: int, **options: Any) -> tuple[Value, Value]:
        """The experts' ids and weights. `options` are fields of `Route`."""
        ids, weights = Value(active, "index"), Value(active, "float")
        self.ops.append(ops.Route(ids, weights, logits, **options))
        return ids, weights

    def experts(
        self,
        x: Value,
        routing: tuple[Value, Value],
        gate: Weight | None,
        up: Weight,
        down: Weight,
        activation: Activation = "silu",
    ) -> Value:
        out = _like(x, wide=True)
        return self._record(ops.Experts(out, x, *routing, gate, up, down, activation=activation))

    def attention(
        self,
        q: Value,
        k: Value | None,
        v: Value | None,
        *,
        store: Store,
        scale: float,
        frequencies: Weight | None,
        q_scaling: Scaling | None = None,
        k_scaling: Scaling | None = None,
        gate: Value | None = None,
        sight: Literal["own", "step", "past"] = "own",
    ) -> Value:
        options = frequencies, q_scaling, k_scaling, gate, sight
        return self._record(ops.Attention(_like(q), q, k, v, store, scale, *options))

    def append(
        self,
        k: Value,
        v: Value,
        *,
        store: Store,
        frequencies: Weight | None,
        k_scaling: Scaling | None = None,
    ) -> None:
        self.ops.append(ops.Append(k, v, store, frequencies, k_scaling))

    def conv(self, x: Value, filter: ops.Filter, gate: Value | None = None) -> Value:
        return self._record(ops.Conv(_like(x), x, filter, gate))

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

    def scan(
        self,
        xbc: Value,
        z: Value,
        step: Value,
        *,
        decay: Weight,
        bias: Weight,
        skip: Weight,
        groups: int,
    ) -> Value:
        return self._record(ops.Scan(_like(z, wide=True), xbc, z, step, decay, bias, skip, groups))

    def blend(self, x: Value, base: Weight, change: Value) -> Value:
        return self._record(ops.Blend(Value(x.width, x.kind), x, base, change))

    def begin(self, ahead: int) -> None:
        self.ops.append(ops.Begin(ahead))

    def row(self, x: Value, row: int | None = None) -> Value:
        return self._record(ops.Last(Value(x.width, x.kind, per_session=True), x, row))

    def pick(self, logits: Value, bonus: Value | None = None, among: int = 0) -> Value:
        return self._record(ops.Pick(Value(1, "index", logits.per_session), logits, bonus, among))

    def finish(
        self, x: Value, scaling: Scaling, head: Weight, scale: float = 1.0, softcap: float = 0.0
    ) -> Graph:
        """Add the final norm and the head, for each session's last token."""
        logits = self.linear(self.rms_norm(self.row(x), scaling), head, scale=scale, wide=True)
        if softcap:
            logits = self._record(ops.Softcap(_like(logits, wide=True), logits, softcap))
        embedding = next(op for op in self.ops if isinstance(op, ops.Embed))
        landmarks = Landmarks(embedding, (*self._streams, x), scaling, head)
        return Graph(tuple(self.ops), logits, landmarks)

    def _record(self, op: Op) -> Value:
        self.ops.append(op)
        out: Value = vars(op)["out"]  # `op.outputs` would walk every field, and double the time
        return out


def _like(x: Value, *, wide: bool = False) -> Value:
    return Value(x.width, "float" if wide else "half", x.per_session)
