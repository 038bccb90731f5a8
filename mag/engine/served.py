"""A model that the engine answers for, loaded or not."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mag.formats import Checkpoint
    from mag.formats.tokenizer import Tokenizer
    from mag.kernels.graph import Graph


@dataclass(frozen=True, eq=False)
class ServedDrafter:
    """A smaller model with a graph of its own, or a learned drafter within its target's graph."""

    name: str
    graph: Graph = field(repr=False)
    checkpoint: Checkpoint = field(repr=False)
    context: int
    optional: bool = False  # nobody asked for it, so it is left out where memory is short


@dataclass(frozen=True, eq=False)
class ServedModel:
    id: str
    path: Path
    context: int  # prompt and reply together, so a prompt has at most one token less
    family: str
    quant: str
    checkpoint: Checkpoint = field(repr=False)
    graph: Graph = field(repr=False)
    drafter: ServedDrafter | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        """Built at first use."""
        return self.checkpoint.tokenizer

    @cached_property
    def weight_bytes(self) -> int:
        return self.graph.weight_bytes

    @cached_property
    def dense_bytes(self) -> int:
        """Without the routed experts, which need not be on the device."""
        return sum(weight.nbytes for weight in self.graph.weights if len(weight.shape) < 3)

    @property
    def vocabulary(self) -> int:
        """The number of logits, which may exceed the tokenizer's."""
        return self.graph.vocabulary
