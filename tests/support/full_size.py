"""The config.json of real models: ours always, and the published one where it is at hand.

Ours has the catalog's sizes, with every layer listed and text settings nested, as published.
"""

import json

from mag.library import catalog
from tests.support.configs import FULL, SLIDING, tiny_config
from tests.support.models import PUBLISHED

SOURCES = ["ours", *["published"] * (PUBLISHED / "configs").exists()]
NAMES = (
    *("LFM2.5-1.2B-Instruct", "LFM2.5-2.6B", "LFM2.5-8B-A1B", "Qwen3-8B", "Qwen3.5-0.8B"),
    *("Qwen3.5-4B", "Qwen3.6-27B", "Qwen3.5-35B-A3B", "Qwen3.6-35B-A3B", "Qwen3.5-122B-A10B"),
    *("Nemotron-3-Nano-30B-A3B", "Nemotron-3.5-Lightning-30B-A3B", "Nemotron-3-Super-120B-A12B"),
    *("gemma-4-E2B-it", "gemma-4-E4B-it", "gemma-4-12B-it", "gemma-4-26B-A4B-it", "gemma-4-31B-it"),
)


def catalog_id(name):
    return name.lower().removesuffix("-it").removesuffix("-instruct")


def full_size_config(name, source):
    if source == "published":
        return json.loads((PUBLISHED / "configs" / f"{name}.json").read_text())
    if name == "Qwen3.6-35B-A3B-DFlash":
        return _dflash()
    entry = catalog.entries()[catalog_id(name).replace("qwen3.5-35b", "qwen3.6-35b")]  # one shape
    config = dict(entry.config)
    kind, count = config["model_type"], config["num_hidden_layers"]
    if kind.startswith("lfm2"):
        attending = config.pop("full_attn_idxs")
        config["layer_types"] = [FULL if i in attending else "conv" for i in range(count)]
        return config | {"norm_eps": 1e-5, "block_multiple_of": 256, "rope_theta": 1e6}
    if kind == "nemotron_h":
        if "3.5" in name:  # which lists its layers in words
            words = {"M": "mamba", "*": "attention", "E": "moe"}
            config["layers_block_type"] = [words[x] for x in config.pop("hybrid_override_pattern")]
        return config | {"layer_norm_epsilon": 1e-5, "routed_scaling_factor": 2.5}
    if kind == "qwen3":
        return config | {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "sliding_window": None}
    if kind.startswith("gemma4"):
        family, usual, period = "gemma4", SLIDING, config.pop("sliding_window_pattern", 6)
        config = {"hidden_size_per_layer_input": 0, "use_double_wide_mlp": False} | config
        config["enable_moe_block"] = "num_experts" in config
    else:
        family, usual, period = "qwen35", "linear_attention", 4
    config["layer_types"] = [usual if (i + 1) % period else FULL for i in range(count)]
    config["rope_parameters"] = tiny_config(family)["rope_parameters"]
    text = config | {"model_type": f"{kind}_text", "rms_norm_eps": 1e-6}
    return {"model_type": kind, "text_config": text}


def _dflash():
    config = full_size_config("Qwen3-8B", "ours")
    taps = [1, 6, 11, 16, 22, 27, 32, 37]
    return config | {
        "architectures": ["DFlashDraftModel"],
        "dflash_config": {"block_size": 16, "mask_token_id": 248077, "target_layer_ids": taps},
        "hidden_size": 2048,
        "intermediate_size": 3 * 2048,
        "vocab_size": 248320,
        "num_hidden_layers": 6,
        "layer_types": [*[SLIDING] * 5, FULL],
        "sliding_window": 4096,
    }
