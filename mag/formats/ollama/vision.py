"""The vision encoder that Ollama keeps in a model's own file, as an `mmproj` file would hold it."""

from __future__ import annotations

import math
from dataclasses import replace

from mag.errors import MagError
from mag.formats.checkpoint import Checkpoint
from mag.formats.files import label
from mag.formats.ollama.contents import Contents
from mag.formats.ollama.views import joined, rearranged
from mag.formats.tensor import Tensor

_QWEN_NAMES = {
    r"v\.pos_embed": "v.position_embd",
    r"v\.patch_embed": "v.patch_embd",
    r"v\.merger\.norm": "v.post_ln",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
    r"(v\.blk\.\d+)\.norm([12])": r"\1.ln\2",
    r"(v\.blk\.\d+)\.mlp\.linear_fc1": r"\1.ffn_up",
    r"(v\.blk\.\d+)\.mlp\.linear_fc2": r"\1.ffn_down",
}


def encoder_within(model: Checkpoint) -> Checkpoint | None:
    """`None` if it holds none, or one of a family that mag does not see with."""
    if model.format != "gguf" or not model.config.get("vision.block_count"):
        return None
    file = Contents(model.path, "clip", dict(model.config.values), dict(model.tensors))
    if not file.matching(r"v\..*"):
        return None
    if model.architecture == "gemma4":
        file.settings["projector_type"] = "gemma4v"
    elif model.architecture in ("qwen35", "qwen35moe"):
        _qwen(file)
    else:
        return None
    file.settings["vision.projection_dim"] = model.config.integer("embedding_length")
    return replace(model, architecture="clip", config=file.config, tensors=file.tensors)


def _qwen(file: Contents) -> None:
    c = file.config
    c.expect("vision.rope.freq_base", 10_000)
    for module, name in _QWEN_NAMES.items():
        file.rename(rf"{module}\.(?P<part>weight|bias)", rf"{name}.\g<part>")
    for name, query in file.matching(r"v\.blk\.\d+\.attn_q\.(weight|bias)"):
        parts = [_take(file, name.replace("attn_q", f"attn_{x}")) for x in "qkv"]
        for part in parts:
            if (part.shape, part.encoding) != (query.shape, query.encoding):
                raise file.misshapen(part)
        file.put(name.replace("attn_q", "attn_qkv"), joined(parts))
    patch, width = c.integer("vision.patch_size"), c.integer("vision.embedding_length")
    kernel = _take(file, "v.patch_embd.weight")
    if kernel.shape != (width * 3, 2, patch, patch) or kernel.encoding.weights > 1:
        raise file.misshapen(kernel)
    shape = width, 3, patch, patch  # of each of the two frames
    file.put("v.patch_embd.weight", rearranged(kernel, shape, lambda both: both[:, 0]))
    file.put("v.patch_embd.weight.1", rearranged(kernel, shape, lambda both: both[:, 1]))
    file.settings |= {
        "projector_type": "qwen3vl_merger",
        "vision.feed_forward_length": file.rows_of(r"v\.blk\.0\.ffn_up\.weight"),
        "vision.image_size": math.isqrt(file.rows_of(r"v\.position_embd\.weight") or 0) * patch,
    }


def _take(file: Contents, name: str) -> Tensor:
    if name not in file.tensors:
        raise MagError(f"{label(file.path)} lacks the vision encoder's tensor {name}")
    return file.tensors.pop(name)
