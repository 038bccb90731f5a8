"""Models that pool an input into one result: embedding models and rerankers."""

from __future__ import annotations

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph
from mag.models.pooling import bert, qwen3
from mag.models.pooling.recipe import ENCODERS, Pooling, Task, lacks_modules, recipe_of, task_of

__all__ = ["ENCODERS", "Pooling", "Task", "lacks_modules", "recipe_of", "task_of", "trace"]


def trace(checkpoint: Checkpoint, pooling: Pooling) -> Graph:
    """Its steps hold packed inputs, and an input's result is in its first or its last row."""
    return (bert.trace if checkpoint.architecture in ENCODERS else qwen3.trace)(checkpoint, pooling)
