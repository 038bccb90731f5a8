"""Tiny random drafters and their targets, in the published spellings. Shares no code with mag."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.configs import FULL, SLIDING, tiny_config
from tests.support.convert import NAMES, convert, write_gguf
from tests.support.models import VOCABULARY, edit_json, realistic_routing, tiny_model
from tests.support.shapes import hf_shapes

WIDTH, RANK = 64, 32


@dataclass(frozen=True)
class Pair:
    """A target and its drafter, as safetensors and as GGUF in float32."""

    kind: str
    hf: tuple[Path, Path]
    gguf: tuple[Path, Path]


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def _to_gguf(folder, edit=None):
    return convert(folder, folder.with_suffix(".gguf"), pre="gpt-2", kind="F32", edit=edit)


def _as_gguf(folder):
    """Its settings and tensors, as the converter would write them."""
    found = []
    _to_gguf(folder, lambda *both: found.extend(both))
    return found


def random_weights(shapes, seed=1):
    rng = np.random.default_rng(seed)
    made = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return {
        name: 0.2 * w + 1 if w.ndim == 1 else w * np.float32(w.shape[-1] ** -0.5)
        for name, w in made.items()
    }


def _write_folder(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_drafter(path, architecture, settings, tensors, types=()):
    """GGUF in float32, but for the tensors in `types`, which are given as their blocks."""
    metadata = {
        key if key.startswith("tokenizer.") else f"{architecture}.{key}": value
        for key, value in settings.items()
    }
    listed = (
        (name, np.ascontiguousarray(w), dict(types).get(name, "F32")) for name, w in tensors.items()
    )
    return write_gguf(path, {"general.architecture": architecture, **metadata}, listed)


def mtp(folder, family, edit=None, **settings):
    """The head's layers and last norm are also in `folder`/head, as a model for transformers."""
    qwen, glm, streams = (family.startswith(start) for start in ("qwen", "glm", "qwen4"))
    routing, own = realistic_routing(family) | settings, {"num_hidden_layers": 1}
    if qwen:
        own |= {"layer_types": [FULL]} | ({"ple_layer_ids": []} if streams else {})
    elif glm:
        own |= {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
    else:
        own = {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"}
    own |= routing
    target = tiny_model(folder, family, "hf", settings=routing)
    head = tiny_model(folder / "head", family, "hf", seed=1, settings=own)
    norms = {"enorm": (WIDTH,), "hnorm": (4 * WIDTH if streams else WIDTH,)}
    inputs = random_weights(norms | {"eh_proj": (WIDTH, 2 * WIDTH)})

    def add_block(metadata, tensors):
        architecture, (_, block) = metadata["general.architecture"], _as_gguf(head)
        layers = metadata[f"{architecture}.block_count"]
        metadata[f"{architecture}.block_count"] += 1
        metadata[f"{architecture}.nextn_predict_layers"] = 1
        if not (qwen or glm):
            metadata[f"{architecture}.attention.head_count_kv"].append(1)
            metadata[f"{architecture}.feed_forward_length"].append(32)
            block["blk.1.post_attention_norm.weight"] = block.pop("blk.1.attn_norm.weight")
        if streams:
            metadata[f"{architecture}.attention.compress_ratios"].append(4)
            mixer = {n: w for n, w in block.items() if n.startswith("output_hc")}
            block |= {n.replace("output_hc", "blk.0.nextn.hc_head"): w for n, w in mixer.items()}
        else:
            block["blk.0.nextn.shared_head_norm.weight"] = block["output_norm.weight"]
        for name, w in inputs.items():
            block[f"blk.0.nextn.{name}.weight"] = w + 1 if qwen and w.ndim == 1 else w
        tensors |= {f"blk.{layers}{n[5:]}": w for n, w in block.items() if n.startswith("blk.")}
        if edit:
            edit(metadata, tensors)

    file, block = _to_gguf(target, add_block), weights_of(head)
    added = {f"mtp.{n[n.index('layers.') :]}": w for n, w in block.items() if "layers." in n}
    if qwen:
        names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
        added |= {f"mtp.{names[name]}.weight": w for name, w in inputs.items()}
        last = {re.sub(r"^model\.(language_model\.)?", "mtp.", n): w for n, w in block.items()}
        added |= {n: w for n, w in last.items() if n.startswith(("mtp.norm", "mtp.hyper"))}
        if streams:
            halves = map(np.ascontiguousarray, np.split(added.pop("mtp.fc.weight"), 2, 1))
            added["mtp.fc_embedding.weight"], added["mtp.fc_hidden.weight"] = halves
    elif glm:
        added = {n.replace("mtp.layers.0", "model.layers.3"): w for n, w in added.items()}
        added |= {f"model.layers.3.{name}.weight": w for name, w in inputs.items()}
        added["model.layers.3.shared_head.norm.weight"] = block["model.norm.weight"]
        edit_json(target / "config.json", num_nextn_predict_layers=1)
    else:
        added |= {f"mtp.layers.0.{name}.weight": w for name, w in inputs.items()}
        added["mtp.layers.1.final_layernorm.weight"] = block["backbone.norm_f.weight"]
    save_file(weights_of(target) | added, target / "model.safetensors", {"format": "pt"})
    return Pair("mtp", (target, target), (file, file))


def assistant(folder, family, **settings):
    target = tiny_model(folder, family, "hf", settings=realistic_routing(family) | settings)
    own = settings | {
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": [SLIDING, SLIDING, FULL],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
        "enable_moe_block": False,
        **dict.fromkeys(("final_logit_softcapping", "num_experts", "top_k_experts")),
    }
    stack = tiny_model(folder / "stack", family, "hf", seed=1, settings=own)
    outer = random_weights(
        {"pre_projection.weight": (32, 2 * WIDTH), "post_projection.weight": (WIDTH, 32)}
    )

    config = json.loads((stack / "config.json").read_text())
    config |= {"model_type": "gemma4_assistant", "backbone_hidden_size": WIDTH}
    tensors = {n.replace("language_model.", ""): w for n, w in weights_of(stack).items()}
    drafter = _write_folder(folder / "assistant", config, tensors | outer)

    metadata, tensors = _as_gguf(stack)
    settings = {k.removeprefix("gemma4."): v for k, v in metadata.items() if "general." not in k}
    settings |= {"embedding_length_out": WIDTH, "nextn_predict_layers": 3}
    tensors |= {f"nextn.{name}": w for name, w in outer.items()}
    file = write_drafter(folder / "mtp-tiny.gguf", "gemma4-assistant", settings, tensors)
    return Pair("assistant", (target, drafter), (_to_gguf(target), file))


_BLOCK_NAMES = NAMES | {
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    **{f"markov_head.markov_w{n}": f"markov_w{n}" for n in (1, 2)},
    "confidence_head.proj": "conf_proj",
    "confidence_head.proj.bias": "conf_proj.bias",
    "candidate_selector.hidden_projection": "selector_hidden",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    **{
        f"{theirs}_conv.{part}": f"{ours}_conv_{name}"
        for theirs, ours in (("attention", "attn"), ("mlp", "ffn"))
        for part, name in (("base_kernel", "base"), ("kernel_projection", "proj"))
    },
}


def block_shapes(c):
    """Of DFlash and its successors, for a config.json."""
    width, vocabulary, own = c["hidden_size"], c["vocab_size"], c["dflash_config"]
    shapes = hf_shapes(c | {"tie_word_embeddings": True})
    shapes = {name.removeprefix("model."): shape for name, shape in shapes.items()}
    if not c.get("has_embed_tokens"):
        del shapes["embed_tokens.weight"]
    shapes["fc.weight"] = width, width * len(own["target_layer_ids"])
    shapes["hidden_norm.weight"] = (width,)
    if rank := c.get("markov_rank"):
        shapes |= {f"markov_head.markov_w{n}.weight": (vocabulary, rank) for n in (1, 2)}
        shapes["confidence_head.proj.weight"] = 1, width + rank
        shapes["confidence_head.proj.bias"] = (1,)
    if rank := own.get("selector_rank"):
        taps, groups = own["conv_kernel_size"], width // own["conv_group_size"]
        shapes["candidate_selector.hidden_projection.weight"] = rank, width
        for side in ("predecessor", "successor"):
            shapes[f"candidate_selector.{side}_codebook"] = vocabulary, rank
        for i in range(c["num_hidden_layers"]):
            for conv in (f"layers.{i}.attention_conv", f"layers.{i}.mlp_conv"):
                shapes[f"{conv}.base_kernel"] = 2, taps, width
                shapes[f"{conv}.kernel_projection.weight"] = 2 * taps * groups, width
    return shapes


def block_config(kind, taps=(0, 1), **changes):
    own = {"mask_token_id": 260, "target_layer_ids": list(taps), "block_size": 16}
    config = tiny_config("qwen3") | {
        "vocab_size": VOCABULARY,
        "head_dim": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "layer_types": [SLIDING, FULL],
        "sliding_window": 40,
        "max_position_embeddings": 4096,
        "rope_parameters": {"rope_type": "default", "rope_theta": 3000.0},
    }
    del config["rope_theta"]
    if kind == "dflash2":
        own |= {"block_size": 8, "conv_kernel_size": 2, "conv_group_size": 16}
        own |= {"selector_rank": RANK, "selector_top_k": 16}
        config["is_causal"] = False
    if kind == "dspark":
        del own["block_size"]
        config |= {"block_size": 9, "markov_rank": RANK, "rope_is_neox_style": False}
        config["layer_types"] = [FULL, FULL]
    return config | {"dflash_config": own} | changes


def block_gguf(c, weights):
    """The settings and tensors that the converter makes of a DFlash folder."""
    own, rope, dim = c["dflash_config"], c["rope_parameters"], c["head_dim"]
    settings = {
        "block_count": c["num_hidden_layers"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c["intermediate_size"],
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": dim,
        "attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
        "rope.freq_base": rope["rope_theta"],
        "block_size": c.get("block_size"),
        "target_layers": [i + 1 for i in own["target_layer_ids"]],
        "tokenizer.ggml.mask_token_id": own["mask_token_id"],
        "tokenizer.ggml.tokens": [str(i) for i in range(c["vocab_size"])],
        "attention.causal": c.get("is_causal"),
        **{key: n for key, n in own.items() if key.startswith(("block", "conv", "selector"))},
    }
    if SLIDING in c["layer_types"]:
        settings["attention.sliding_window"] = c["sliding_window"]
        settings["attention.sliding_window_pattern"] = [k == SLIDING for k in c["layer_types"]]
    if rope["rope_type"] == "yarn":
        settings |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    tensors = {}
    for source, w in weights.items():
        bare = source.removesuffix(".weight")
        _, layer, part = bare.split(".", 2) if bare.startswith("layers.") else (None, None, bare)
        name = _BLOCK_NAMES[part]
        if c.get("rope_is_neox_style") is False and name.startswith(("attn_q", "attn_k")):
            w = w.reshape(-1, dim // 2, 2, *w.shape[1:]).swapaxes(1, 2).reshape(w.shape)
        tensors[(f"blk.{layer}." if layer else "") + name + source[len(bare) :]] = w
    return {key: value for key, value in settings.items() if value is not None}, tensors


def block(folder, kind, family, **changes):
    """DFlash, DFlash2 or DSpark. `changes` are to its config.json."""
    target, config = tiny_model(folder, family, "hf"), block_config(kind, **changes)
    weights = random_weights(block_shapes(config))
    for name in weights:  # so that they count for as much as the rest
        weights[name] *= 6 if any(part in name for part in ("codebook", "markov", "base_")) else 1
    drafter = _write_folder(folder / kind, config, weights)
    file = write_drafter(folder / f"{kind}.gguf", "dflash", *block_gguf(config, weights))
    return Pair(kind, (target, drafter), (_to_gguf(target), file))


_YARN = {"rope_type": "yarn", "rope_theta": 3e3, "factor": 8.0}
PAIRS = {
    "mtp-qwen35": lambda folder: mtp(folder, "qwen35"),
    "mtp-qwen35moe": lambda folder: mtp(folder, "qwen35moe"),
    "mtp-nemotron": lambda folder: mtp(folder, "nemotron_h_moe"),
    "mtp-qwen3next": lambda folder: mtp(folder, "qwen3next"),
    # Every expert is active, since rounding would turn a near tie between two of these.
    "mtp-qwen4": lambda folder: mtp(folder, "qwen4exp", indexer_budget=256, num_experts=8),
    # With 16 experts, two tokens of the target's reply tie.
    "mtp-glm": lambda folder: mtp(folder, "glm4moe", n_routed_experts=12),
    "mtp-glm-flash": lambda folder: mtp(folder, "glm4moelite"),
    "assistant": lambda folder: assistant(folder, "gemma4"),
    "dflash": lambda folder: block(folder, "dflash", "qwen35"),
    "dflash-yarn": lambda folder: block(
        *(folder, "dflash", "nemotron_h"),
        taps=(0, 2, 3),
        has_embed_tokens=True,
        rope_parameters=_YARN | {"original_max_position_embeddings": 512},
    ),
    "dflash2": lambda folder: block(folder, "dflash2", "qwen3"),
    "dspark": lambda folder: block(folder, "dspark", "lfm2"),
}
