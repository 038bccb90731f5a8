"""The tensors of published safetensors checkpoints. Shares no code with mag."""

import itertools
import math

import numpy as np

_NEMOTRON_LETTERS = {"mamba": "M", "attention": "*", "mlp": "-", "moe": "E"}


def hf_shapes(config):
    """Every tensor's name and shape, for these (text) settings."""
    kind, width, vocabulary = config["model_type"], config["hidden_size"], config["vocab_size"]
    root, embedding, norm, layer = "model.", "embed_tokens", "norm", _decoder_layer
    if kind.startswith(("qwen3_5", "qwen4", "gemma4")):
        root = "model.language_model."
    if kind.startswith("gemma4"):
        layer = _gemma_layer
    elif kind.startswith("qwen4"):
        layer = _qwen4_layer
    elif kind in ("glm4_moe", "glm4_moe_lite", "minimax_m2"):
        layer = _minimax_layer if kind == "minimax_m2" else _glm_layer
    elif kind == "gpt_oss":
        layer = _gpt_oss_layer
    elif kind == "nemotron_h":
        root, embedding, norm, layer = "backbone.", "embeddings", "norm_f", _nemotron_layer
    elif kind.startswith("lfm2"):
        norm, layer = "embedding_norm", _lfm_layer
    shapes = {f"{root}{embedding}.weight": (vocabulary, width), f"{root}{norm}.weight": (width,)}
    if kind.startswith("qwen4"):
        del shapes[f"{root}{norm}.weight"]
        shapes |= _hyper_connection(config, f"{root}hyper_connection_mixer", injects=False)
    if not config.get("tie_embedding", config.get("tie_word_embeddings")):
        shapes["lm_head.weight"] = vocabulary, width
    if own := config.get("hidden_size_per_layer_input"):
        every = own * config["num_hidden_layers"]
        shapes[f"{root}embed_tokens_per_layer.weight"] = vocabulary, every
        shapes[f"{root}per_layer_model_projection.weight"] = every, width
        shapes[f"{root}per_layer_projection_norm.weight"] = (own,)
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"{root}layers.{i}.{name}": shape for name, shape in layer(config, i).items()}
    return shapes


def ngram_hashes(c):
    """The integers beside each n-gram table. The multipliers are not those of the usual seed."""
    tensors = {}
    for number, layer in enumerate(c.get("ple_layer_ids", ())):
        sizes, at = _head_sizes(c, number), f"model.language_model.layers.{layer - 1}.ple"
        top = 2**62 // c["vocab_size"]
        own = {
            "layer_multipliers": np.random.default_rng(number).integers(top, size=c["ngram_size"]),
            "ngram_heads_vocab_sizes": np.array(sizes),
            "ngram_heads_offsets": np.cumsum([0, *sizes[:-1]]),
        }
        tensors |= {f"{at}.ple_embedding.{name}": numbers for name, numbers in own.items()}
    return tensors


def _head_sizes(c, number):
    heads, numbers = (c["ngram_size"] - 1) * c["heads_per_ngram"], c["ngram_vocab_size_base"]
    primes = (
        n for n in itertools.count(numbers) if all(n % d for d in range(2, math.isqrt(n) + 1))
    )
    return list(itertools.islice(primes, number * heads, (number + 1) * heads))


def _hyper_connection(c, name, injects=True):
    width, rank = c["hc_count"] * c["hidden_size"], c["hc_lowrank"]
    shapes = {"hc_norm": (width,), "input_mix_weight_down": (rank, width)}
    shapes["input_mix_weight_up"] = width, rank
    if injects:
        shapes["block_inject_weight"] = c["hc_count"], width
    return {f"{name}.{part}.weight": shape for part, shape in shapes.items()}


def _qwen4_layer(c, i):
    width, every = c["hidden_size"], c["hc_count"] * c["hidden_size"]
    layer = {name: shape for name, shape in _decoder_layer(c, i).items() if "layernorm" not in name}
    for block in ("attn", "mlp"):
        layer |= _hyper_connection(c, f"{block}_hyper_connection")
    if c["layer_types"][i] != "linear_attention":
        dim, at = c["indexer_head_dim"], "self_attn.indexer"
        layer[f"{at}.index_qk_proj.weight"] = (c["indexer_n_heads"] + 1) * dim, width
        layer |= _norms(dim, f"{at}.q_layernorm", f"{at}.k_layernorm")
    if i + 1 in c.get("ple_layer_ids", ()):
        sizes, dim = _head_sizes(c, c["ple_layer_ids"].index(i + 1)), c["ple_embed_dim"]
        unit, parts = c["make_ngram_vocab_size_divisible_by"], c["split_ngram_parts"]
        shard = -(-sum(sizes) // unit) * unit // parts, dim // len(sizes)
        layer |= {
            f"ple.ple_embedding.ngram_embedding.shard_{n}.weight": shard for n in range(parts)
        }
        layer |= {"ple.key_proj.weight": (every, dim), "ple.value_proj.weight": (width, dim)}
        layer |= _norms(every, "ple.norm_key", "ple.norm_query", "ple.norm_conv")
        layer["ple.conv1d.weight"] = every, 1, c["ple_conv_kernel_size"]
    return layer


def _latent_shapes(c):
    width, heads, latent = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"]
    queries, rank = heads * (c["qk_nope_head_dim"] + c["qk_rope_head_dim"]), c.get("q_lora_rank")
    shapes = {"q_proj": (queries, width)}
    if rank:
        shapes = {"q_a_proj": (rank, width), "q_a_layernorm": (rank,), "q_b_proj": (queries, rank)}
    shapes |= {
        "kv_a_proj_with_mqa": (latent + c["qk_rope_head_dim"], width),
        "kv_a_layernorm": (latent,),
        "kv_b_proj": (heads * (c["qk_nope_head_dim"] + c["v_head_dim"]), latent),
        "o_proj": (width, heads * c["v_head_dim"]),
    }
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}


def nemotron_pattern(c):
    listed = (_NEMOTRON_LETTERS[kind] for kind in c.get("layers_block_type", ()))
    return "".join(listed) or c["hybrid_override_pattern"]


def lfm_inner(c):
    stated, multiple = c.get("block_ff_dim", c.get("intermediate_size")), c.get("block_multiple_of")
    if not c.get("block_auto_adjust_ff_dim"):
        return stated
    return (int(stated * 2 / 3) + multiple - 1) // multiple * multiple


def _norms(width, *names):
    return {f"{name}.weight": (width,) for name in names}


def _mlp(width, prefix, inner, names=("gate_proj", "up_proj", "down_proj")):
    *into, back = (f"{prefix}.{name}.weight" for name in names)
    return dict.fromkeys(into, (inner, width)) | {back: (width, inner)}


def _decoder_layer(c, i):
    qwen = "linear_key_head_dim" in c
    layer = _norms(c["hidden_size"], "input_layernorm", "post_attention_layernorm")
    recurrent = qwen and c["layer_types"][i] == "linear_attention"
    layer |= _delta_shapes(c) if recurrent else _attention_shapes(c, qwen)
    layer |= _feed_forward_shapes(c)
    biased = [f"self_attn.{x}_proj" for x in "qkvo" if c.get("attention_bias")]
    biased += [f"self_attn.{x}_proj" for x in "qkv" if c["model_type"] == "qwen2"]
    biased += [f"mlp.{x}_proj" for x in ("gate", "up", "down") if c.get("mlp_bias")]
    return layer | {f"{name}.bias": layer[f"{name}.weight"][:1] for name in biased}


def _glm_layer(c, i):
    width, count, inner = c["hidden_size"], c["n_routed_experts"], c["moe_intermediate_size"]
    layer = _norms(width, "input_layernorm", "post_attention_layernorm")
    layer |= _latent_shapes(c) if "kv_lora_rank" in c else _attention_shapes(c, False)
    for name in (f"self_attn.{x}_proj" for x in "qkv" if c["attention_bias"]):
        layer[f"{name}.bias"] = layer[f"{name}.weight"][:1]
    if c.get("use_qk_norm"):
        layer |= _norms(c["head_dim"], "self_attn.q_norm", "self_attn.k_norm")
    if i < c["first_k_dense_replace"]:
        return layer | _mlp(width, "mlp", c["intermediate_size"])
    for e in range(count):
        layer |= _mlp(width, f"mlp.experts.{e}", inner)
    layer |= {"mlp.gate.weight": (count, width), "mlp.gate.e_score_correction_bias": (count,)}
    return layer | _mlp(width, "mlp.shared_experts", inner * c["n_shared_experts"])


def _minimax_layer(c, i):
    width, count, moe = c["hidden_size"], c["num_local_experts"], "block_sparse_moe"
    layer = _norms(width, "input_layernorm", "post_attention_layernorm")
    layer |= _attention_shapes(c, False)
    for x in "qk":
        layer[f"self_attn.{x}_norm.weight"] = layer[f"self_attn.{x}_proj.weight"][:1]
    for e in range(count):
        layer |= _mlp(width, f"{moe}.experts.{e}", c["intermediate_size"], ("w1", "w3", "w2"))
    return layer | {
        f"{moe}.gate.weight": (count, width),
        f"{moe}.e_score_correction_bias": (count,),
    }


def _gpt_oss_layer(c, i):
    width, count, inner = c["hidden_size"], c["num_local_experts"], c["intermediate_size"]
    layer = _attention_shapes(c, False) | {"mlp.router.weight": (count, width)}
    layer |= {name.replace(".weight", ".bias"): shape[:1] for name, shape in layer.items()}
    layer |= _norms(width, "input_layernorm", "post_attention_layernorm")
    return layer | {
        "self_attn.sinks": (c["num_attention_heads"],),
        "mlp.experts.gate_up_proj": (count, width, 2 * inner),
        "mlp.experts.gate_up_proj_bias": (count, 2 * inner),
        "mlp.experts.down_proj": (count, inner, width),
        "mlp.experts.down_proj_bias": (count, width),
    }


def _gemma_layer(c, i):
    width, own = c["hidden_size"], c["hidden_size_per_layer_input"]
    shares = i >= c["num_hidden_layers"] - c.get("num_kv_shared_layers", 0)
    absent = ["k_proj", "v_proj", "k_norm"] if shares else []
    if c["layer_types"][i] == "full_attention":
        c = c | {"head_dim": c["global_head_dim"]}
        if c.get("attention_k_eq_v"):
            c["num_key_value_heads"] = c["num_global_key_value_heads"]
            absent.append("v_proj")
    attention = _attention_shapes(c, False)
    layer = {name: shape for name, shape in attention.items() if name.split(".")[1] not in absent}
    layer |= _norms(width, "input_layernorm", "post_attention_layernorm")
    layer |= _norms(width, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    doubled = 2 if shares and c["use_double_wide_mlp"] else 1
    layer |= _mlp(width, "mlp", doubled * c["intermediate_size"]) | {"layer_scalar": (1,)}
    if own:
        layer["per_layer_input_gate.weight"] = own, width
        layer["per_layer_projection.weight"] = width, own
        layer |= _norms(width, "post_per_layer_input_norm")
    if c.get("enable_moe_block"):
        count, inner = c["num_experts"], c["moe_intermediate_size"]
        layer |= _norms(width, "pre_feedforward_layernorm_2")
        layer |= _norms(width, "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
        layer |= {
            "router.proj.weight": (count, width),
            "router.scale": (width,),
            "router.per_expert_scale": (count,),
            "experts.gate_up_proj": (count, 2 * inner, width),
            "experts.down_proj": (count, width, inner),
        }
    return layer


def _nemotron_layer(c, i):
    width, kind, names = c["hidden_size"], nemotron_pattern(c)[i], ("up_proj", "down_proj")
    layer = _norms(width, "norm")
    if kind == "*":
        attention = _attention_shapes(c, False)
        return layer | {n.replace("self_attn", "mixer"): shape for n, shape in attention.items()}
    if kind == "-":
        return layer | _mlp(width, "mixer", c["intermediate_size"], names)
    if kind == "E":
        count, latent = c["n_routed_experts"], c.get("moe_latent_size")
        layer["mixer.gate.weight"] = count, width
        layer["mixer.gate.e_score_correction_bias"] = (count,)
        for e in range(count):
            layer |= _mlp(latent or width, f"mixer.experts.{e}", c["moe_intermediate_size"], names)
        if latent:
            layer |= _mlp(width, "mixer", latent, ("fc1_latent_proj", "fc2_latent_proj"))
        shared = c["moe_shared_expert_intermediate_size"]
        return layer | _mlp(width, "mixer.shared_experts", shared, names)
    heads = c["mamba_num_heads"]
    inner = heads * c["mamba_head_dim"]
    channels = inner + 2 * c["n_groups"] * c["ssm_state_size"]
    return layer | {
        "mixer.in_proj.weight": (inner + channels + heads, width),
        "mixer.conv1d.weight": (channels, 1, c["conv_kernel"]),
        "mixer.conv1d.bias": (channels,),
        **dict.fromkeys(("mixer.A_log", "mixer.D", "mixer.dt_bias"), (heads,)),
        "mixer.norm.weight": (inner,),
        "mixer.out_proj.weight": (width, inner),
    }


def _lfm_layer(c, i):
    width, names = c["hidden_size"], ("w1", "w3", "w2")
    layer = _norms(width, "operator_norm", "ffn_norm")
    if c["layer_types"][i] == "conv":
        layer["conv.in_proj.weight"] = 3 * width, width
        layer["conv.conv.weight"] = width, 1, c["conv_L_cache"]
        layer["conv.out_proj.weight"] = width, width
    else:
        attention, dim = _attention_shapes(c, False), width // c["num_attention_heads"]
        layer |= {n.replace("o_proj", "out_proj"): shape for n, shape in attention.items()}
        layer |= _norms(dim, "self_attn.q_layernorm", "self_attn.k_layernorm")
    if "num_experts" not in c or i < c["num_dense_layers"]:
        return layer | _mlp(width, "feed_forward", lfm_inner(c), names)
    for e in range(count := c["num_experts"]):
        layer |= _mlp(width, f"feed_forward.experts.{e}", c["moe_intermediate_size"], names)
    return layer | {
        "feed_forward.gate.weight": (count, width),
        "feed_forward.expert_bias": (count,),
    }


def _attention_shapes(c, gated):
    width, heads = c["hidden_size"], c["num_attention_heads"]
    dim = c.get("head_dim", width // heads)
    shapes = {
        "q_proj": (heads * dim * (1 + gated), width),
        "k_proj": (c["num_key_value_heads"] * dim, width),
        "v_proj": (c["num_key_value_heads"] * dim, width),
        "o_proj": (width, heads * dim),
        **(
            {"q_norm": (dim,), "k_norm": (dim,)}
            if c["model_type"].startswith(("qwen3", "qwen4", "gemma"))
            else {}
        ),
    }
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}


def _delta_shapes(c):
    width, heads = c["hidden_size"], c["linear_num_value_heads"]
    values = heads * c["linear_value_head_dim"]
    channels = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + values
    shapes = {
        "in_proj_qkv.weight": (channels, width),
        "in_proj_z.weight": (values, width),
        "in_proj_a.weight": (heads, width),
        "in_proj_b.weight": (heads, width),
        "conv1d.weight": (channels, 1, c["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (c["linear_value_head_dim"],),
        "out_proj.weight": (width, values),
    }
    if c["model_type"] == "qwen3_next":
        shapes = {name: shape for name, shape in shapes.items() if "in_proj" not in name}
        shapes["in_proj_qkvz.weight"] = channels + values, width
        shapes["in_proj_ba.weight"] = 2 * heads, width
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _feed_forward_shapes(c):
    width = c["hidden_size"]
    if count := c.get("num_local_experts"):
        return {
            "block_sparse_moe.router.layer.weight": (count, width),
            "block_sparse_moe.input_linear.weight": (count, 2 * c["intermediate_size"], width),
            "block_sparse_moe.output_linear.weight": (count, width, c["intermediate_size"]),
        }
    if count := c.get("num_experts"):
        routed = {
            "mlp.gate.weight": (count, width),
            "mlp.experts.gate_up_proj": (count, 2 * c["moe_intermediate_size"], width),
            "mlp.experts.down_proj": (count, width, c["moe_intermediate_size"]),
        }
        if "shared_expert_intermediate_size" not in c:
            return routed
        return routed | {
            "mlp.shared_expert_gate.weight": (1, width),
            **_mlp(width, "mlp.shared_expert", c["shared_expert_intermediate_size"]),
        }
    return _mlp(width, "mlp", c["intermediate_size"])
