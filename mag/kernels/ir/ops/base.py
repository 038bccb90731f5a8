"""What every op answers, and how ops are searched, copied and described."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

from mag.kernels.ir.weights import KvType, RowTable, Weight

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
Values: TypeAlias = "dict[Value, torch.Tensor]"  # in a reference, each is [tokens, width]


@dataclass(frozen=True, eq=False)
class Value:
    """An activation [rows, width]. A backend may hold a `half` in 16 bits; an `index` is int32."""

    width: int
    kind: Literal["half", "float", "index"] = "half"
    per_session: bool = False  # one row a session, not one a token

    def like(self, *, wide: bool = False) -> Value:
        """A new value with the same rows and width. `wide` keeps it in float32."""
        return Value(self.width, "float" if wide else "half", self.per_session)


@dataclass(frozen=True)
class ImageMode:
    """How a model's text layers treat image tokens, apart from their embeddings."""

    pairs: int = 0  # under M-RoPE, the rotated pairs of a head, which each have a position
    bidirectional: Literal["windowed", "all"] | None = None  # layers where they see all their image


@dataclass(frozen=True)
class Shape:
    """A step's size: `sessions` x `tokens` rows, of which the `batch` table says which are real."""

    sessions: int
    tokens: int
    every_token: bool = False  # logits for all rows, not just each session's last
    verify: bool = False  # recurrent ops write no state; see `control.py`
    packed: bool = False  # the sessions' tokens lie end to end, within `tokens` rows in all
    images: ImageMode | None = None  # in a prefill step that holds image tokens

    @property
    def rows(self) -> int:
        return self.tokens if self.packed else self.sessions * self.tokens

    def first_sample(self, row: int) -> int:
        """The number of a session's first sample, as `control.py` counts them."""
        return row * self.tokens if self.verify else row

    def rows_of(self, value: Value) -> int:
        return self.sessions if value.per_session and not self.every_token else self.rows


class Cost(NamedTuple):
    """The least that an op must move and compute."""

    bytes: float
    flops: float


class ContextCost(NamedTuple):
    """What each token of a session adds to the cost of a row that sees it."""

    window: int  # the most that it sees, or 0
    bytes: float
    flops: float

    def of_step(self, shape: Shape, depth: int, activation_bytes: float) -> Cost:
        window = self.window or math.inf
        read, seen = min(depth, window) + shape.tokens, min(depth + shape.tokens / 2, window)
        return Cost(
            activation_bytes + shape.sessions * read * self.bytes, shape.rows * seen * self.flops
        )


class Rounding(NamedTuple):
    """The largest relative RMS error that an op's cases have shown on any backend, by precision."""

    float32: float = 5e-7
    float16: float = 3e-4  # where `half` values have 16 bits
    int8: float = 0.0  # where a backend rounds the op's inputs or weights to 8 bits


@dataclass(frozen=True)
class Case:
    """An op with random weights, which every backend must get right."""

    op: Op
    kv: KvType = "f16"
    one_row: bool = False  # of a backend's own op, which only such steps have


@dataclass
class ReferenceState:
    """One session as the ops' references see it."""

    kv: KvType
    device: torch.device
    length: int = 0  # tokens before the step
    ahead: int = 0  # see `PrepareBatch`
    shift: int = 0  # see `SessionField.SHIFT`
    adapter: int = 0  # see `SessionField.ADAPTER`
    tokens: Sequence[int] = ()  # the step's
    tensors: dict[object, torch.Tensor] = field(default_factory=dict)  # replaced, never written to

    def read(self, weight: Weight, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """A weight in float32, or a range of its first axis."""
        return weight.read(start, stop or weight.shape[0], self.device).dequantise()


@dataclass(frozen=True, eq=False)
class OpPart:
    """A group of fields inside an op."""

    tag: ClassVar[str]  # as of an op


@dataclass(frozen=True, eq=False)
class Op:
    """One operation of a graph. Fields named `out...` are written; every other `Value` is read.

    A subclass has fields, a `tag`, a class method `of` that makes its outputs, a `reference` and
    `cases`. It overrides the rest where the default is not true of it.

    Saved tunings know an op by its tag and its fields by their places. So a tag never changes, and
    a new field goes last, with a default.
    """

    tag: ClassVar[str]
    heavy: ClassVar[bool] = False  # it reads matrices, a KV cache or a matrix of state
    routed: ClassVar[bool] = False  # each token reads only some of its weights
    on_main_device: ClassVar[bool] = False  # it uses the token tables, which only that device has
    independent_rows: ClassVar[bool] = False  # all sessions' rows may run as if they were one's
    # The step waits while the host runs its `reference`, with the real rows of its inputs on the
    # host. A backend that launches kernels needs none for it.
    on_host: ClassVar[bool] = False

    def reference(self, s: ReferenceState, v: Values) -> Values:
        """Its outputs, from the values so far, in plain float32 PyTorch."""
        raise TypeError(f"{type(self).__name__} is not an op of a model")

    def cost(self, shape: Shape, depth: int, kv: KvType) -> Cost:
        """For a full step whose sessions each hold `depth` tokens."""
        weights = self.find(Weight)
        moved = self.activation_bytes(shape) + sum(weight.nbytes for weight in weights)
        return Cost(moved, 2 * self.rows(shape) * sum(weight.size for weight in weights))

    def context_cost(self, kv: KvType) -> ContextCost | None:
        """For an op that reads a KV cache."""
        return None

    @property
    def states(self) -> Mapping[object, tuple[int, ...]]:
        """The shapes of a session's float32 recurrent states, by keys that fusion keeps."""
        return {}

    @property
    def appends_to(self) -> Sequence[OpPart]:
        """The KV caches that it writes."""
        return ()

    @property
    def temporary_row_bytes(self) -> int:
        """Scratch for each row beyond its values, where that is large enough to plan for."""
        return 0

    @property
    def label(self) -> str:
        """What the tuner's report calls it."""
        return self.tag

    def tuning_key(self, kv: KvType) -> str:
        """Like `description`, but with no name from the code, so that it can be saved."""
        return self._key

    def with_producer(self, producer: Op) -> Op | None:
        """This op, also doing the work of the recurrent op that writes its first input.

        Fusion asks this, and None declines.
        """
        return None

    # Checks against the reference ask these.

    @classmethod
    def cases(cls) -> Mapping[str, Case]:
        """The awkward cases that every backend's tests and `mag doctor` run."""
        return {}

    def rounding(self, kv: KvType) -> Rounding:
        """What its limit is set from. The default is that of rounding each result once."""
        return Rounding()

    @property
    def token_count(self) -> int:
        """How many different tokens a check may give it."""
        return 1

    def prerequisites(self) -> list[Op]:
        """The ops that must run before it can be checked alone."""
        return []

    def valid_inputs(self, normal: Values, random: torch.Generator, *, timed: bool) -> Values:
        """Replacements for those of its inputs that cannot be just `normal` random numbers."""
        return {}

    def abridged(self) -> Op:
        """A cheaper op, whose reference gives the last columns of each of this one's outputs."""
        return self

    def rederived(self, s: ReferenceState, got: Values) -> Values:
        """Outputs that rounding may tip over, as they follow from a kernel's other outputs."""
        return {}

    def accepted(self, value: Value, got: torch.Tensor, results: Values) -> torch.Tensor:
        """The reference's rows of an output, but those of `got` where it only turned a near tie."""
        return results[value]

    # The rest follows from its fields.

    def find(self, kind: type[T]) -> list[T]:
        """Everything of one type in this op's fields, however deeply it is held."""
        return [item for _, item in self._contents if isinstance(item, kind)]

    @cached_property
    def outputs(self) -> list[Value]:
        return [v for name, v in self._contents if isinstance(v, Value) and name.startswith("out")]

    @cached_property
    def inputs(self) -> list[Value]:
        return [value for value in dict.fromkeys(self.find(Value)) if value not in self.outputs]

    @property
    def result(self) -> Value:
        """Its field `out`. Tracing through `outputs` would walk every field, in twice the time."""
        out: Value = vars(self)["out"]
        return out

    @property
    def recurrent(self) -> bool:
        """Whether it has state, which a verify step leaves alone."""
        return bool(self.states)

    def rows(self, shape: Shape) -> int:
        return max(map(shape.rows_of, self.outputs or self.inputs), default=shape.sessions)

    def activation_bytes(self, shape: Shape) -> float:
        values = *self.inputs, *self.outputs
        return float(
            sum(shape.rows_of(v) * v.width * (2 if v.kind == "half" else 4) for v in values)
        )

    @cached_property
    def description(self) -> str:
        """Its shapes, layouts and options. Ops that read alike run the same code."""
        return _describe(self, named=True)

    @cached_property
    def _key(self) -> str:
        return _describe(self, named=False)

    @cached_property
    def _contents(self) -> list[tuple[str, object]]:
        return list(_walk(self))


def substitute(item: T, values: dict[Value, Value]) -> T:
    """An op, or a part of one, with some values exchanged. What holds none is not copied."""
    result: Any = item
    if isinstance(item, Value):
        result = values.get(item, item)
    elif not any(found in values for _, found in _walk(item) if isinstance(found, Value)):
        return item
    elif isinstance(item, tuple):
        result = tuple(substitute(part, values) for part in item)
    elif isinstance(item, Op | OpPart):
        changes = {f.name: substitute(getattr(item, f.name), values) for f in fields(item)}
        result = replace(item, **changes)
    return result  # type: ignore[no-any-return]


def _describe(item: object, *, named: bool) -> str:
    if isinstance(item, Value):
        return f"{item.kind[0]}{item.width}{'s' * item.per_session}"
    if isinstance(item, Weight | RowTable):
        return f"{item.layout.name}[{'x'.join(map(str, item.shape))}]"
    if isinstance(item, tuple):
        return "+".join(_describe(part, named=named) for part in item)
    if isinstance(item, Op | OpPart):
        parts = ((place, f, getattr(item, f.name)) for place, f in enumerate(fields(item)))
        shown = (
            f"{f.name if named else place}={_describe(part, named=named)}"
            for place, f, part in parts
            if not isinstance(part, float | None) and part != f.default
        )
        return f"{type(item).__name__ if named else item.tag}({' '.join(shown)})"
    return str(getattr(item, "outline", item))


def _walk(item: object, name: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(item, Value | Weight | RowTable | OpPart):
        yield name, item
    if isinstance(item, tuple):
        for part in item:
            yield from _walk(part, name)
    elif isinstance(item, Op | OpPart):
        for each in fields(item):
            yield from _walk(getattr(item, each.name), each.name)
