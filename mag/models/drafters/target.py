"""The model that a drafter guesses for, and what all drafters do with it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from mag.errors import MagError
from mag.formats import Checkpoint
from mag.formats.config import Config
from mag.formats.tensor import Tensor
from mag.kernels.ir.graph import Graph, Landmarks, Tracer
from mag.kernels.ir.ops import Value
from mag.models.parts import Parts


@dataclass(frozen=True)
class TargetModel:
    """The model that a learned drafter guesses for."""

    name: str
    graph: Graph

    @property
    def landmarks(self) -> Landmarks:
        assert self.graph.landmarks
        return self.graph.landmarks

    @property
    def width(self) -> int:
        return self.landmarks.embedding.out.width

    @property
    def stream_count(self) -> int:
        """More than one with hyper-connections."""
        return self.landmarks.streams[0].width // self.width

    @property
    def layers(self) -> int:
        return len(self.landmarks.streams) - 1

    def parts(self, drafter: Checkpoint, hf_names: Mapping[str, str], *width_keys: str) -> Parts:
        """A drafter's tensors, once its settings are known to fit.

        `width_keys` give the width that it expects of its target, where that is not its own.
        """
        c = drafter.config
        vocabulary = c.integer("vocab_size", default=self.graph.vocabulary)
        width = c.integer(*width_keys or ("embedding_length", "hidden_size"))
        config = Config(c.path, {**c.values, "vocab_size": vocabulary})
        tensors = {name.removeprefix("model."): t for name, t in drafter.tensors.items()}
        p = Parts(replace(drafter, config=config, tensors=tensors), hf_names)
        self.check(p, "a width of {}", width, self.width)
        self.check(p, "a vocabulary of {}", vocabulary, self.graph.vocabulary)
        return p

    def check(self, p: Parts, what: str, expected: object, found: object) -> None:
        if expected != found:
            raise self.misfit(p, f"{what.format(expected)}, not {found}")

    def misfit(self, p: Parts, needed: str) -> MagError:
        return p.error(f"cannot draft for {self.name}: it was made for a model with {needed}")


def joined_product(t: Tracer, p: Parts, matrix: Tensor, inputs: Iterable[Value]) -> Value:
    """`matrix` times values of the drafter's width, side by side.

    Unless that would cut the file's blocks, each is multiplied as it comes, and need not be kept.
    """
    if p.width % matrix.encoding.weights:
        return t.linear(t.concat(*inputs), p.weight(matrix), wide=True)
    gemms = (
        t.linear(x, p.weight(matrix.columns(i * p.width, p.width)), wide=True)
        for i, x in enumerate(inputs)
    )
    return functools.reduce(t.add, gemms)
