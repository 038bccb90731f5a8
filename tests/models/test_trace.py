import json
import math
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.kernels.ir import ops
from mag.models import trace
from tests.support.full_size import SOURCES, full_size_config
from tests.support.logits import mean_kl, reference_logits
from tests.support.models import FAMILIES, edit_json, tiny_model
from tests.support.shapes import hf_shapes

TOKENS = list(b"Some text, to be read")


def traced(path, quantize="q8"):
    return trace(open_checkpoint(path, quantize))


def test_finding_tracing_and_tokenising_do_not_import_torch(tmp_path):
    script = (
        "import sys; from mag import formats, library, models\n"
        "for name in sys.argv[1:]:\n"
        "    checkpoint = formats.open_checkpoint(library.resolve(name).path)\n"
        "    models.trace(checkpoint), checkpoint.tokenizer\n"
        "assert 'torch' not in sys.modules"
    )
    paths = [tiny_model(tmp_path, "qwen35moe", format) for format in ("gguf", "hf")]
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_both_formats_give_the_same_model(tmp_path, family):
    paths = (
        tiny_model(tmp_path, family, "hf", 777),
        tiny_model(tmp_path, family, "gguf", 777, kind="F32"),
    )
    named = {"gemma4moe": "gemma4", "nemotron_h_moe": "nemotron_h"}.get(family, family)
    assert {(traced(path).family, traced(path).context) for path in paths} == {(named, 777)}
    assert mean_kl(*(reference_logits(path, TOKENS) for path in paths)) < 1e-6


def fuse(tensors, whole, *parts):
    for block in ("blk.0.", "blk.1.", "blk.2."):
        if all(f"{block}{part}.weight" in tensors for part in parts):
            rows = [tensors.pop(f"{block}{part}.weight") for part in parts]
            tensors[f"{block}{whole}.weight"] = np.concatenate(rows, axis=-2)


def fused(metadata, tensors):
    fuse(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    fuse(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    fuse(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    fuse(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")


def as_first_converted(metadata, tensors):
    """Qwen3-Next's queries, keys, values and gates in one matrix, by key head."""
    qkv, z = (tensors.pop(f"blk.0.{name}.weight") for name in ("attn_qkv", "attn_gate"))
    parts = [part.reshape(2, -1, 64) for part in (*np.split(qkv, [64, 128]), z)]
    tensors["blk.0.ssm_in.weight"] = np.concatenate(parts, axis=1).reshape(-1, 64)


def with_glms_mtp_block(metadata, tensors):
    metadata |= {"glm4moe.block_count": 4, "glm4moe.nextn_predict_layers": 1}
    tensors["blk.3.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)


def as_ollama_spells_mistral(metadata, tensors):
    for ours, theirs in {
        "attention.temperature_scale": "rope.scaling_beta",
        "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
    }.items():
        metadata[f"mistral3.{theirs}"] = metadata.pop(f"mistral3.{ours}")
    metadata["mistral3.rope.scaling.mscale"] = 1.0


def with_mtp_block(metadata, tensors):
    metadata |= {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}
    tensors["blk.2.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)


def with_lists(metadata, tensors):
    metadata["qwen35moe.full_attention_interval"] = 4
    metadata["qwen35moe.attention.recurrent_layers"] = [True, False]
    metadata["qwen35moe.attention.head_count_kv"] = [0, 1]
    metadata["qwen35moe.novel_setting"] = 1


def with_gate_as_matrix(metadata, tensors):
    tensors |= {name: w[None] for name, w in tensors.items() if "gate_inp_shexp" in name}


def with_split_experts(metadata, tensors):
    for name in [name for name in tensors if "gate_up" in name]:
        halves = np.split(tensors.pop(name), 2, axis=1)
        tensors[name.replace("gate_up", "gate")], tensors[name.replace("gate_up", "up")] = halves


def with_unused_keys(metadata, tensors):
    for part in ("attn_k", "attn_v", "attn_k_norm"):
        tensors[f"blk.3.{part}.weight"] = -tensors[f"blk.0.{part}.weight"]


def like_lightning(metadata, tensors):
    """A drafting block with both attention and experts, one key for epsilon, and a false RoPE."""
    del metadata["nemotron_h_moe.attention.layer_norm_rms_epsilon"]
    for key, value in {"block_count": 5, "nextn_predict_layers": 1}.items():
        metadata[f"nemotron_h_moe.{key}"] = value
    metadata["nemotron_h_moe.attention.head_count_kv"] += [1]
    metadata["nemotron_h_moe.feed_forward_length"] += [32]
    metadata["nemotron_h_moe.rope.dimension_count"] = 84
    tensors["blk.4.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)


@pytest.mark.parametrize(
    ("family", "edit"),
    [(family, fused) for family in FAMILIES]
    + [("qwen35moe", edit) for edit in (with_mtp_block, with_lists, with_gate_as_matrix)]
    + [("gemma4moe", with_split_experts), ("gemma4", with_unused_keys)]
    + [("qwen3next", as_first_converted), ("glm4moe", with_glms_mtp_block)]
    + [("nemotron_h_moe", like_lightning), ("ministral3", as_ollama_spells_mistral)],
)
def test_other_gguf_spellings_change_nothing(tmp_path, family, edit):
    plain, other = tiny_model(tmp_path / "a", family), tiny_model(tmp_path / "b", family, edit=edit)
    assert plain.read_bytes() != other.read_bytes()
    assert reference_logits(other, TOKENS).equal(reference_logits(plain, TOKENS))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("lfm2", {"layer_types": None, "full_attn_idxs": [1]}),
        (
            "nemotron_h",
            {
                "hybrid_override_pattern": None,
                "layers_block_type": ["mamba", "attention", "mlp", "mamba"],
                "time_step_limit": [0.0, math.inf],
            },
        ),
    ],
)
def test_other_published_settings_change_nothing(tmp_path, family, settings):
    folder = tiny_model(tmp_path, family, "hf")
    expected = reference_logits(folder, TOKENS)
    edit_json(folder / "config.json", **settings)
    assert reference_logits(folder, TOKENS).equal(expected)


@pytest.mark.parametrize(
    ("family", "others"),
    [
        ("qwen35", ["model.visual.merger.bias", "mtp.fc.weight"]),
        ("gemma4", [f"model.{x}.weight" for x in ("vision_tower", "audio_tower", "embed_audio")]),
    ],
)
def test_vision_and_mtp_tensors_are_left_alone(tmp_path, family, others):
    folder = tiny_model(tmp_path, family, "hf")
    size = len(traced(folder).graph.weights)
    more = {name: np.ones(4, np.float32) for name in others}
    save_file(load_file(folder / "model.safetensors") | more, tmp_path / "more")
    (tmp_path / "more").replace(folder / "model.safetensors")
    assert len(traced(folder).graph.weights) == size


@pytest.mark.parametrize("format", ["gguf", "hf"])
def test_a_tied_head_is_held_once(tmp_path, format):
    path = tiny_model(tmp_path, format=format, settings={"tie_word_embeddings": True})
    first, *_, last = traced(path).graph.ops
    assert last.gemms[0].weight is first.table


def test_q4_spares_what_is_sensitive(tmp_path):
    graph = traced(tiny_model(tmp_path, "qwen35moe", "hf"), "q4").graph
    matrices = [weight for weight in graph.weights if len(weight.shape) > 1]

    def held_as(layout):
        return {w.name.split(".")[-2] for w in matrices if w.layout.name == layout}

    assert held_as("f32") == {"gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "conv1d"}
    assert held_as("q8") == {"embed_tokens", "lm_head"}
    assert {"experts", "q_proj", "in_proj_qkv", "down_proj"} <= held_as("q4m")


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7'"),
        ({}, {"blk.1.ffn_up.weight": None}, r"lacks tensor blk\.1\.ffn_up\.weight"),
        ({}, {"blk.0.attn_k.weight": (64, 64)}, r"attn_k\.weight as \[64, 64\].*\[32, 64\]"),
        ({}, {"blk.0.attn_norm.bias": (64,)}, r"'blk\.0\.attn_norm\.bias', which is not supported"),
        ({"llama.block_count": 2**31 - 1}, {}, r"lacks tensor blk\.2\."),
        ({"llama.block_count": 1}, {}, r"holds tensor 'blk\.1\."),
        ({"llama.attention.head_count": 0}, {}, "head_count to 0"),
        ({"llama.attention.key_length": 48}, {}, "heads of width 48"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope' RoPE scaling"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, "attn_factor"),
        ({"llama.rope.freq_base": "high"}, {}, "freq_base to 'high'"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, settings, tensors, cause):
    def edit(metadata, stored):
        metadata |= settings
        for name, shape in tensors.items():
            stored.pop(name, None)
            stored |= {name: np.ones(shape, np.float32)} if shape else {}

    with pytest.raises(MagError, match=cause):
        traced(tiny_model(tmp_path, edit=edit))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"attention_bias": "no"}, "attention_bias to 'no'"),
        (
            "qwen35",
            {"attention_bias": True, "layer_types": ["full_attention"] * 2},
            r"_proj\.bias', which is not",
        ),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window to true"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ("llama", {"intermediate_size": 40}, "rows of 40"),
        ("granitemoe", {"num_experts_per_tok": 5}, "5 experts, but has only 4"),
        ("qwen3moe", {"norm_topk_prob": None}, "does not set norm_topk_prob"),
        ("qwen3moe", {"mlp_only_layers": [0]}, r"mlp_only_layers to \[0\]"),
        ("qwen35", {"layer_types": ["mamba", "full_attention"]}, "layer 0 the type 'mamba'"),
        ("qwen35", {"linear_conv_kernel_dim": 5}, "5 taps"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window to true"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no earlier layer whose keys layer 2 could share"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "attention to 'all'"),
        ("nemotron_h", {"n_groups": 4}, "6 heads of 32 in 4 groups"),
        ("nemotron_h", {"time_step_limit": [0.1, 1]}, "time_step_limit to"),
        ("nemotron_h_moe", {"n_group": 2}, "n_group to 2"),
        ("lfm2", {"conv_bias": True}, "conv_bias to true"),
    ],
)
def test_unsupported_settings_are_refused_by_name(tmp_path, family, settings, cause):
    with pytest.raises(MagError, match=cause):
        traced(tiny_model(tmp_path, family, "hf", settings=settings))


def test_a_window_that_the_context_never_reaches_is_dropped(tmp_path):
    folder = tiny_model(tmp_path, format="hf")
    for window, kept in ((1024, 1024), (4096, 0)):
        edit_json(folder / "config.json", model_type="mistral", sliding_window=window)
        model = traced(folder)
        assert (model.context, {kv_cache.window for kv_cache in model.graph.kv_caches}) == (
            4096,
            {kept},
        )


@pytest.mark.parametrize(
    ("name", "billions", "layers"),
    [
        ("LFM2.5-1.2B-Instruct", 1.17, {"Conv": 10, "8x64": 6}),
        ("LFM2.5-2.6B", 2.70, {"Conv": 22, "8x64": 8}),
        ("LFM2.5-8B-A1B", 8.47, {"Conv": 18, "8x64": 6}),
        ("Nemotron-3-Nano-30B-A3B", 31.6, {"Conv": 23, "2x128": 6}),
        ("Nemotron-3.5-Lightning-30B-A3B", 31.6, {"Conv": 23, "2x128": 6}),
        ("Nemotron-3-Super-120B-A12B", 120.7, {"Conv": 40, "2x128": 8}),
        ("Qwen3-8B", 8.19, {"8x128": 36}),
        ("Qwen3.5-0.8B", 0.75, {"Conv": 18, "2x256": 6}),
        ("Qwen3.5-4B", 4.2, {"Conv": 24, "4x256": 8}),
        ("Qwen3.6-27B", 26.9, {"Conv": 48, "4x256": 16}),
        ("Qwen3.5-35B-A3B", 34.7, {"Conv": 30, "2x256": 10}),
        ("Qwen3.6-35B-A3B", 34.7, {"Conv": 30, "2x256": 10}),
        ("Qwen3.5-122B-A10B", 122.1, {"Conv": 36, "2x256": 12}),
        ("gemma-4-E2B-it", 4.63, {"1x256 within 512": 12, "1x512": 3}),
        ("gemma-4-E4B-it", 7.46, {"2x256 within 512": 20, "2x512": 4}),
        ("gemma-4-12B-it", 11.9, {"8x256 within 1024": 40, "1x512": 8}),
        ("gemma-4-26B-A4B-it", 25.2, {"8x256 within 1024": 25, "2x512": 5}),
        ("gemma-4-31B-it", 30.7, {"16x256 within 1024": 50, "4x512": 10}),
    ],
)
@pytest.mark.parametrize("source", SOURCES)
def test_full_size_configs_trace(tmp_path, source, name, billions, layers):
    """Over a sparse file, which has the real header and takes no room."""
    config = full_size_config(name, source)
    (tmp_path / "config.json").write_text(json.dumps(config))
    config |= config.get("text_config", {})
    entries, end = {}, 0
    for tensor, shape in hf_shapes(config).items():
        start, end = end, end + 2 * math.prod(shape)
        entries[tensor] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    graph = traced(tmp_path).graph
    (tmp_path / "model.safetensors").unlink()
    assert sum(weight.size for weight in graph.weights) == pytest.approx(billions * 1e9, rel=0.01)
    kv_caches = [
        f"{s.heads}x{s.head_dim}" + f" within {s.window}" * bool(s.window) for s in graph.kv_caches
    ]
    assert (
        Counter(kv_caches + ["Conv" for op in graph.ops if isinstance(op, ops.ShortConv)]) == layers
    )
    assert len(graph.landmarks.streams) == config["num_hidden_layers"] + 1
    if "linear_num_key_heads" in config:
        deltas = {
            (op.heads, op.key_heads) for op in graph.ops if isinstance(op, ops.GatedDeltaRule)
        }
        assert deltas == {(config["linear_num_value_heads"], config["linear_num_key_heads"])}
        assert {op.frequencies.size for op in graph.ops if isinstance(op, ops.Attention)} == {32}


def test_yarn_lengthens_the_context_of_a_config_that_leaves_it_short(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    for format in ("hf", "gguf"):
        path = tiny_model(tmp_path, "qwen2", format, 640, settings={"rope_scaling": yarn})
        assert traced(path).context == 2048


def test_yarn_on_part_of_a_head_without_a_norm_is_refused(tmp_path):
    settings = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "use_qk_norm": False}
    with pytest.raises(MagError, match="YaRN on part of a head"):
        traced(tiny_model(tmp_path, "glm4moe", "hf", settings=settings))


def test_glms_mtp_layer_in_safetensors_is_passed_over(tmp_path):
    folder = tiny_model(tmp_path, "glm4moe", "hf")
    edit_json(folder / "config.json", num_hidden_layers=2)
    with pytest.raises(MagError, match=r"model\.layers\.2"):
        traced(folder)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert len(traced(folder).graph.kv_caches) == 2


def test_ministral_beside_its_vision_tower_is_the_same_model(tmp_path):
    plain, wrapped = (tiny_model(tmp_path / name, "ministral3", "hf") for name in "ab")
    weights, config = wrapped / "model.safetensors", wrapped / "config.json"
    tensors = {f"language_model.{name}": w for name, w in load_file(weights).items()}
    for name in ("vision_tower.ln_pre.weight", "multi_modal_projector.norm.weight"):
        tensors[name] = np.ones(8, np.float32)
    save_file(tensors, weights)
    text = json.loads(config.read_text())
    config.write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    assert reference_logits(wrapped, TOKENS).equal(reference_logits(plain, TOKENS))
