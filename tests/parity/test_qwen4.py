"""Qwen4 and latent attention against transformers, in what the other families do not have."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from mag.engine import Engine, EngineOptions
from mag.errors import FileChangedError, MagError
from mag.library import LocalModel
from tests.support.engines import ask, words
from tests.support.logits import DEVICES, loaded, mean_kl, token_kl
from tests.support.models import PLAIN_TOKENS, edit_json, realistic_routing, tiny_model
from tests.support.oracles import transformers_logits
from tests.support.parity import share_of_limit

TWO_TABLES = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "ple_layer_ids": [1, 3],
    "ngram_size": 4,
    "ple_embed_dim": 96,
    "ple_conv_kernel_size": 3,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128}
CASES = {
    "dense": ("qwen4", {}),
    "silu-gate": ("qwen4", {"output_gate_type": None, "hc_count": 3, "indexer_compress_ratio": 2}),
    "yarn": (
        "qwen4",
        {"rope_parameters": YARN | {"rope_theta": 1e4, "partial_rotary_factor": 0.25}},
    ),
    "two-tables": ("qwen4moe", TWO_TABLES),
    "no-table": ("qwen4moe", {"ple_layer_ids": []}),
    "latent-unpaired": ("glm4moelite", {"rope_interleave": False}),
    "latent-kinds": ("glm4moelite", {"mlp_layer_types": ["dense", "sparse", "sparse"]}),
}


def with_separators(count):
    """They end an n-gram: alone, in a run, and one token apart."""
    tokens = words(count)
    for place in (1, 20, 21, 22, 40, 42, 63, 64):
        tokens[place] = PLAIN_TOKENS
    return tokens


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_variants_match(tmp_path, measured, case, device):
    family, settings = CASES[case]
    folder = tiny_model(tmp_path, family, "hf", settings=settings | realistic_routing(family))
    tokens = with_separators(300)
    expected = transformers_logits(folder, tokens)
    with loaded(folder, device) as model:
        for chunk in (128, 7):
            actual = model.logits(tokens, chunk=chunk)
            measured(f"KL by {chunk}", mean_kl(expected, actual))
            measured(f"median KL by {chunk}", float(token_kl(expected, actual).median()))
            assert share_of_limit(family, expected, actual) < 1


@pytest.mark.parametrize("device", DEVICES)
def test_past_the_published_budget_it_matches_and_dense_attention_would_not(
    tmp_path, measured, device
):
    folder = tiny_model(tmp_path, "qwen4", "hf", settings={"indexer_budget": 2048})
    tokens, past = words(2600), slice(2052, None)
    expected = transformers_logits(folder, tokens)
    with loaded(folder, device) as model:
        actual = model.logits(tokens, chunk=255)
    measured("KL", mean_kl(expected[past], actual[past]))
    assert share_of_limit("qwen4", expected[past], actual[past]) < 1
    edit_json(folder / "config.json", text_config=None, **_text(folder) | {"indexer_budget": 4096})
    with loaded(folder, device) as model:
        dense = model.logits(tokens, chunk=255)
    assert share_of_limit("qwen4", expected[:2051], dense[:2051]) < 1
    assert share_of_limit("qwen4", expected[past], dense[past]) > 1


def _text(folder):
    return json.loads((folder / "config.json").read_text())["text_config"]


def test_a_table_in_fp8_has_one_scale_for_its_shards(tmp_path):
    coded, plain = (tiny_model(tmp_path / name, "qwen4exp", "hf") for name in "ab")
    tensors = load_file(plain / "model.safetensors")
    shards = {n: (w * 50).to(torch.float8_e4m3fn) for n, w in tensors.items() if ".shard_" in n}
    floats = {name: codes.float() / 64 for name, codes in shards.items()}
    save_file(tensors | floats, plain / "model.safetensors")
    save_file(tensors | shards, coded / "model.safetensors")
    edit_json(coded / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(MagError, match=r"lacks tensor .*ngram_embedding\.weight_scale"):
        loaded(coded).__enter__()
    scale = {next(iter(shards)).partition("shard_")[0] + "weight_scale": torch.tensor([1 / 64])}
    save_file(tensors | shards | scale, coded / "model.safetensors")
    with loaded(coded) as ours, loaded(plain) as right:
        assert ours.logits(words(30)).equal(right.logits(words(30)))


def test_a_table_is_not_loaded_and_outlives_its_name_but_not_a_write(tmp_path):
    path = tiny_model(tmp_path, "qwen4exp")
    with loaded(path) as model, path.open("r+b") as file:
        assert not any("per_layer_token" in weight.name for weight in model.graph.weights)
        before = model.logits(words(30))
        path.unlink()
        assert model.logits(words(30)).equal(before)
        file.truncate(100)
        with pytest.raises(FileChangedError, match="has changed"):
            model.logits(words(30))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("ple.head_offsets", [0, 97, 198, 500], "hashes that do not fit its 512 rows"),
        ("ple.layer_multipliers", [3, 5], "hashes that do not fit"),
        ("ple.layers", [2], "n-gram embeddings in layers"),
        ("ple.ngram_size", 5, "n-grams of 5 tokens"),
        ("attention.compress_ratios", [0, 8], "in blocks of 8"),
        ("attention.indexer.top_k", 50, "chooses 50 tokens"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, key, value, message):
    path = tiny_model(tmp_path, "qwen4exp", edit=lambda m, _: m.update({f"qwen4exp.{key}": value}))
    with pytest.raises(MagError, match=message):
        loaded(path).__enter__()


def test_deepseek_v2_is_not_taken_for_glm(tmp_path):
    path = tiny_model(
        tmp_path, "glm4moelite", edit=lambda m, _: m.pop("deepseek2.expert_gating_func")
    )
    with pytest.raises(MagError, match=r"runs only GLM-4\.7-Flash"):
        loaded(path).__enter__()


def test_after_a_write_to_its_table_the_engine_loads_the_new_model(tmp_path):
    path, other = (tiny_model(tmp_path / str(seed), "qwen4exp", seed=seed) for seed in (0, 1))
    replies = []
    for each in (other, path):
        engine = Engine(EngineOptions("cpu", tune=False, store=tmp_path / "prefixes"))
        engine.add_model(LocalModel("it", each))
        with engine:
            replies.append(ask(engine, words(30), 8).tokens)
            if each is path:
                path.write_bytes(other.read_bytes())
                assert "has changed" in str(ask(engine, words(30), 8).finished.error)
                assert ask(engine, words(30), 8).tokens == replies[0] != replies[1]
