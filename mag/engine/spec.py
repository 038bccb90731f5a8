"""A model that the engine answers for, loaded or not."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from mag.engine.errors import InvalidRequestError

if TYPE_CHECKING:
    from mag.formats import Checkpoint
    from mag.formats.tokenizer import Tokenizer
    from mag.kernels.ir.graph import Graph
    from mag.models.pooling import Pooling, Task

TASK_NOUNS = {"generate": "chat model", "embed": "embedding model", "rerank": "reranker"}
_ROUTES = {"generate": "/v1/chat/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


@dataclass(frozen=True, eq=False)
class DrafterSpec:
    """A draft model with a graph of its own, or a learned drafter within its target's graph."""

    name: str
    graph: Graph = field(repr=False)
    checkpoint: Checkpoint = field(repr=False)
    context: int
    optional: bool = False  # nobody asked for it, so it is left out where memory is short


@dataclass(eq=False)
class ModelSpec:
    """One version of a model's files. When they change, a new one takes its place."""

    id: str
    path: Path
    max_context: int  # what it was trained for, or less if `--context` says so
    family: str
    quant: str
    checkpoint: Checkpoint = field(repr=False)
    graph: Graph = field(repr=False)
    drafter: DrafterSpec | None = None
    reach: int | None = None  # the tokens that memory holds of one session; measured while loaded
    pooling: Pooling | None = None  # of an embedding model or a reranker

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    def made_to(self, task: Task) -> Self:
        """Itself, if that is its task."""
        if task != self.task:
            own = f"{'an' if self.task == 'embed' else 'a'} {TASK_NOUNS[self.task]}"
            raise InvalidRequestError(
                f"{self.id} is {own}, and cannot {task}: "
                f"it answers at {_ROUTES[self.task]}; name another model"
            )
        return self

    @property
    def context(self) -> int:
        """Prompt and reply together, so a prompt has at most one token less."""
        return self.max_context if self.reach is None else self.reach

    def changed(self) -> bool:
        """Whether its files, or its drafter's, are no longer as they were when it was opened."""
        return self.checkpoint.changed() or bool(self.drafter and self.drafter.checkpoint.changed())

    @property
    def tokenizer(self) -> Tokenizer:
        """Built at first use."""
        return self.checkpoint.tokenizer

    @property
    def sampling_defaults(self) -> Mapping[str, float]:
        return self.checkpoint.sampling_defaults

    @cached_property
    def weight_bytes(self) -> int:
        return self.graph.weight_bytes

    @property
    def vocabulary(self) -> int:
        """The number of logits, which may exceed the tokenizer's."""
        return self.graph.vocabulary
