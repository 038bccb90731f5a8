"""The executor against transformers in float32."""

import pytest

from tests.support.logits import DEVICES, loaded, mean_kl, prose_tokens
from tests.support.models import (
    FAMILIES,
    GRANITE,
    SMOLLM,
    real_model,
    realistic_routing,
    tiny_model,
)
from tests.support.oracles import transformers_logits, transformers_model

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
FOUR_LAYERS = {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
}
TINY = {
    "llama": ("llama", {}),
    "llama3-rope": ("llama", {"rope_scaling": LLAMA3}),
    "linear-rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("llama", {"model_type": "mistral", "sliding_window": 100}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "granite": ("granite", {}),
    "granite-biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3-biases": ("qwen3", {"attention_bias": True}),
    "granitemoe": ("granitemoe", {}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3moe", {}),
    **{name: (name, {}) for name in ("gemma4", "gemma4unified", "gemma4moe", "lfm2", "lfm2moe")},
    "nemotron_h": ("nemotron_h", {}),
    "nemotron_h_moe": ("nemotron_h_moe", {}),
    "nemotron-latent": ("nemotron_h_moe", {"moe_latent_size": 32}),
    **{
        f"{family}-{ratio}-values-a-key": (
            family,
            FOUR_LAYERS | {"linear_num_value_heads": 2 * ratio},
        )
        for family in ("qwen35", "qwen35moe")
        for ratio in (2, 3)
    },
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", TINY)
def test_random_models_match_in_both_formats(tmp_path, measured, case, device):
    family, settings = TINY[case]
    settings = settings | realistic_routing(family)
    folder = tiny_model(tmp_path, family, "hf", settings=settings)
    file = tiny_model(tmp_path, family, "gguf", settings=settings, kind="F16")
    tokens = prose_tokens(folder, 512)  # enough to wrap each window's ring
    expected = transformers_logits(folder, tokens)
    for name, path, chunks in (("safetensors", folder, (256, 23)), ("GGUF", file, (128,))):
        with loaded(path, device) as model:
            for chunk in chunks:
                actual = model.logits(tokens, chunk=chunk)
                assert measured(f"KL, {name} by {chunk}", mean_kl(expected, actual)) < 0.002


@pytest.mark.parametrize("device", DEVICES)
def test_a_tuned_model_matches(tmp_path, measured, device):
    folder = tiny_model(tmp_path, "qwen35moe", "hf", settings=realistic_routing("qwen35moe"))
    tokens = prose_tokens(folder, 256)
    expected = transformers_logits(folder, tokens)
    with loaded(folder, device, "q8") as model:
        for chunk in (1, 256):
            actual = model.logits(tokens, chunk=chunk, tuned=True)
            assert measured(f"KL, chunks of {chunk}", mean_kl(expected, actual)) < 0.002


@pytest.mark.parametrize("family", FAMILIES)
def test_what_save_pretrained_writes_in_shards_matches(tmp_path, family):
    folder = tiny_model(tmp_path, family, "hf")
    transformers_model(folder).save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 1
    tokens = prose_tokens(folder, 64)
    with loaded(tmp_path / "saved") as model:
        assert mean_kl(transformers_logits(folder, tokens), model.logits(tokens)) < 0.002


@pytest.mark.weights
@pytest.mark.parametrize("hub_id", [SMOLLM, GRANITE])
def test_real_models_match(measured, hub_id):
    folder = real_model(hub_id)
    tokens = prose_tokens(folder, 512)
    expected = transformers_logits(folder, tokens)
    with loaded(folder) as model:
        assert measured("KL", mean_kl(expected, model.logits(tokens))) < 0.002
