"""What all ops are made of, and how they are searched, copied and described."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from mag.kernels.weights import Weight

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Value:
    """An activation [rows, width]. A backend may hold a `half` in 16 bits; an `index` is int32."""

    width: int
    kind: Literal["half", "float", "index"] = "half"
    per_session: bool = False  # one row a session, not one a token


@dataclass(frozen=True, eq=False)
class Part:
    """A group of fields inside an op."""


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


def substitute(item: T, values: dict[Value, Value]) -> T:
    """An op, or a part of one, with some values exchanged. What holds none is not copied."""
    result: Any = item
    if isinstance(item, Value):
        result = values.get(item, item)
    elif not any(found in values for _, found in _walk(item) if isinstance(found, Value)):
        return item
    elif isinstance(item, tuple):
        result = tuple(substitute(part, values) for part in item)
    elif isinstance(item, Op | Part):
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
    if isinstance(item, Op | Part):
        parts = ((f, getattr(item, f.name)) for f in fields(item))
        shown = (
            f"{f.name}={_describe(part)}"
            for f, part in parts
            if not isinstance(part, float | None) and part != f.default
        )
        return f"{type(item).__name__}({' '.join(shown)})"
    return str(item)


def _walk(item: object, name: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(item, Value | Weight | Part):
        yield name, item
    if isinstance(item, tuple):
        for part in item:
            yield from _walk(part, name)
    elif isinstance(item, Op | Part):
        for field in fields(item):
            yield from _walk(getattr(item, field.name), field.name)
