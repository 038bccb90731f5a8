"""Models for tests: tiny seeded random ones in the published spellings, and real ones."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from mag import library
from tests.support.convert import convert

FAMILIES = ("llama", "granitemoe", "qwen3", "qwen3moe", "qwen35", "qwen35moe")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
USER_DEFINED = ("<think>", "</think>", "<tool_call>", "</tool_call>")
PLAIN_TOKENS = 257  # a token for each byte, whose id is the byte, and "~~"
VOCABULARY = PLAIN_TOKENS + len(CONTROL) + len(USER_DEFINED)


def realistic_routing(family):
    """Eight experts a token, as real models have. With two, one tie that rounding turns the other
    way changes half of a layer's output, and swamps what a comparison is looking for."""
    key = "num_local_experts" if family == "granitemoe" else "num_experts"
    return {key: 16, "num_experts_per_tok": 8} if family.endswith("moe") else {}


def real_model(hub_id):
    """The folder of a real model, downloaded if need be. For tests marked `weights`."""
    return library.resolve(hub_id).path


def shared_file(name):
    """A published config or template, which the repository does not carry."""
    path = Path(__file__).parents[3] / "shared" / "models" / name
    if not path.exists():
        pytest.skip(f"needs {path}")
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def tiny_model(
    folder,
    family="llama",
    format="gguf",
    context=4096,
    *,
    seed=0,
    template=CHATML,
    settings=None,
    **gguf_options,
):
    """Writes `folder`/tiny-FAMILY, or that name with .gguf (Q8_0, unless `kind` says otherwise).

    Special tokens get logits near zero, far below the best, so a reply runs to its limit.
    `settings` overrides entries of config.json; `gguf_options` are those of `convert`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = _config(family) | {"max_position_embeddings": context} | (settings or {})
    if format == "hf":
        return _write_folder(folder / f"tiny-{family}", family, config, seed, template)
    with tempfile.TemporaryDirectory() as scratch:
        source = _write_folder(Path(scratch), family, config, seed, template)
        options = {"pre": "gpt-2", "kind": "Q8_0"} | gguf_options
        return convert(source, folder / f"tiny-{family}.gguf", **options)


def _config(family):
    common = {
        "model_type": family,
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": PLAIN_TOKENS,
        "eos_token_id": PLAIN_TOKENS,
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
    own = {
        "llama": llama,
        "granite": llama | granite,
        "granitemoe": llama | granite | {"num_local_experts": 4, "num_experts_per_tok": 2},
        "qwen3": qwen3,
        "qwen3moe": qwen3 | experts | {"model_type": "qwen3_moe", "norm_topk_prob": True},
        "qwen35": qwen | {"model_type": "qwen3_5", "intermediate_size": 96},
        "qwen35moe": qwen | experts | shared | {"model_type": "qwen3_5_moe"},
    }
    return common | own[family]


def hf_shapes(config):
    """Every tensor's name and shape in a published checkpoint of these (text) settings."""
    qwen = "linear_key_head_dim" in config
    root, width = "model.language_model." if qwen else "model.", config["hidden_size"]
    shapes = {
        f"{root}embed_tokens.weight": (config["vocab_size"], width),
        f"{root}norm.weight": (width,),
    }
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = config["vocab_size"], width
    for i in range(config["num_hidden_layers"]):
        recurrent = qwen and config["layer_types"][i] == "linear_attention"
        layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
        layer |= _delta_shapes(config) if recurrent else _attention_shapes(config, qwen)
        layer |= _feed_forward_shapes(config)
        shapes |= {f"{root}layers.{i}.{name}": shape for name, shape in layer.items()}
    return shapes


def _attention_shapes(c, gated):
    width, heads = c["hidden_size"], c["num_attention_heads"]
    dim = c.get("head_dim", width // heads)
    shapes = {
        "q_proj": (heads * dim * (1 + gated), width),
        "k_proj": (c["num_key_value_heads"] * dim, width),
        "v_proj": (c["num_key_value_heads"] * dim, width),
        "o_proj": (width, heads * dim),
        **({"q_norm": (dim,), "k_norm": (dim,)} if c["model_type"].startswith("qwen") else {}),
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
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _feed_forward_shapes(c):
    width = c["hidden_size"]

    def mlp(prefix, inner):
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"{prefix}.{name}_proj.weight": shape for name, shape in shapes.items()}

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
            **mlp("mlp.shared_expert", c["shared_expert_intermediate_size"]),
        }
    return mlp("mlp", c["intermediate_size"])


def _random(rng, name, shape, qwen):
    values = rng.standard_normal(shape, np.float32)
    if name.endswith("norm.weight"):
        return 0.2 * values + (0 if qwen and "linear_attn" not in name else 1)
    if name.endswith(("A_log", "dt_bias")):
        return 0.5 * values - 1.5
    if name == "lm_head.weight":
        values *= 3
        values[PLAIN_TOKENS:] *= 0.01
    return values if "embed_tokens" in name else values * shape[-1] ** -0.5


def _write_folder(folder, family, config, seed, template):
    folder.mkdir(exist_ok=True)
    rng, qwen = np.random.default_rng(seed), family.startswith("qwen35")
    tensors = {name: _random(rng, name, shape, qwen) for name, shape in hf_shapes(config).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if qwen:
        text = config | {"model_type": config["model_type"] + "_text"}
        config = {key: config[key] for key in ("model_type", "tie_word_embeddings")}
        config["text_config"] = text
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(b) if chr(b) in alphabet else next(stand_ins) for b in range(256)]
    vocabulary = {token: i for i, token in enumerate([*letters, "~~"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("~", "~")]))  # llama.cpp needs one merge
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [AddedToken(t, special=t in CONTROL, normalized=False) for t in CONTROL + USER_DEFINED]
    )
    return tokenizer
