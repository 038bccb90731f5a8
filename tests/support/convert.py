"""Writes a Hugging Face folder as GGUF, laid out as llama.cpp expects. Shares no code with mag."""

import json
import re

import gguf
import numpy as np
from safetensors import safe_open

ARCHITECTURES = {
    "mistral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
}
SETTINGS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "full_attention_interval": "full_attention_interval",
}
NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
KEPT_IN_F32 = re.compile(r"ffn_gate_inp|ssm_conv1d|ssm_alpha|ssm_beta")


def convert(folder, path, *, pre, kind="F16", edit=None, shard_tensors=0):
    """`edit(metadata, tensors)` may change both before they are written. Returns the first file."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    config |= config.get("text_config", {})
    metadata = {f"{architecture}.{key}": value for key, value in _settings(config).items()}
    metadata |= {"general.architecture": architecture, **_tokenizer(folder, config, pre)}
    tensors = _tensors(folder, config, architecture)
    if edit:
        tensors = dict(tensors)
        edit(metadata, tensors)
        tensors = tensors.items()
    return write_gguf(
        path, metadata, ((n, *_encoded(n, w, kind)) for n, w in tensors), shard_tensors
    )


def write_gguf(path, metadata, tensors=(), shard_tensors=0):
    """`tensors` gives (name, floats or raw blocks, type)."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(
        path,
        metadata.pop("general.architecture"),
        split_max_tensors=shard_tensors,
        small_first_shard=bool(shard_tensors),
    )
    for key, value in metadata.items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(key, value, kind)
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _encoded(name, values, kind):
    if values.ndim == 1 or KEPT_IN_F32.search(name):
        kind = "F32"
    if kind == "F16":
        return values.astype(np.float16), kind
    return gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[kind]), kind


def _rope(config):
    return config | (config.get("rope_parameters") or config.get("rope_scaling") or {})


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _settings(config):
    rope, dim = _rope(config), _head_dim(config)
    settings = {ours: config[theirs] for theirs, ours in SETTINGS.items() if theirs in config}
    settings |= {
        "attention.key_length": dim,
        "attention.value_length": dim,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(dim * rope.get("partial_rotary_factor", 1)),
    }
    if rope.get("rope_type") == "linear":
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
    if heads := config.get("linear_num_value_heads"):
        settings["ssm.inner_size"] = heads * config["linear_value_head_dim"]
        settings["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    return settings


def _tokenizer(folder, config, pre):
    source = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    entries = {i: (text, 1) for text, i in source["model"]["vocab"].items()}
    entries |= {t["id"]: (t["content"], 3 if t["special"] else 4) for t in source["added_tokens"]}
    padded = [entries.get(i, (f"[PAD{i}]", 5)) for i in range(config["vocab_size"])]
    tokens = [text for text, _ in padded]
    merges = source["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [kind for _, kind in padded],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
        "tokenizer.ggml.bos_token_id": tokens.index(settings["bos_token"]),
        "tokenizer.ggml.eos_token_id": tokens.index(settings["eos_token"]),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": settings["chat_template"],
    }


def _floats(folder):
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "numpy") as file:
            names = file.keys()
            plain = all(file.get_slice(name).get_dtype() != "BF16" for name in names)
        with safe_open(path, "numpy" if plain else "pt") as file:  # numpy has no bfloat16
            for name in names:
                tensor = file.get_tensor(name)
                yield name, tensor.astype(np.float32) if plain else tensor.float().numpy()


def _tensors(folder, config, architecture):
    rope, dim = _rope(config), _head_dim(config)
    if rope.get("rope_type") == "llama3":
        yield "rope_freqs.weight", _llama3_divisors(rope, dim)
    for source, w in _floats(folder):
        pattern = r"(?:model\.)?(?:language_model\.)?(?:layers\.(\d+)\.)?(.*?)(?:\.weight)?"
        layer, part = re.fullmatch(pattern, source).groups()
        name, block = NAMES[part], f"blk.{layer}." if layer else ""
        if architecture.startswith("qwen35"):
            name, w = _qwen(config, name, w)
        elif name in ("attn_q", "attn_k") and not architecture.startswith("qwen"):
            w = w.reshape(-1, 2, dim // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
        if name == "ffn_gate_up_exps":
            for half, rows in zip(("gate", "up"), np.split(w, 2, axis=1), strict=True):
                yield f"{block}ffn_{half}_exps.weight", rows
        else:
            yield block + name + ("" if name in ("ssm_a", "ssm_dt.bias") else ".weight"), w


def _llama3_divisors(rope, dim):
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, dim, 2) / dim)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    blend = ((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low)).clip(
        0, 1
    )
    return (1 / ((1 - blend) / rope["factor"] + blend)).astype(np.float32)


def _qwen(config, name, w):
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tiled(rows):
        grouped = rows.reshape(key_heads, heads // key_heads, -1)
        return grouped.swapaxes(0, 1).reshape(rows.shape)

    if name.endswith("norm") and name != "ssm_norm":
        return "post_attention_norm" if name == "ffn_norm" else name, w + 1
    if name in ("attn_qkv", "ssm_conv1d"):
        w, cut = w.reshape(len(w), -1), 2 * key_heads * config["linear_key_head_dim"]
        w = np.concatenate([w[:cut], tiled(w[cut:])])
    elif name in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt.bias"):
        w = tiled(w)
    elif name == "ssm_a":
        w = tiled(-np.exp(w))
    elif name == "ssm_out":
        w = tiled(w.T).T
    elif name == "ffn_gate_inp_shexp":
        w = w[0]
    return name, w
