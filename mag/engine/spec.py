"""A model that the engine answers for, loaded or not."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mag.engine.errors import InvalidRequestError
from mag.engine.options import EngineOptions

if TYPE_CHECKING:
    from mag.formats import Checkpoint
    from mag.formats.adapter import AdapterFiles
    from mag.formats.tokenizer import Tokenizer
    from mag.kernels.ir.graph import Graph
    from mag.kernels.ir.lora import Adapter
    from mag.models.pooling import Pooling, Task
    from mag.settings.models import ModelTable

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


@dataclass(frozen=True, eq=False)
class AdapterSpec:
    """A LoRA adapter, fitted to its base."""

    number: int  # among those of its base, from 1
    files: AdapterFiles
    changes: Adapter = field(repr=False)


@dataclass(eq=False)
class ModelSpec:
    """One version of a model's files. When they change, a new one takes its place.

    A *variant* is a further name over the same weights, with sampling defaults and perhaps an
    adapter of its own. Requests name it, but the engine loads and runs only its `host`.
    """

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
    source: str = ""  # the id that its files have in the library
    options: EngineOptions = field(default_factory=EngineOptions, repr=False)  # with its own
    table: ModelTable | None = None  # that gave it its name
    tables: tuple[ModelTable, ...] = field(default=(), repr=False)  # all that share its weights
    variants: tuple[ModelSpec, ...] = field(default=(), repr=False)
    base: ModelSpec | None = field(default=None, repr=False)  # of a variant
    adapter: AdapterSpec | None = None  # likewise

    @property
    def host(self) -> ModelSpec:
        return self.base or self

    @property
    def adapters(self) -> list[AdapterSpec]:
        """Those that load with it, by their numbers."""
        return [each.adapter for each in self.host.variants if each.adapter]

    @property
    def pinned(self) -> bool:
        return any(table.pin for table in self.tables)

    def salted(self, cache_salt: str) -> str:
        """An adapter changes keys and values, so what is cached for it has a salt of its own."""
        return f"{cache_salt}\0{self.adapter.files.identity}" if self.adapter else cache_salt

    def named(self, id: str) -> ModelSpec:
        """The variant of its host that has this id, or else the host."""
        return next((each for each in self.host.variants if each.id == id), self.host)

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    def made_to(self, task: Task) -> Self:
        """Itself, if that is its task."""
        if task != self.task:
            own = f"{'an' if self.task == 'embed' else 'a'} {TASK_NOUNS[self.task]}"
            raise InvalidRequestError(
                f"{self.id} is {own}, and cannot {task}: "
                f"it answers at {_ROUTES[self.task]}; name another model",
                "model",
            )
        return self

    @property
    def context(self) -> int:
        """Prompt and reply together, so a prompt has at most one token less."""
        return self.max_context if self.host.reach is None else self.host.reach

    def changed(self) -> bool:
        """Whether its files, its drafter's or its adapters' are no longer as they were opened."""
        files = [spec.checkpoint.files for spec in (self, self.drafter) if spec]
        return any(each.changed() for each in (*files, *(a.files.files for a in self.adapters)))

    @property
    def tokenizer(self) -> Tokenizer:
        """Built at first use."""
        return self.checkpoint.tokenizer

    @property
    def sampling_defaults(self) -> Mapping[str, Any]:
        own = self.base.sampling_defaults if self.base else self.checkpoint.sampling_defaults
        return {**own, **self.table.sampling} if self.table else own

    @cached_property
    def weight_bytes(self) -> int:
        return self.graph.weight_bytes

    @property
    def vocabulary(self) -> int:
        """The number of logits, which may exceed the tokenizer's."""
        return self.graph.vocabulary
