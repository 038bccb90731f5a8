import json
import math
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.kernels import ops
from mag.models import trace
from tests.support.logits import mean_kl, reference_logits
from tests.support.models import FAMILIES, edit_json, hf_shapes, shared_file, tiny_model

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
    assert {(traced(path).family, traced(path).context) for path in paths} == {(family, 777)}
    assert mean_kl(*(reference_logits(path, TOKENS) for path in paths)) < 1e-6


def fuse(tensors, whole, *parts):
    for block in ("blk.0.", "blk.1."):
        if f"{block}{parts[0]}.weight" in tensors:
            rows = [tensors.pop(f"{block}{part}.weight") for part in parts]
            tensors[f"{block}{whole}.weight"] = np.concatenate(rows, axis=-2)


def fused(metadata, tensors):
    fuse(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    fuse(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    fuse(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    fuse(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")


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


@pytest.mark.parametrize(
    ("family", "edit"),
    [(family, fused) for family in FAMILIES]
    + [("qwen35moe", edit) for edit in (with_mtp_block, with_lists, with_gate_as_matrix)],
)
def test_other_gguf_spellings_change_nothing(tmp_path, family, edit):
    plain, other = tiny_model(tmp_path / "a", family), tiny_model(tmp_path / "b", family, edit=edit)
    assert plain.read_bytes() != other.read_bytes()
    assert reference_logits(other, TOKENS).equal(reference_logits(plain, TOKENS))


def test_vision_and_mtp_tensors_are_left_alone(tmp_path):
    folder = tiny_model(tmp_path, "qwen35", "hf")
    size = len(traced(folder).graph.weights)
    more = {name: np.ones(4, np.float32) for name in ("model.visual.merger.bias", "mtp.fc.weight")}
    save_file(load_file(folder / "model.safetensors") | more, tmp_path / "more")
    (tmp_path / "more").replace(folder / "model.safetensors")
    assert len(traced(folder).graph.weights) == size


@pytest.mark.parametrize("format", ["gguf", "hf"])
def test_a_tied_head_is_held_once(tmp_path, format):
    path = tiny_model(tmp_path, format=format, settings={"tie_word_embeddings": True})
    first, *_, last = traced(path).graph.ops
    assert last.products[0].weight is first.table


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
        ({}, {"blk.0.attn_q.bias": (64,)}, r"'blk\.0\.attn_q\.bias', which is not supported"),
        ({"llama.block_count": 2**31 - 1}, {}, r"lacks tensor blk\.2\."),
        ({"llama.block_count": 1}, {}, r"holds tensor 'blk\.1\."),
        ({"llama.attention.head_count": 0}, {}, "head_count to 0"),
        ({"llama.attention.key_length": 48}, {}, "heads of width 48"),
        ({"llama.rope.scaling.type": "yarn"}, {}, "'yarn' RoPE scaling"),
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
        ("llama", {"attention_bias": True}, "attention_bias to True"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ("llama", {"intermediate_size": 40}, "rows of 40"),
        ("granitemoe", {"num_experts_per_tok": 5}, "5 experts, but has only 4"),
        ("qwen3moe", {"norm_topk_prob": None}, "does not set norm_topk_prob"),
        ("qwen3moe", {"mlp_only_layers": [0]}, r"mlp_only_layers to \[0\]"),
        ("qwen35", {"layer_types": ["mamba", "full_attention"]}, "layer 0 the type 'mamba'"),
        ("qwen35", {"linear_conv_kernel_dim": 5}, "5 taps"),
    ],
)
def test_unsupported_settings_are_refused_by_name(tmp_path, family, settings, cause):
    with pytest.raises(MagError, match=cause):
        traced(tiny_model(tmp_path, family, "hf", settings=settings))


def test_a_sliding_window_bounds_the_context(tmp_path):
    folder = tiny_model(tmp_path, format="hf")
    edit_json(folder / "config.json", model_type="mistral", sliding_window=1024)
    assert traced(folder).context == 1024
    edit_json(folder / "config.json", use_sliding_window=False)
    assert traced(folder).context == 4096


@pytest.mark.parametrize(
    ("name", "billions", "ratio"),
    [
        ("Qwen3.5-0.8B", 0.75, 1),
        ("Qwen3.5-4B", 4.2, 2),
        ("Qwen3.6-27B", 26.9, 3),
        ("Qwen3.5-35B-A3B", 34.7, 2),
        ("Qwen3.6-35B-A3B", 34.7, 2),
        ("Qwen3.5-122B-A10B", 122.1, 4),
    ],
)
def test_published_configs_trace(tmp_path, name, billions, ratio):
    """Over a sparse file, which has the real header and takes no room."""
    config = json.loads(shared_file(f"configs/{name}.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    entries, end = {}, 0
    for tensor, shape in hf_shapes(config | config["text_config"]).items():
        start, end = end, end + 2 * math.prod(shape)
        entries[tensor] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    graph = traced(tmp_path).graph
    (tmp_path / "model.safetensors").unlink()
    assert sum(weight.size for weight in graph.weights) == pytest.approx(billions * 1e9, rel=0.01)
    assert {op.heads // op.key_heads for op in graph.ops if isinstance(op, ops.Delta)} == {ratio}
    assert {op.frequencies.size for op in graph.ops if isinstance(op, ops.Attention)} == {32}
