"""The ops of each size of step, after the fusions that are chosen for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

from mag.kernels.ir.graph import Draft, Graph, Shape
from mag.kernels.ir.images import with_images
from mag.kernels.ir.ops import Op, Value
from mag.kernels.ir.ops.base import ImageMode
from mag.kernels.planning.fusion import FUSIONS, fuse, without_last

Further = Callable[[Sequence[Op], Shape], Sequence[Op]]


class StepOps:
    """A graph's op lists. A list is made once, so its ops keep their identity."""

    def __init__(self, graph: Graph, *, fused: bool, further: Further | None = None) -> None:
        """Unless `fused`, no fusion is ever made. A backend may fuse the results `further`."""
        self._further = cache(further or (lambda steps, shape: steps))
        self.fusions: dict[Shape, frozenset[str]] = {}  # where the tuner has left some out
        self._graph, self._possible = graph, frozenset(FUSIONS if fused else ())
        self._lists: dict[tuple[frozenset[str], bool, ImageMode | None], tuple[Op, ...]] = {}
        self._with_images = cache(partial(with_images, graph))

    def of(self, shape: Shape, fusions: frozenset[str] | None = None) -> tuple[Op, ...]:
        """The model's, with the shape's own fusions unless others are given."""
        if fusions is None:
            fusions = self.fusions_of(shape)
        key = fusions & self._possible, shape.tokens == 1 or shape.every_token, shape.images
        if key not in self._lists:
            graph = self._with_images(shape.images)[0] if shape.images else self._graph
            self._lists[key] = fuse(without_last(graph) if key[1] else graph, key[0]).ops
        return tuple(self._further(self._lists[key], shape))

    def given(self, shape: Shape) -> list[Value]:
        """The values that its ops read and the host writes."""
        return self._with_images(shape.images)[1].all if shape.images else []

    def slices(self, shape: Shape) -> list[tuple[Op, ...]]:
        """The same, cut before each heavy op but the first. Other work may run at a cut."""
        steps = self.of(shape)
        cuts = [place for place, op in enumerate(steps) if op.heavy][1:]
        return [steps[first:end] for first, end in pairwise((0, *cuts, len(steps)))]

    def fusions_of(self, shape: Shape) -> frozenset[str]:
        return self.fusions.get(replace(shape, images=None), self._possible)

    def of_draft(self, draft: Draft) -> tuple[Op, ...]:
        return fuse(Graph(draft.ops, self._graph.logits)).ops if self._possible else draft.ops
