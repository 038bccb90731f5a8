"""Writes a Hugging Face folder as GGUF, laid out as llama.cpp expects. Shares no code with mag."""

import json
import re

import gguf
import numpy as np
from safetensors import safe_open

from tests.support.shapes import lfm_inner, nemotron_pattern, ngram_hashes

ARCHITECTURES = {
    "mistral": "llama",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "gemma4_unified": "gemma4",
    "lfm2_moe": "lfm2moe",
    "qwen3_next": "qwen3next",
    "glm4_moe": "glm4moe",
    "minimax_m2": "minimax-m2",
    "gpt_oss": "gpt-oss",
    "qwen4_exp": "qwen4exp",
    "glm4_moe_lite": "deepseek2",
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
    "sliding_window": "attention.sliding_window",
    "top_k_experts": "expert_used_count",
    "final_logit_softcapping": "final_logit_softcapping",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
    "conv_kernel": "ssm.conv_kernel",
    "ssm_state_size": "ssm.state_size",
    "n_groups": "ssm.group_count",
    "mamba_num_heads": "ssm.time_step_rank",
    "n_routed_experts": "expert_count",
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": "moe_latent_size",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "conv_L_cache": "shortconv.l_cache",
    "num_dense_layers": "leading_dense_block_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_shared_experts": "expert_shared_count",
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
}
YARN = {
    "rope_type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "truncate": "yarn_truncate",
    "attention_factor": "yarn_attn_factor",
    "mscale_all_dim": "yarn_log_multiplier",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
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
    **{f"self_attn.{x}_proj.bias": f"attn_{x}.bias" for x in "qkv"},
    "self_attn.o_proj.bias": "attn_output.bias",
    **{f"mlp.{x}_proj.bias": f"ffn_{x}.bias" for x in ("gate", "up", "down")},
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
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
GEMMA_NAMES = NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{n}": f"post_ffw_norm{n}" for n in ("", "_1", "_2")},
    "layer_scalar": "layer_output_scale",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.down_proj": "ffn_down_exps",
}
NEMOTRON_NAMES = {
    "embeddings": "token_embd",
    "norm_f": "output_norm",
    "lm_head": "output",
    "norm": "attn_norm",
    **{f"mixer.{x}_proj": f"attn_{x}" for x in "qkv"},
    "mixer.o_proj": "attn_output",
    **{f"mixer.{x}_proj": f"ssm_{x}" for x in ("in", "out")},
    **{f"mixer.{x}": f"ssm_{x}" for x in ("conv1d", "conv1d.bias", "norm")},
    "mixer.A_log": "ssm_a",
    "mixer.D": "ssm_d",
    "mixer.dt_bias": "ssm_dt.bias",
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    **{
        f"mixer.{owner}{x}_proj": f"ffn_{x}{suffix}"
        for owner, suffix in (("", ""), ("experts.", "_exps"), ("shared_experts.", "_shexp"))
        for x in ("up", "down")
    },
}
LFM_NAMES = NAMES | {
    "embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.out_proj": "attn_output",
    **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in "qk"},
    **{f"conv.{x}": f"shortconv.{x}" for x in ("in_proj", "conv", "out_proj")},
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    **{
        f"feed_forward.{owner}{w}": f"ffn_{x}{suffix}"
        for owner, suffix in (("", ""), ("experts.", "_exps"))
        for w, x in (("w1", "gate"), ("w3", "up"), ("w2", "down"))
    },
}
GLM_NAMES = NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
}
LATENT_NAMES = GLM_NAMES | {
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q_a", "q_b", "kv_b")},
    **{f"self_attn.{x}_a_layernorm": f"attn_{x}_a_norm" for x in ("q", "kv")},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
}
NAMES |= {
    f"{module}.{theirs}": f"{name}_{ours}"
    for module, name in (
        ("attn_hyper_connection", "hc_attn"),
        ("mlp_hyper_connection", "hc_ffn"),
        ("hyper_connection_mixer", "output_hc"),
    )
    for theirs, ours in (
        ("hc_norm", "norm"),
        ("input_mix_weight_down", "down"),
        ("input_mix_weight_up", "up"),
        ("block_inject_weight", "inject"),
    )
} | {
    **{f"ple.{x}_proj": f"ple_{x}" for x in ("key", "value")},
    **{f"ple.{x}": f"ple_{x}" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{f"self_attn.indexer.{x}_layernorm": f"indexer.{x}_norm" for x in "qk"},
    "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
}
MINIMAX_NAMES = NAMES | {
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias",
    "block_sparse_moe.experts.w1": "ffn_gate_exps",
    "block_sparse_moe.experts.w3": "ffn_up_exps",
    "block_sparse_moe.experts.w2": "ffn_down_exps",
}
GPT_OSS_NAMES = NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks",
    "mlp.router": "ffn_gate_inp",
    "mlp.router.bias": "ffn_gate_inp.bias",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
}
PERMUTED = (
    "llama",
    "mistral3",
    "smollm3",
    "granite",
    "nemotron",
)  # whose rows of Q and K are reordered
KEPT_IN_F32 = re.compile(
    r"ffn_gate_inp|ssm_(conv1d|alpha|beta|a$|d$|norm)|shortconv\.conv|ple_conv1d|\.bias"
)


class Wide(list):
    """An array of 64-bit integers."""


def convert(folder, path, *, pre, kind="F16", edit=None, shard_tensors=0):
    """`edit(metadata, tensors)` may change both before they are written. Returns the first file."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    config |= config.get("text_config", {})
    if architecture == "nemotron_h" and "n_routed_experts" in config:
        architecture += "_moe"
    settings = _settings(config) | _own_settings(config, architecture)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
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
        writer.add_key_value(
            key, value, kind, gguf.GGUFValueType.UINT64 if type(value) is Wide else None
        )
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
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return config | rope.get("full_attention", rope)


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _settings(config):
    rope, dim = _rope(config), _head_dim(config)
    settings = {ours: config[theirs] for theirs, ours in SETTINGS.items() if theirs in config}
    settings |= {
        "attention.key_length": dim,
        "attention.value_length": dim,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": config.get("rotary_dim")
        or int(dim * rope.get("partial_rotary_factor", 1)),
    }
    if config.get("use_sliding_window") is False:
        settings.pop("attention.sliding_window", None)
    if rope.get("rope_type") == "linear":
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
    if rope.get("rope_type") == "yarn":
        settings |= {f"rope.scaling.{ours}": rope[key] for key, ours in YARN.items() if key in rope}
    if "llama_4_scaling_beta" in rope:
        settings["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    if heads := config.get("linear_num_value_heads"):
        settings["ssm.inner_size"] = heads * config["linear_value_head_dim"]
    if "mrope_section" in rope:
        settings["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    return settings


def _own_settings(c, architecture):
    kinds, keys = c.get("layer_types", ()), c["num_key_value_heads"]
    if architecture == "gemma4":
        slides, dim = [kind == "sliding_attention" for kind in kinds], c["global_head_dim"]
        own = len(kinds) - c.get("num_kv_shared_layers", 0) * c.get("use_double_wide_mlp", 0)
        widths = "attention.key_length", "attention.value_length", "rope.dimension_count"
        return {
            **dict.fromkeys(widths, dim),
            **{f"{key}_swa": c["head_dim"] for key in widths},
            "rope.freq_base_swa": c["rope_parameters"]["sliding_attention"]["rope_theta"],
            "attention.sliding_window_pattern": slides,
            "attention.head_count_kv": [
                keys if sliding else c.get("num_global_key_value_heads", keys) for sliding in slides
            ],
            "feed_forward_length": [
                c["intermediate_size"] * (1 if i < own else 2) for i in range(len(kinds))
            ],
        }
    if architecture.startswith("nemotron"):
        inner, kinds = c.get("moe_intermediate_size", c["intermediate_size"]), nemotron_pattern(c)
        return {
            "attention.head_count_kv": [keys * (kind == "*") for kind in kinds],
            "feed_forward_length": [inner * (kind in "-E") for kind in kinds],
            "attention.layer_norm_epsilon": c["layer_norm_epsilon"],
            "ssm.inner_size": c["mamba_num_heads"] * c["mamba_head_dim"],
            **({"expert_weights_norm": True} if "E" in kinds else {}),
        }
    if architecture.startswith("lfm2"):
        return {
            "attention.head_count_kv": [keys * (kind != "conv") for kind in kinds],
            "feed_forward_length": lfm_inner(c),
            **({"expert_gating_func": 2} if "num_experts" in c else {}),
        }
    if architecture == "qwen4exp":
        ratios = [c["indexer_compress_ratio"] * (kind != "linear_attention") for kind in kinds]
        return {"attention.compress_ratios": ratios} | _ngram_settings(c)
    if architecture == "deepseek2":
        turned = c["qk_rope_head_dim"]
        return {
            "vocab_size": c["vocab_size"],
            "attention.head_count_kv": 1,
            "attention.key_length": c["kv_lora_rank"] + turned,
            "attention.value_length": c["kv_lora_rank"],
            "attention.key_length_mla": c["qk_nope_head_dim"] + turned,
            "attention.value_length_mla": c["v_head_dim"],
            "rope.dimension_count": turned,
            "expert_gating_func": 2,
            "expert_weights_norm": True,
        }
    if architecture == "glm4moe":
        return {"expert_gating_func": 2, "expert_weights_norm": c.get("norm_topk_prob", True)}
    if architecture in ("gpt-oss", "minimax-m2"):
        gating = {"expert_gating_func": 2} if architecture == "minimax-m2" else {}
        return {"expert_feed_forward_length": c["intermediate_size"], **gating}
    return {}


def _ngram_settings(c):
    if not c.get("ple_layer_ids"):
        return {}
    multipliers, sizes, offsets = map(Wide, ngram_hashes(c).values())
    return {
        "ple.layers": [layer - 1 for layer in c["ple_layer_ids"]],
        "ple.ngram_size": c["ngram_size"],
        "ple.heads_per_ngram": c["heads_per_ngram"],
        "ple.conv_kernel": c["ple_conv_kernel_size"],
        "ple.eos_token_id": c["eos_token_id"],
        "ple.layer_multipliers": multipliers,
        "ple.head_offsets": offsets,
        "ple.head_vocab_sizes": sizes,
        "embedding_length_per_layer_input": c["ple_embed_dim"] // len(sizes),
    }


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
    if rope.get("rope_type") == "proportional":
        pairs = np.arange(config["global_head_dim"] // 2)
        turning = pairs < len(pairs) * rope["partial_rotary_factor"]
        yield "rope_freqs.weight", np.where(turning, 1, 1e30).astype(np.float32)
    tables = {"gemm": GEMMA_NAMES, "nemo": NEMOTRON_NAMES, "lfm2": LFM_NAMES}
    tables |= {"glm4": GLM_NAMES, "mini": MINIMAX_NAMES, "gpt-": GPT_OSS_NAMES}
    tables["deep"], shards = LATENT_NAMES, {}
    for source, w in _stacked(_floats(folder)):
        pattern = (
            r"(?:model\.|backbone\.)?(?:language_model\.)?(?:layers\.(\d+)\.)?(.*?)(?:\.weight)?"
        )
        layer, part = re.fullmatch(pattern, source).groups()
        if "ple_embedding" in part:  # its integers are among the settings
            shards |= {int(part.rpartition("_")[2]): w} if "shard_" in part else {}
            continue
        name, block = tables.get(architecture[:4], NAMES)[part], f"blk.{layer}." if layer else ""
        if name == "ssm_in" and architecture == "qwen3next":
            yield from _unfused(config, block, w)
            continue
        if name == "indexer.qk_proj":
            q, k = np.split(w, [-config["indexer_head_dim"]])
            yield from ((f"{block}indexer.q_proj.weight", q), (f"{block}indexer.k_proj.weight", k))
            continue
        if name == "attn_kv_b":
            by_head = w.reshape(config["num_attention_heads"], -1, w.shape[1])
            k, v = np.split(by_head, [config["qk_nope_head_dim"]], 1)
            yield f"{block}attn_k_b.weight", np.ascontiguousarray(k.swapaxes(1, 2))
            yield f"{block}attn_v_b.weight", np.ascontiguousarray(v)
            continue
        if architecture == "gpt-oss" and "_exps" in name:
            yield from _parted(block + name + ("" if "." in name else ".weight"), w)
            continue
        if architecture in ("qwen35", "qwen35moe", "qwen3next", "qwen4exp"):
            name, w = _qwen(config, name, w)
        elif name.removesuffix(".bias") in ("attn_q", "attn_k") and architecture.startswith(
            PERMUTED
        ):
            w = w.reshape(-1, 2, dim // 2, *w.shape[1:]).swapaxes(1, 2).reshape(w.shape)
        elif name in ("ssm_conv1d", "shortconv.conv"):
            w = w[:, 0]
        elif name in ("ssm_a", "ssm_d"):
            w = (w if name == "ssm_d" else -np.exp(w))[:, None]
        elif name == "ssm_norm":
            w = w.reshape(config["n_groups"], -1)
        if name == "ffn_gate_up_exps" and architecture != "gemma4":
            for half, rows in zip(("gate", "up"), np.split(w, 2, axis=1), strict=True):
                yield f"{block}ffn_{half}_exps.weight", rows
        else:
            bare = name.endswith(("ssm_a", "ssm_d", ".bias", ".scale"))
            yield block + name + ("" if bare else ".weight"), w
    if shards:
        yield "per_layer_token_embd.weight", np.concatenate([shards[n] for n in sorted(shards)])


def _parted(name, w):
    """gpt-oss's experts are transposed, and the rows of gate and up take turns."""
    w = w.swapaxes(1, 2) if w.ndim == 3 else w
    for first, half in enumerate(("gate", "up")) if "gate_up" in name else ():
        yield name.replace("gate_up", half), np.ascontiguousarray(w[:, first::2])
    if "down" in name:
        yield name, np.ascontiguousarray(w)


def _stacked(tensors):
    """Experts that are stored one to a tensor come last, as one."""
    stacks = {}
    for name, w in tensors:
        if match := re.fullmatch(r"(.*experts\.)(\d+)\.(.*)", name):
            stacks.setdefault(match[1] + match[3], {})[int(match[2])] = w
        else:
            yield name, w
    for name, stack in stacks.items():
        yield name, np.stack([stack[e] for e in range(len(stack))])


def _llama3_divisors(rope, dim):
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, dim, 2) / dim)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    blend = ((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low)).clip(
        0, 1
    )
    return (1 / ((1 - blend) / rope["factor"] + blend)).astype(np.float32)


def _unfused(c, block, w):
    key_heads, key_dim = c["linear_num_key_heads"], c["linear_key_head_dim"]
    values = c["linear_num_value_heads"] // key_heads * c["linear_value_head_dim"]
    cuts = np.cumsum([key_dim, key_dim, values])
    parts = np.split(w.reshape(key_heads, -1, w.shape[1]), cuts, axis=1)
    *qkv, z = (part.reshape(-1, w.shape[1]) for part in parts)
    yield f"{block}attn_qkv.weight", np.concatenate(qkv)
    yield f"{block}attn_gate.weight", z


def _qwen(config, name, w):
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tiled(rows):
        grouped = rows.reshape(key_heads, heads // key_heads, -1)
        return (
            rows
            if config["model_type"] == "qwen3_next"
            else grouped.swapaxes(0, 1).reshape(rows.shape)
        )

    if name == "ple_conv1d":
        return name, w[:, 0]
    if "norm" in name and name != "ssm_norm":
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
