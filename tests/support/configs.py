"""The text settings of a tiny model of each family, under the published keys."""

SLIDING, FULL = "sliding_attention", "full_attention"


def routes(family):
    return family.endswith("moe") or family in (
        "qwen3next",
        "minimax_m2",
        "gpt_oss",
        "qwen4exp",
        "glm4moelite",
    )


def realistic_routing(family):
    """Eight experts a token, as real models have. With two, one tie that rounding turns the other
    way changes half of a layer's output, and swamps what a comparison is looking for."""
    count = {"granitemoe": "num_local_experts", "nemotron_h_moe": "n_routed_experts"}
    count |= {"glm4moe": "n_routed_experts", "minimax_m2": "num_local_experts"}
    count |= {"gpt_oss": "num_local_experts", "glm4moelite": "n_routed_experts"}
    active = "top_k_experts" if family == "gemma4moe" else "num_experts_per_tok"
    return {count.get(family, "num_experts"): 16, active: 8} if routes(family) else {}


def tiny_config(family):
    common = {
        "model_type": family,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }
    qwen = {
        "head_dim": 64,
        "full_attention_interval": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [3, 3, 2],
        },
    }
    llama = {"intermediate_size": 96, "rope_theta": 50000.0}
    granite = {
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.125,
        "logits_scaling": 1.25,
    }
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    shared = {"shared_expert_intermediate_size": 96}
    qwen3 = llama | {"head_dim": 64}  # which is not the width over the heads
    gemma = {
        "model_type": "gemma4",
        "tie_word_embeddings": True,
        "intermediate_size": 96,
        "head_dim": 32,
        "global_head_dim": 64,
        "sliding_window": 48,
        "final_logit_softcapping": 8.0,
        "hidden_size_per_layer_input": 0,
        "layer_types": [SLIDING, FULL],
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 5000.0},
            FULL: {"rope_type": "proportional", "rope_theta": 200.0, "partial_rotary_factor": 0.25},
        },
    }
    edge = {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
    }
    keys_as_values = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
    }
    gemma_experts = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    nemotron = {
        "model_type": "nemotron_h",
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M*-M",
        "layer_norm_epsilon": 1e-5,
        "intermediate_size": 96,
        "head_dim": 64,
        "rope_theta": 10000,  # which the published configs have, and nothing uses
        "mamba_num_heads": 6,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 32,
        "conv_kernel": 4,
        "chunk_size": 32,
    }
    nemotron_experts = {
        "hybrid_override_pattern": "ME*E",
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 96,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
    }
    lfm = {
        "num_hidden_layers": 3,
        "layer_types": ["conv", FULL, "conv"],
        "norm_eps": 1e-5,
        "conv_L_cache": 3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
    }
    adjusted = {"block_ff_dim": 128, "block_auto_adjust_ff_dim": True, "block_multiple_of": 32}
    lfm_experts = {"model_type": "lfm2_moe", "intermediate_size": 96, "num_dense_layers": 1}
    glm = {
        "model_type": "glm4_moe",
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 4,
        "n_shared_experts": 2,
        "n_group": 1,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
    }
    minimax = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rotary_dim": 32,
        "intermediate_size": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "scoring_func": "sigmoid",
    }
    gpt_oss = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "intermediate_size": 96,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 48,
        "layer_types": ["sliding_attention", "full_attention"],
        "attention_bias": True,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 96,
            "truncate": False,
        },
    }
    mistral_rope = {
        "rope_type": "yarn",
        "rope_theta": 50000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 48,
        "mscale": 1.0,
        "mscale_all_dim": 0.5,
        "llama_4_scaling_beta": 0.1,
    }
    plain_rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25}
    qwen_next = {"model_type": "qwen3_next", "rope_parameters": plain_rope, "norm_topk_prob": True}
    qwen4 = {
        "hc_count": 4,
        "hc_lowrank": 32,
        "indexer_n_heads": 12,  # so that no block ties with another at a score of zero
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 96,
        "indexer_compress_ratio": 4,
        "output_gate_type": "sigmoid",
    }
    ngrams = {
        "ple_layer_ids": [1],
        "ple_embed_dim": 128,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 90,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": 4,
    }
    latent = {
        "model_type": "glm4_moe_lite",
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "q_lora_rank": 96,
        "kv_lora_rank": 64,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 96,
        "v_head_dim": 32,
        "partial_rotary_factor": 1.0,
        "attention_bias": False,
        "use_qk_norm": None,
    }
    own = {
        "qwen4exp": qwen | experts | shared | qwen4 | ngrams | {"model_type": "qwen4_exp"},
        "qwen4moe": qwen | experts | shared | qwen4 | ngrams | {"model_type": "qwen4_moe"},
        "qwen4": qwen | qwen4 | {"intermediate_size": 96},
        "glm4moelite": llama | glm | latent,
        "smollm3": llama
        | {"num_hidden_layers": 5, "no_rope_layers": [1, 1, 1, 0, 1], "pad_token_id": 0},
        "ministral3": {"intermediate_size": 96, "head_dim": 64, "rope_parameters": mistral_rope},
        "qwen3next": qwen | experts | shared | qwen_next,
        "glm4moe": qwen3 | glm,
        "minimax_m2": qwen3 | minimax,
        "gpt_oss": gpt_oss,
        "llama": llama,
        "granite": llama | granite,
        "granitemoe": llama | granite | {"num_local_experts": 4, "num_experts_per_tok": 2},
        "qwen2": llama | {"sliding_window": 32, "use_sliding_window": False},
        "qwen3": qwen3,
        "qwen3moe": qwen3 | experts | {"model_type": "qwen3_moe", "norm_topk_prob": True},
        "qwen35": qwen | {"model_type": "qwen3_5", "intermediate_size": 96},
        "qwen35moe": qwen | experts | shared | {"model_type": "qwen3_5_moe"},
        "gemma4": gemma | edge,
        "gemma4unified": gemma | keys_as_values | {"model_type": "gemma4_unified"},
        "gemma4moe": gemma | keys_as_values | gemma_experts | {"enable_moe_block": True},
        "nemotron_h": nemotron,
        "nemotron_h_moe": nemotron | nemotron_experts,
        "lfm2": lfm | adjusted,
        "lfm2moe": lfm | experts | lfm_experts,
    }
    if family.startswith(("nemotron", "lfm")):
        del common["rms_norm_eps"]
    return common | own[family]
