"""Model families: each traces a checkpoint into a graph of ops, without reading a weight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mag.errors import MagError
from mag.formats import Checkpoint
from mag.formats.files import quoted
from mag.formats.ollama.contents import OWN_ARCHITECTURES
from mag.kernels.ir.graph import Graph
from mag.models import (
    drafters,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    granite,
    lfm2,
    llama,
    minimax_m2,
    ministral3,
    nemotron,
    pooling,
    qwen2,
    qwen3,
    qwen3_next,
    qwen4,
    qwen35,
    smollm3,
)
from mag.models.pooling import Pooling
from mag.models.yarn import Yarn

__all__ = ["FAMILIES", "Model", "check_architecture", "check_model", "drafters", "pooling", "trace"]

FAMILIES: dict[str, tuple[str, Callable[[Checkpoint], Graph]]] = {
    architecture: (family, module.trace)
    for module in (
        *(llama, smollm3, ministral3, granite, qwen2, qwen3, qwen3_next, qwen35, qwen4),
        *(gemma4, glm4_moe, glm4_moe_lite, gpt_oss, minimax_m2, nemotron, lfm2),
    )
    for architecture, family in module.ARCHITECTURES.items()
}


@dataclass(frozen=True)
class Model:
    """A traced checkpoint."""

    graph: Graph
    context: int  # the length that it was trained for
    family: str
    quant: str
    pooling: Pooling | None = None  # of an embedding model or a reranker


def check_architecture(architecture: str, model: object) -> None:
    if architecture not in (*FAMILIES, *pooling.ENCODERS, *OWN_ARCHITECTURES):
        known = ", ".join(sorted({*pooling.ENCODERS, *(family for family, _ in FAMILIES.values())}))
        raise MagError(
            f"{model} has the architecture {quoted(architecture)}, which is not supported: "
            f"mag runs {known}"
        )


def check_model(checkpoint: Checkpoint) -> None:
    if kind := drafters.kind_of(checkpoint):
        raise MagError(
            f"{checkpoint.label} is a drafter ({kind}) and cannot run alone: "
            "name the model that it was made for, and give this to --draft"
        )
    check_architecture(checkpoint.architecture, checkpoint.label)
    pooling.recipe_of(checkpoint)


def trace(checkpoint: Checkpoint) -> Model:
    """Refuses a checkpoint that lacks something, or has something that would go unused."""
    check_model(checkpoint)
    if recipe := pooling.recipe_of(checkpoint):
        graph = pooling.trace(checkpoint, recipe)
        return Model(graph, recipe.longest, checkpoint.architecture, checkpoint.quant, recipe)
    family, trace_family = FAMILIES[checkpoint.architecture]
    config = checkpoint.config
    config.expect("hidden_act", "silu")
    context = config.integer("context_length", "max_position_embeddings")
    if yarn := Yarn.of(config):  # those who add it to a config often leave the length as it was
        context = max(context, yarn.context)
    return Model(trace_family(checkpoint), context, family, checkpoint.quant)
