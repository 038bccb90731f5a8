"""Vision encoders: each turns an image into embeddings that take the place of tokens.

Finding one, and laying out an image's tokens, need no torch and read no weight.
"""

from __future__ import annotations

from collections.abc import Callable

from mag.errors import MagError
from mag.formats import Checkpoint
from mag.formats.files import ollama_name, quoted
from mag.formats.gguf_header import Strings
from mag.formats.mmproj import find_mmproj
from mag.kernels.ir.graph import Graph
from mag.models.vision.encoder import Size, VisionEncoder
from mag.models.vision.gemma4 import Gemma4Unified, Gemma4Vision
from mag.models.vision.qwen import QwenVision
from mag.models.vision.smolvlm import FENCE, SmolVision
from mag.models.vision.tower import Tower

__all__ = [
    "NoVisionError",
    "Size",
    "VisionEncoder",
    "expects_mmproj",
    "find_encoder",
]

_Make = Callable[[Tower, Checkpoint, Graph], VisionEncoder]
_QWEN = ("qwen35", "qwen35moe", "qwen3_5", "qwen3_5_moe", "qwen4")
# By the start of the text model's architecture, and then by GGUF's type of projector.
_FAMILIES: dict[tuple[str, ...], dict[str, _Make]] = {
    _QWEN: {"qwen3vl_merger": QwenVision},
    ("gemma4_unified",): {"gemma4uv": Gemma4Unified},
    ("gemma4",): {"gemma4v": Gemma4Vision, "gemma4uv": Gemma4Unified},
    ("idefics3", "smolvlm", "llama"): {"idefics3": SmolVision},
}


class NoVisionError(MagError):
    """A model cannot read images. The message says why, and starts with "this model"."""


def expects_mmproj(checkpoint: Checkpoint) -> bool:
    """Whether it is the GGUF file of a family that sees. Only tokens tell SmolVLM from Llama."""
    if checkpoint.format != "gguf" or not _projectors(checkpoint):
        return False
    tokens = checkpoint.config.get("tokenizer.ggml.tokens")
    return checkpoint.architecture != "llama" or (
        isinstance(tokens, Strings) and FENCE in tokens.read()
    )


def find_encoder(checkpoint: Checkpoint, graph: Graph) -> VisionEncoder:
    """From the model's own files, or from the `mmproj` file beside its GGUF file."""
    kinds = _projectors(checkpoint)
    try:
        if kinds and checkpoint.format == "hf" and checkpoint.config.get("vision_config"):
            return next(iter(kinds.values()))(Tower.within(checkpoint), checkpoint, graph)
        if expects_mmproj(checkpoint) and (mmproj := find_mmproj(checkpoint, kinds)):
            tower = Tower(mmproj)
            return kinds[tower.config.text("vision.projector_type", "projector_type")](
                tower, checkpoint, graph
            )
    except MagError as error:
        raise NoVisionError(f"this model's vision encoder cannot be used ({error})") from error
    if expects_mmproj(checkpoint) and not ollama_name(checkpoint.path):
        where = quoted(checkpoint.path.name)
        raise NoVisionError(f"this model reads only text without an mmproj file beside {where}")
    raise NoVisionError("this model reads only text")


def _projectors(checkpoint: Checkpoint) -> dict[str, _Make]:
    name = checkpoint.architecture
    return next((kinds for starts, kinds in _FAMILIES.items() if name.startswith(starts)), {})
