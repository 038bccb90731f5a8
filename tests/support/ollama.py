"""Writes a Hugging Face folder as Ollama's converter does, and keeps models as Ollama does.

It follows that converter's source, and shares no map with mag or with `convert`.
"""

import hashlib
import json
import re
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.support.convert import write_gguf

# The others come to Ollama from llama.cpp's converter.
FAMILIES = (
    *("llama", "ministral3", "qwen2", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe"),
    *("gemma4", "gemma4moe", "glm4moelite", "gpt_oss", "nemotron_h", "nemotron_h_moe"),
    *("lfm2", "lfm2moe"),
)
_USUAL = {
    "lm_head": "output",
    **dict.fromkeys(("model.embed_tokens", "model.language_model.embed_tokens"), "token_embd"),
    **dict.fromkeys(("model.norm", "model.language_model.norm"), "output_norm"),
    **dict.fromkeys(("model.layers", "model.language_model.layers"), "blk"),
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate", "up", "down", "gate_up")},
    "mlp.gate": "ffn_gate_inp",
}


def convert(folder, path, *, early=False, edit=None):
    """In float32. `early` is for the layout of a family's first files, which are still in use."""
    whole = json.loads((folder / "config.json").read_text())
    config = whole | whole.get("text_config", {}) | {"model_type": whole["model_type"]}
    tensors = _merged(load_file(folder / "model.safetensors"))
    architecture, settings, tensors = _CONVERTERS[config["model_type"]](config, tensors, early)
    metadata = {"general.architecture": architecture, **_tokenizer(folder, config, architecture)}
    metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
    if edit:
        edit(metadata, tensors)
    entries = [(name, np.ascontiguousarray(np.atleast_1d(w)), "F32") for name, w in tensors.items()]
    return write_gguf(path, metadata, entries)


def keep(store, name, *weights, renderer="", **layers):
    """Adds a model to Ollama's folder, and returns its manifest. A layer is a file or content."""

    def blob(content):
        if isinstance(content, Path):
            content = content.read_bytes()
        elif not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        if not (path := store / "blobs" / f"sha256-{digest}").exists():
            path.write_bytes(content)
        return {"digest": f"sha256:{digest}", "size": len(content)}

    kinds = [*(("model", each) for each in weights), *layers.items()]
    manifest = {
        "schemaVersion": 2,
        "config": blob({"model_format": "gguf"} | ({"renderer": renderer} if renderer else {})),
        "layers": [{"mediaType": f"application/vnd.ollama.image.{k}"} | blob(v) for k, v in kinds],
    }
    path = store.joinpath("manifests/registry.ollama.ai/library", *name.split(":"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path


def first_mxfp4(values):
    """A stack as blocks of Ollama's own type 4: an exponent, and then the codes in order."""
    blocks = gguf.quantize(values, gguf.GGMLQuantizationType.MXFP4).reshape(-1, 17)
    codes = np.concatenate([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], axis=1)
    blocks[:, 1:] = codes[:, 0::2] | codes[:, 1::2] << 4
    return blocks.reshape(*values.shape[:-1], -1)


def _tokenizer(folder, config, architecture):
    """It reads no chat_template.jinja, where the families' templates now are."""
    source = json.loads((folder / "tokenizer.json").read_text())
    roles = json.loads((folder / "tokenizer_config.json").read_text())
    entries = {i: (text, 1) for text, i in source["model"]["vocab"].items()}
    entries |= {t["id"]: (t["content"], 3 if t["special"] else 4) for t in source["added_tokens"]}
    padding = [(f"[PAD{n}]", 4) for n in range(config["vocab_size"] - len(entries))]
    tokens, types = map(list, zip(*(entries[i] for i in sorted(entries)), *padding, strict=True))
    named = {"qwen2": "qwen2", "qwen3": "qwen2", "qwen3moe": "qwen2", "glm4moelite": "glm4"}
    named |= {"qwen35": "qwen35", "qwen35moe": "qwen35", "llama": "llama-bpe", "gemma4": "gpt-2"}
    own = {
        "model": "gpt2",
        "pre": named.get(architecture, "default"),
        "tokens": tokens,
        "scores": [*map(float, range(len(entries))), *[-1.0] * len(padding)],
        "token_type": types,
        "merges": [" ".join(merge) for merge in source["model"]["merges"]],
    }
    for role in ("bos", "eos"):
        own |= {
            f"{role}_token_id": tokens.index(roles[f"{role}_token"]),
            f"add_{role}_token": False,
        }
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def _merged(tensors):
    result, stacks = {}, {}
    for name, w in tensors.items():
        if match := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            stacks.setdefault(match[1] + match[3], {})[int(match[2])] = w
        else:
            result[name] = w
    return result | {name: np.stack([s[e] for e in sorted(s)]) for name, s in stacks.items()}


def _renamed(tensors, names=()):
    """In one pass, as Go's replacer does. Stacks of experts get the suffix that they lack."""
    names = _USUAL | dict(names)
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
    renamed = {pattern.sub(lambda match: names[match[0]], n): w for n, w in tensors.items()}
    return {name + ".weight" * name.endswith("_exps"): w for name, w in renamed.items()}


def _each(tensors, pattern):
    return [(name, w) for name, w in tensors.items() if re.search(pattern, name)]


def _rope(c):
    return c | (c.get("rope_parameters") or c.get("rope_scaling") or {})


def _usual(c):
    return {
        "block_count": c["num_hidden_layers"],
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c.get("intermediate_size", 0),
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": c.get("rms_norm_eps") or c.get("norm_eps", 1e-5),
        "rope.freq_base": float(_rope(c).get("rope_theta", 0)),
    } | (
        {f"attention.{x}_length": c["head_dim"] for x in ("key", "value")}
        if "head_dim" in c
        else {}
    )


def _experts(c, *, width=True):
    count = c.get("num_experts") or c.get("n_routed_experts") or c.get("num_local_experts")
    if not count:
        return {}
    used = c.get("num_experts_per_tok") or c["top_k_experts"]
    own = {"expert_feed_forward_length": c["moe_intermediate_size"]} if width else {}
    return {"expert_count": count, "expert_used_count": used} | own


def _paired(c, tensors):
    """It reorders the weights of Q and K, and not their biases."""
    for name, w in _each(tensors, r"attn_[qk]\.weight"):
        heads = c["num_attention_heads" if "attn_q" in name else "num_key_value_heads"]
        tensors[name] = w.reshape(heads, 2, -1, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
    return tensors


def _halved(tensors):
    for name, w in _each(tensors, "ffn_gate_up_exps"):
        del tensors[name]
        for own, half in zip(("gate", "up"), np.split(w, 2, axis=1), strict=True):
            tensors[name.replace("gate_up", own)] = half
    return tensors


def _llama(c, tensors, early):
    rotated = {"rope.dimension_count": c["hidden_size"] // c["num_attention_heads"]}
    return "llama", _usual(c) | rotated, _paired(c, _renamed(tensors))


def _mistral(c, tensors, early):
    rope = c.get("rope_parameters", {})
    settings = _usual(c) | {"rope.dimension_count": c["head_dim"]}
    settings |= {
        f"rope.scaling.{key}": rope.get(key, 0.0) for key in ("factor", "beta_fast", "beta_slow")
    }
    settings["rope.scaling.type"] = rope.get("rope_type", "")
    stated = {
        "mscale": "rope.scaling.mscale",
        "mscale_all_dim": "rope.scaling.mscale_all_dim",
        "original_max_position_embeddings": "rope.scaling.original_context_length",
        "llama_4_scaling_beta": "rope.scaling_beta",
    }
    settings |= {ours: rope[key] for key, ours in stated.items() if key in rope}
    return "mistral3", settings, _paired(c, _renamed(tensors))


def _qwen(c, tensors, early):
    experts = _experts(c, width=False)
    settings = _usual(c) | experts | ({"norm_top_k_prob": c["norm_topk_prob"]} if experts else {})
    return c["model_type"].replace("_", ""), settings, _halved(_renamed(tensors))


def _qwen_next(c, tensors, early):
    names = {
        "post_attention_layernorm": "post_attention_norm",
        **{f"linear_attn.{x}": f"ssm_{x}" for x in ("conv1d", "norm")},
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.dt_bias": "ssm_dt" if early else "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.out_proj": "ssm_out",
        **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        "model.visual": "v",
        "patch_embed.proj": "patch_embed",
        "blocks": "blk",
        "attn.qkv": "attn_qkv",
        "attn.proj": "attn_out",
    }
    tensors, rope = _halved(_renamed(tensors, names)), _rope(c)
    keys, values = c["linear_num_key_heads"], c["linear_num_value_heads"]
    key_dim, dim = c["linear_key_head_dim"], c["linear_value_head_dim"]
    reorders = c["model_type"] != "qwen3_next"

    def reordered(w, skip=0):
        rows = w[skip:].reshape(keys, values // keys, -1).swapaxes(0, 1).reshape(w[skip:].shape)
        return np.concatenate([w[:skip], rows]) if reorders else w

    for name, w in list(tensors.items()):
        if name.startswith("v."):
            _qwen_vision(tensors, name, w)
        elif name.endswith("ssm_in.weight"):
            cuts = np.cumsum([key_dim, key_dim, values // keys * dim])
            parts = np.split(tensors.pop(name).reshape(keys, -1, w.shape[1]), cuts, axis=1)
            *qkv, z = (part.reshape(-1, w.shape[1]) for part in parts)
            tensors[name.replace("ssm_in", "attn_qkv")] = np.concatenate(qkv)
            tensors[name.replace("ssm_in", "attn_gate")] = z
        elif name.endswith("_norm.weight") and "ssm_norm" not in name:
            tensors[name] = w + 1
        elif re.search("attn_qkv|ssm_conv1d", name):
            tensors[name] = reordered(w.reshape(len(w), -1), 2 * keys * key_dim)
        elif re.search(r"attn_gate|ssm_(alpha|beta|dt|a$)", name):
            tensors[name] = reordered(-np.exp(w) if name.endswith("ssm_a") else w)
        elif "ssm_out" in name:
            tensors[name] = reordered(w.T).T
    settings = _usual(c) | _experts(c)
    settings |= {
        "rope.dimension_count": int(c["head_dim"] * rope["partial_rotary_factor"]),
        "ssm.inner_size": values * dim,
        "ssm.state_size": key_dim,
        "ssm.group_count": keys,
        "ssm.time_step_rank": values,
        "ssm.conv_kernel": c["linear_conv_kernel_dim"],
    }
    if early:
        counts = [
            c["num_key_value_heads"] * (kind == "full_attention") for kind in c["layer_types"]
        ]
        settings["attention.head_count_kv"] = counts
    else:
        settings["full_attention_interval"] = c["full_attention_interval"]
    if reorders:
        settings |= {"ssm.v_head_reordered": True, "rope.dimension_sections": rope["mrope_section"]}
    if "num_experts" in c:
        settings["expert_shared_feed_forward_length"] = c["shared_expert_intermediate_size"]
    if v := c.get("vision_config"):
        own = {
            "block_count": "depth",
            "embedding_length": "hidden_size",
            "patch_size": "patch_size",
        }
        own |= {"attention.head_count": "num_heads", "spatial_merge_size": "spatial_merge_size"}
        settings |= {f"vision.{ours}": v[key] for ours, key in own.items()}
    architecture = "qwen35moe" if "num_experts" in c else "qwen35"
    return "qwen3next" if early and not reorders else architecture, settings, tensors


def _qwen_vision(tensors, name, w):
    if "attn_qkv" in name:
        for own, part in zip("qkv", np.split(tensors.pop(name), 3), strict=True):
            tensors[name.replace("qkv", own)] = part
    elif name == "v.patch_embed.weight":
        tensors[name] = w.reshape(-1, *w.shape[2:])


def _gemma(c, tensors, early):
    names = {
        ".linear.weight": ".weight",
        "model.vision_tower.encoder.layers": "v.blk",
        "model.vision_tower.patch_embedder.input_proj": "v.patch_embd",
        "model.vision_tower.patch_embedder.position_embedding_table": "v.position_embd.weight",
        "model.embed_vision.embedding_projection": "mm.input_projection",
        **{
            f"{root}.{theirs}": ours
            for root in ("model", "model.language_model")
            for theirs, ours in {
                "embed_tokens_per_layer": "per_layer_token_embd",
                "per_layer_model_projection": "per_layer_model_proj",
                "per_layer_projection_norm": "per_layer_proj_norm",
            }.items()
        },
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_gate_inp.per_expert_scale"
        if early
        else "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps",
        "experts.down_proj": "ffn_down_exps",
        "layer_scalar": "layer_output_scale.weight",
    } | ({} if early else {"model.vision_tower.std_": "v.std_"})
    tensors = _halved(_renamed(tensors, names)) if early else _renamed(tensors, names)
    blocks = {"attn_norm": "ln1", "ffn_norm": "ln2", "attn_output": "attn_out"}
    blocks |= {"post_attention_norm": "attn_post_norm", "post_ffw_norm": "ffn_post_norm"}
    for name, _ in _each(tensors, r"^v\.blk"):
        tensors[".".join(blocks.get(part, part) for part in name.split("."))] = tensors.pop(name)
    wide, ropes, kinds = c["global_head_dim"], c["rope_parameters"], c["layer_types"]
    turning = np.arange(wide // 2) < wide * ropes["full_attention"]["partial_rotary_factor"] / 2
    tensors["rope_freqs.weight"] = np.where(turning, 1, 1e30).astype(np.float32)
    slides, shared = (
        [kind == "sliding_attention" for kind in kinds],
        c.get("num_kv_shared_layers", 0),
    )
    settings = _usual(c) | _experts(c)
    settings |= {
        **dict.fromkeys(
            ("attention.key_length", "attention.value_length", "rope.dimension_count"), wide
        ),
        **dict.fromkeys(("attention.key_length_swa", "rope.dimension_count_swa"), c["head_dim"]),
        "rope.freq_base": ropes["full_attention"]["rope_theta"],
        "rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
        "attention.sliding_window": c["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": shared,
        "final_logit_softcapping": c["final_logit_softcapping"],
        "embedding_length_per_layer_input": c["hidden_size_per_layer_input"],
    }
    if c.get("use_double_wide_mlp"):
        inner = c["intermediate_size"]
        settings["feed_forward_length"] = [inner] * (len(kinds) - shared) + [2 * inner] * shared
    if fewer := c.get("num_global_key_value_heads"):
        settings["attention.head_count_kv"] = [
            c["num_key_value_heads"] if s else fewer for s in slides
        ]
    if v := c.get("vision_config"):
        own = {"block_count": "num_hidden_layers", "embedding_length": "hidden_size"}
        own |= {"attention.head_count": "num_attention_heads", "patch_size": "patch_size"}
        own |= {
            "feed_forward_length": "intermediate_size",
            "projector.scale_factor": "pooling_kernel_size",
        }
        settings |= {f"vision.{ours}": v[key] for ours, key in own.items()}
        kernel = tensors["v.patch_embd.weight"].reshape(-1, v["patch_size"], v["patch_size"], 3)
        tensors["v.patch_embd.weight"] = kernel.transpose(0, 3, 1, 2)
    return "gemma4", settings, tensors


def _gpt_oss(c, tensors, early):
    """`early`: from OpenAI's own checkpoint, whose Q, K and V are one, as are gate and up."""
    names = {
        "self_attn.o_proj": "attn_out",
        "self_attn.sinks": "attn_sinks",
        "mlp.router": "ffn_gate_inp",
    }
    names |= {f"mlp.experts.{x}_proj_bias": f"ffn_{x}_exps.bias" for x in ("gate_up", "down")}
    tensors = _renamed(tensors, names)
    tensors |= {name: w.swapaxes(1, 2) for name, w in _each(tensors, r"_exps\.weight")}
    for name, w in _each(tensors, r"attn_q\." if early else "gate_up"):
        if early:
            parts = [tensors.pop(name.replace("attn_q", f"attn_{x}")) for x in "qkv"]
            tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
        else:
            tensors[name.replace("gate_up", "gate")] = tensors.pop(name)[:, 0::2]
            tensors[name.replace("gate_up", "up")] = w[:, 1::2]
    settings = _usual(c) | _experts(c, width=False)
    settings |= {
        "attention.sliding_window": c["sliding_window"],
        "rope.scaling.factor": _rope(c)["factor"],
        "rope.scaling.original_context_length": _rope(c)["original_max_position_embeddings"],
    }
    return "gptoss", settings, tensors


def _glm(c, tensors, early):
    names = {
        **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q_a", "q_b", "kv_b")},
        **{f"self_attn.{x}_a_layernorm": f"attn_{x}_a_norm" for x in ("q", "kv")},
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        **{f"mlp.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    }
    tensors, plain, turned = (
        _halved(_renamed(tensors, names)),
        c["qk_nope_head_dim"],
        c["qk_rope_head_dim"],
    )
    settings = _usual(c) | _experts(c)
    settings |= {
        "attention.key_length": plain + turned,
        "attention.value_length": c["v_head_dim"],
        "attention.kv_lora_rank": c["kv_lora_rank"],
        "attention.q_lora_rank": c["q_lora_rank"],
        "expert_shared_count": c["n_shared_experts"],
        "expert_gating_func": 2,
        "expert_weights_norm": c["norm_topk_prob"],
        "expert_weights_scale": c["routed_scaling_factor"],
        "leading_dense_block_count": c["first_k_dense_replace"],
        "rope.dimension_count": turned,
    }
    for name, w in () if early else _each(tensors, "attn_kv_b"):
        by_head = tensors.pop(name).reshape(c["num_attention_heads"], -1, w.shape[1])
        tensors[name.replace("kv_b", "k_b")] = by_head[:, :plain].swapaxes(1, 2)
        tensors[name.replace("kv_b", "v_b")] = by_head[:, plain:]
        settings["attention.key_length_mla"] = c["kv_lora_rank"] + turned
        settings["attention.value_length_mla"] = c["kv_lora_rank"]
    return "glm4moelite", settings, tensors


def _nemotron(c, tensors, early):
    names = {
        "backbone.embeddings": "token_embd",
        "backbone.norm_f": "output_norm",
        "backbone.layers": "blk",
        **{f"mixer.{x}_proj": f"ssm_{x}" for x in ("in", "out")},
        **{f"mixer.{x}": f"ssm_{x}" for x in ("conv1d", "norm.weight")},
        "mixer.dt_bias": "ssm_dt.bias",
        "mixer.A_log": "ssm_a",
        "mixer.D": "ssm_d",
        **{f"mixer.{x}_proj": f"attn_{x}" for x in "qkv"},
        "mixer.o_proj": "attn_output",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.gate": "ffn_gate_inp",
        "mixer.fc1_latent_proj": "ffn_latent_in",
        "mixer.fc2_latent_proj": "ffn_latent_out",
        **{f"mixer.{x}_proj": f"ffn_{x}" for x in ("up", "down")},
        **{f"mixer.experts.{x}_proj": f"ffn_{x}_exps" for x in ("up", "down")},
        **{f"mixer.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("up", "down")},
        ".norm.weight": ".attn_norm.weight",
    }
    tensors, kinds, experts = _renamed(tensors, names), c["hybrid_override_pattern"], _experts(c)
    tensors |= {name: -np.exp(w)[:, None] for name, w in _each(tensors, "ssm_a$")}
    tensors |= {name: w[:, None] for name, w in _each(tensors, "ssm_d$")}
    tensors |= {name: w.reshape(c["n_groups"], -1) for name, w in _each(tensors, "ssm_norm")}
    tensors |= {name: w[:, 0] for name, w in _each(tensors, "ssm_conv1d.weight")}
    widths = {"-": c["intermediate_size"], "E": c.get("moe_intermediate_size")}
    settings = _usual(c) | experts
    settings |= {
        "attention.head_count_kv": [c["num_key_value_heads"] * (kind == "*") for kind in kinds],
        "feed_forward_length": [widths.get(kind, 0) for kind in kinds],
        "ssm.conv_kernel": c["conv_kernel"],
        "ssm.inner_size": c["mamba_num_heads"] * c["mamba_head_dim"],
        "ssm.state_size": c["ssm_state_size"],
        "ssm.group_count": c["n_groups"],
        "ssm.time_step_rank": c["mamba_num_heads"],
    }
    if experts:
        settings["expert_shared_feed_forward_length"] = c["moe_shared_expert_intermediate_size"]
        settings["expert_weights_norm"] = c["norm_topk_prob"]
        settings["expert_weights_scale"] = c["routed_scaling_factor"]
    return "nemotron_h" + "_moe" * bool(experts), settings, tensors


def _lfm(c, tensors, early):
    names = {
        "model.embedding_norm": "output_norm" if early else "token_embd_norm",
        "lm_head": "lm_head",
        "operator_norm": "attn_norm",
        "self_attn.out_proj": "attn_output",
        **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in "qk"},
        **{f"conv.{x}": f"shortconv.{x}" for x in ("conv", "in_proj", "out_proj")},
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
        **{
            f"feed_forward.{owner}{w}": f"ffn_{x}{suffix}"
            for owner, suffix in (("", ""), ("experts.", "_exps"))
            for w, x in (("w1", "gate"), ("w2", "down"), ("w3", "up"))
        },
    }
    tensors, experts = _renamed(tensors, names), _experts(c)
    tensors |= {name: w[:, 0] for name, w in _each(tensors, "shortconv.conv")}
    settings = _usual(c) | experts
    settings |= {
        "feed_forward_length": c.get("intermediate_size") or c["block_ff_dim"],
        "attention.head_count_kv": [
            c["num_key_value_heads"] * (k != "conv") for k in c["layer_types"]
        ],
        "shortconv.l_cache": c["conv_L_cache"],
    }
    if experts:
        settings |= {"leading_dense_block_count": c["num_dense_layers"], "expert_gating_func": 2}
    return "lfm2" + "moe" * bool(experts), settings, tensors


_CONVERTERS = {
    "llama": _llama,
    "ministral3": _mistral,
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), _qwen),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), _qwen_next),
    "gemma4": _gemma,
    "gpt_oss": _gpt_oss,
    "glm4_moe_lite": _glm,
    "nemotron_h": _nemotron,
    **dict.fromkeys(("lfm2", "lfm2_moe"), _lfm),
}
