"""The ops that models are written in. `reference.py` defines what each computes.

A step is sessions x q tokens, and a value has a row for each. Fields marked "fused" are filled
only by `fusion.py`; a backend runs an op with or without them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from mag.kernels.weights import Weight

T = TypeVar("T")
CONV_RING = 4  # inputs that a convolution keeps: position p is in row p % CONV_RING


@dataclass(frozen=True, eq=False)
class Value:
    """An activation [rows, width]. A backend may hold a `half` in 16 bits; an `index` is int32."""

    width: int
    kind: Literal["half", "float", "index"] = "half"
    per_session: bool = False  # one row a session, for its last token


@dataclass(frozen=True)
class Scaling:
    """RMS normalisation over runs as long as `weight`, then times `weight`."""

    weight: Weight
    eps: float


@dataclass(frozen=True)
class Filter:
    """A causal depthwise convolution followed by SiLU. Its state is float32 [CONV_RING, width]."""

    weight: Weight  # float32 [width, taps], oldest tap first; taps <= CONV_RING


@dataclass(frozen=True, eq=False)
class Op:
    """Fields named `out...` are written; every other `Value` is read."""

    def find(self, kind: type[T]) -> list[T]:
        """Everything of one type in this op's fields, however deeply it is held."""
        return [item for _, item in self._contents if isinstance(item, kind)]

    @cached_property
    def outputs(self) -> list[Value]:
        return [v for name, v in self._contents if isinstance(v, Value) and name.startswith("out")]

    @cached_property
    def inputs(self) -> list[Value]:
        return [value for value in self.find(Value) if value not in self.outputs]

    @cached_property
    def description(self) -> str:
        """Its shapes, layouts and options. Ops that read alike run the same code."""
        return _describe(self)

    @cached_property
    def _contents(self) -> list[tuple[str, object]]:
        return list(_walk(self))


@dataclass(frozen=True, eq=False)
class Begin(Op):
    """Opens a step: fills the `batch` table from the `plan` and `sessions` tables."""


@dataclass(frozen=True, eq=False)
class Embed(Op):
    out: Value
    table: Weight
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Norm(Op):
    out: Value
    x: Value
    scaling: Scaling


@dataclass(frozen=True, eq=False)
class Swiglu(Op):
    """silu(gate) * up"""

    out: Value
    gate: Value
    up: Value


@dataclass(frozen=True, eq=False)
class Add(Op):
    """residual + x * scale * sigmoid(gate), where `gate` has width 1."""

    out: Value
    residual: Value
    x: Value
    scale: float = 1.0
    gate: Value | None = None


@dataclass(frozen=True)
class Product:
    """y = weight @ x; y = silu(y) * (up @ x); out = residual + y * scale * sigmoid(gate)"""

    out: Value
    weight: Weight
    scale: float = 1.0
    up: Weight | None = None  # fused; its layout may differ from `weight`'s
    residual: Value | None = None  # fused
    gate: Value | None = None  # fused


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """Products of one input."""

    x: Value
    products: tuple[Product, ...]  # several when fused
    scaling: Scaling | None = None  # fused: applied to x first
    out_scaled: Value | None = None  # fused: where another op also reads the scaled x


@dataclass(frozen=True, eq=False)
class Route(Op):
    """The largest logits, best first (the lower index wins a tie), and the softmax over them."""

    out_ids: Value
    out_weights: Value
    logits: Value


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """residual + scale * sum over the routed experts of weight * down(silu(gate x) * up x)"""

    out: Value
    x: Value
    ids: Value
    weights: Value
    gate: Weight
    up: Weight
    down: Weight
    scale: float = 1.0  # fused
    residual: Value | None = None  # fused


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Normalise and rotate q and k, append k and v to the pages, attend, times sigmoid(gate).

    Rotation pairs (i, i + n) for the n `frequencies`; the rest of a head is left alone. Every
    key and value is read back as stored, the step's own too, so chunking changes no result.
    """

    out: Value
    q: Value
    k: Value
    v: Value
    head_dim: int  # a multiple of 32
    scale: float
    frequencies: Weight  # float32 [n], radians per position
    q_scaling: Scaling | None = None
    k_scaling: Scaling | None = None
    gate: Value | None = None

    @property
    def heads(self) -> int:
        return self.q.width // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_dim


@dataclass(frozen=True, eq=False)
class Conv(Op):
    out: Value
    x: Value
    filter: Filter


@dataclass(frozen=True, eq=False)
class Delta(Op):
    """The gated delta rule, then `scaling` on each head, times silu(z).

    Its state is float32, heads x key_dim x value_dim in an order of the backend's choosing.
    At position 0 it counts as zero, whatever it holds, as do a filter's inputs before then.
    """

    out: Value
    qkv: Value  # [queries, keys, values]
    z: Value
    alpha: Value  # log decay = decay * softplus(alpha + bias), for each value head
    beta: Value  # write strength = sigmoid(beta)
    decay: Weight  # float32 [heads], negative
    bias: Weight  # float32 [heads]
    scaling: Scaling
    key_heads: int
    tiled: bool  # value head h reads key head h % key_heads, else h // (heads / key_heads)
    filter: Filter | None = None  # fused: applied to qkv first

    @property
    def heads(self) -> int:
        return self.alpha.width

    @property
    def value_dim(self) -> int:
        return self.z.width // self.heads

    @property
    def key_dim(self) -> int:
        return (self.qkv.width - self.z.width) // (2 * self.key_heads)


@dataclass(frozen=True, eq=False)
class Last(Op):
    """The row of each session's last token."""

    out: Value
    x: Value


@dataclass(frozen=True, eq=False)
class Sample(Op):
    """Closes a step: draws each session's next token and commits its length. See `control.py`."""

    logits: Value


def substitute(item: T, values: dict[Value, Value]) -> T:
    """A copy of an op, or a part of one, with some values exchanged for others."""
    result: Any = item
    if isinstance(item, Value):
        result = values.get(item, item)
    elif isinstance(item, tuple):
        result = tuple(substitute(part, values) for part in item)
    elif isinstance(item, Op | Product):
        changes = {f.name: substitute(getattr(item, f.name), values) for f in fields(item)}
        result = replace(item, **changes)
    return result  # type: ignore[no-any-return]


def _describe(item: object) -> str:
    if isinstance(item, Value):
        return f"{item.kind[0]}{item.width}{'s' * item.per_session}"
    if isinstance(item, Weight):
        return f"{item.layout.name}[{'x'.join(map(str, item.shape))}]"
    if isinstance(item, tuple):
        return "+".join(map(_describe, item))
    if is_dataclass(item):
        parts = ((f.name, getattr(item, f.name)) for f in fields(item))
        shown = (f"{n}={_describe(p)}" for n, p in parts if not isinstance(p, float | None))
        return f"{type(item).__name__}({' '.join(shown)})"
    return str(item)


def _walk(item: object, name: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(item, Value | Weight | Filter | Scaling):
        yield name, item
    if isinstance(item, tuple):
        for part in item:
            yield from _walk(part, name)
    elif isinstance(item, Op | Product | Scaling | Filter):
        for field in fields(item):
            yield from _walk(getattr(item, field.name), field.name)
