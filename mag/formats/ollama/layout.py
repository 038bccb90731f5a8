"""What Ollama's converter writes otherwise than llama.cpp's, family by family.

Much of Ollama's library came from llama.cpp's converter, and its own has changed over time. So each
step goes by what a file holds, and leaves alone what is already as llama.cpp has it.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from mag.formats.ollama.contents import Contents, from_ollama
from mag.formats.ollama.views import rearranged
from mag.formats.tensor import Tensor

# It writes a zero for each of these that config.json lacks.
_ZERO_IF_UNSET = re.compile(
    r"rope\.scaling\.(type|factor|beta_\w+|original_context_length)"
    r"|feed_forward_length|attention\.(key|value)_length|expert_weights_scale"
)


def to_llama_cpp(file: Contents) -> None:
    """Changes `file` in place. It refuses one that lacks a fact on which the logits depend."""
    if not (translate := _FAMILIES.get(file.architecture)):
        return
    own = from_ollama(file.settings)
    for key in filter(_ZERO_IF_UNSET.fullmatch, [*file.settings] if own else []):
        if file.settings[key] in (0, "", []):
            del file.settings[key]
    file.config.expect("norm_top_k_prob", True)
    translate(file)
    if own and translate is not _nemotron:
        _check_rope(file)


def _check_rope(file: Contents) -> None:
    c = file.config
    if not c.get("rope.freq_base"):  # it reads only the older of the two places in config.json
        raise file.unsure("the base of its RoPE")
    stated = c.get("rope.scaling.original_context_length"), c.get("rope.scaling.factor")
    if (c.get("rope.scaling.type") == "yarn" or stated[0]) and not all(stated):
        raise file.unsure("both the factor and the original context of its YaRN")


def _llama(file: Contents) -> None:
    """It takes a head to be the width over their number, and reorders Q and K but not biases."""
    if not from_ollama(file.settings):
        return
    c = file.config
    usual = c.integer("embedding_length") // c.integer("attention.head_count")
    dim = file.settings["rope.dimension_count"] = c.integer("attention.key_length", default=usual)
    for name, bias in file.matching(r"blk\.\d+\.attn_[qk]\.bias"):
        file.tensors[name] = _in_adjacent_pairs(file, bias, dim)


def _qwen3(file: Contents) -> None:
    if rows := file.rows_of(r"blk\.\d+\.ffn_up_exps\.weight"):
        file.settings.setdefault("expert_feed_forward_length", rows)


def _qwen35(file: Contents) -> None:
    """Also Qwen3-Next, which it now calls by the same name. That keeps its value heads' order."""
    c, early = file.config, file.matching(r"blk\.\d+\.ssm_dt")
    file.rename(r"(blk\.\d+\.ssm_dt)", r"\1.bias")
    if file.matching(r"blk\.\d+\.ssm_ba\.weight"):
        file.architecture = "qwen3next"
    c.expect("ssm.v_head_reordered", file.architecture != "qwen3next")
    unstated = early and file.architecture != "qwen3next" and not c.get("ssm.v_head_reordered")
    if unstated and c.integer("ssm.time_step_rank") != c.integer("ssm.group_count"):
        raise file.unsure("the order of its DeltaNet's value heads")
    if isinstance(c.get("attention.head_count_kv"), list):
        counts = c.integers("attention.head_count_kv")
        if 0 in counts:
            file.settings.setdefault("attention.recurrent_layers", [not n for n in counts])
    _drop_mtp(file)


def _drop_mtp(file: Contents) -> None:
    """A head under its names in safetensors. Nothing says which of its norms have had 1 added."""
    for name, _ in file.matching(r"mtp\..*"):
        del file.tensors[name]


def _gemma4(file: Contents) -> None:
    file.rename(r"(blk\.\d+)\.ffn_gate_inp\.per_expert_scale", r"\1.ffn_down_exps.scale")
    file.rename(r"model\.vision_tower\.(std_bias|std_scale)", r"v.\1")


def _gpt_oss(file: Contents) -> None:
    """Files made from OpenAI's own checkpoint keep its fused tensors."""
    c, file.architecture = file.config, "gpt-oss"
    file.settings.setdefault("rope.scaling.type", "yarn")
    file.rename(r"(blk\.\d+)\.attn_out\.(weight|bias)", r"\1.attn_output.\2")
    file.rename(r"(blk\.\d+)\.attn_sinks", r"\1.attn_sinks.weight")
    file.rename(r"(blk\.\d+)\.ffn_norm\.weight", r"\1.post_attention_norm.weight")
    dim = c.integer("attention.key_length")
    q, k = (dim * c.integer(f"attention.head_count{kind}") for kind in ("", "_kv"))
    for name, fused in file.matching(r"blk\.\d+\.attn_qkv\.(weight|bias)"):
        _check_rows(file, fused, fits=fused.shape[0] == q + 2 * k)
        cut = fused.columns if name.endswith("bias") else fused.rows
        parts = {"q": cut(0, q), "k": cut(q, k), "v": cut(q + k, k)}
        file.split(name, "qkv", parts)
    # The rows of gate and up take turns, where other families have one below the other.
    for name, fused in file.matching(r"blk\.\d+\.ffn_gate_up_exps\.(weight|bias)"):
        _check_rows(file, fused, fits=sum(fused.shape[1:2]) % 2 == 0, stacked=True)
        file.split(name, "gate_up", {"gate": _every_other(fused, 0), "up": _every_other(fused, 1)})


def _every_other(stack: Tensor, first: int) -> Tensor:
    if len(stack.shape) == 3:
        return stack.every_other_row(first)
    count, rows = stack.shape
    return rearranged(stack, (count, rows // 2), lambda bias: bias[:, first::2])


def _glm4_moe_lite(file: Contents) -> None:
    """Its plain lengths are a head's and its `_mla` ones the latent's, the other way round."""
    file.architecture = "deepseek2"
    for kind in ("key", "value"):
        key = f"attention.{kind}_length"
        file.settings[f"{key}_mla"] = file.config.integer(key)


def _nemotron(file: Contents) -> None:
    """Without RoPE, the order of Q's and K's rows matters only to adapters."""
    if file.architecture == "nemotron_h_omni":
        file.architecture = "nemotron_h_moe" if file.config.get("expert_count") else "nemotron_h"
    file.rename(r"(blk\.\d+)\.ffn_latent_in\.weight", r"\1.ffn_latent_down.weight")
    file.rename(r"(blk\.\d+)\.ffn_latent_out\.weight", r"\1.ffn_latent_up.weight")
    if rows := file.rows_of(r"blk\.\d+\.ffn_latent_down\.weight"):
        file.settings.setdefault("moe_latent_size", rows)
    _drop_mtp(file)
    if from_ollama(file.settings):
        dim = file.config.integer("attention.key_length")
        for name, matrix in file.matching(r"blk\.\d+\.attn_[qk]\.weight"):
            file.tensors[name] = _in_adjacent_pairs(file, matrix, dim)


def _lfm2(file: Contents) -> None:
    """It states the width of the MLP as config.json does, which may be 3/2 of the true one."""
    file.rename(r"output_norm\.weight", "token_embd_norm.weight")
    file.rename(r"lm_head\.weight", "output.weight")
    if from_ollama(file.settings) and (rows := file.rows_of(r"blk\.\d+\.ffn_up\.weight")):
        file.settings["feed_forward_length"] = rows


def _in_adjacent_pairs(file: Contents, tensor: Tensor, dim: int) -> Tensor:
    """With the rows of each head as llama.cpp orders them, from the order of safetensors."""
    _check_rows(file, tensor, fits=not (dim % 2 or tensor.shape[0] % dim))
    order = np.arange(tensor.shape[0]).reshape(-1, 2, dim // 2).swapaxes(1, 2).ravel()
    if len(tensor.shape) == 2:
        return tensor.take(order)
    return rearranged(tensor, tensor.shape, lambda bias: bias[order])


def _check_rows(
    file: Contents, tensor: Tensor, *, fits: bool = True, stacked: bool = False
) -> None:
    """Refuse a linear layer's weight or bias whose rows could not be moved."""
    is_bias = tensor.name.endswith("bias")
    quantised_bias = is_bias and tensor.encoding.weights > 1
    if not fits or quantised_bias or len(tensor.shape) != 2 - is_bias + stacked:
        raise file.misshapen(tensor)


_FAMILIES: dict[str, Callable[[Contents], None]] = {
    "llama": _llama,
    **dict.fromkeys(("qwen2", "mistral3"), lambda file: None),
    **dict.fromkeys(("qwen3", "qwen3moe"), _qwen3),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _qwen35),
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    "glm4moelite": _glm4_moe_lite,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), _nemotron),
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
}
