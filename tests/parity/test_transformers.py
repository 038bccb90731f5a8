"""The executor against transformers in float32."""

from functools import partialmethod

import pytest

from mag.formats import open_checkpoint
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Tracer
from mag.kernels.ir.ops.expression import read
from mag.models import trace
from mag.models.hyper_connections import Streams
from tests.support.logits import DEVICES, Loaded, loaded, mean_kl, prose_tokens, reference_logits
from tests.support.models import (
    FAMILIES,
    GRANITE,
    SMOLLM,
    real_model,
    realistic_routing,
    tiny_model,
)
from tests.support.oracles import transformers_logits, transformers_model
from tests.support.parity import ROUNDING, share_of_limit

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128}
OWN_YARN = YARN | {"truncate": False, "attention_factor": 1.2, "beta_fast": 8.0, "beta_slow": 2.0}
PARTIAL_YARN = YARN | {"rope_theta": 10000.0, "partial_rotary_factor": 0.25}
FOUR_LAYERS = {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
}
TINY = {
    "llama": ("llama", {}),
    "llama3-rope": ("llama", {"rope_scaling": LLAMA3}),
    "linear-rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "yarn": ("llama", {"rope_scaling": YARN}),
    "own-yarn": ("qwen3", {"rope_scaling": OWN_YARN}),
    "partial-yarn": ("qwen3next", {"rope_parameters": PARTIAL_YARN}),
    "smollm3-yarn": ("smollm3", {"rope_scaling": YARN}),
    "minimax-yarn": ("minimax_m2", {"rope_scaling": YARN}),
    **{name: (name, {}) for name in ("smollm3", "qwen3next", "glm4moe", "minimax_m2", "gpt_oss")},
    **{name: (name, {}) for name in ("qwen4exp", "glm4moelite")},
    "ministral3": ("ministral3", {}),
    "glm-air": ("glm4moe", {"use_qk_norm": False, "n_shared_experts": 1}),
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
                measured(f"KL, {name} by {chunk}", mean_kl(expected, actual))
                assert share_of_limit(family, expected, actual) < 1


@pytest.mark.parametrize("family", ROUNDING)
def test_layers_that_are_a_percent_off_are_caught(tmp_path, monkeypatch, family):
    def added_too_much(t, mistake, *values, scale=1.0, **options):
        return t.record(ops.RowWise.residual_add(*values, scale=scale * (1 + mistake), **options))

    def streams_get_too_much(streams, mistake, x):
        add(streams, streams._t.compute(read(x) * (1 + mistake), wide=True))

    add = Streams.add
    folder = tiny_model(tmp_path, family, "hf", settings=realistic_routing(family))
    tokens = prose_tokens(folder, 128)
    expected = transformers_logits(folder, tokens)
    with loaded(folder) as model:
        for mistake in (0.03, 0.01):
            with monkeypatch.context() as patch:
                patch.setattr(Tracer, "add", partialmethod(added_too_much, mistake))
                patch.setattr(Streams, "add", partialmethod(streams_get_too_much, mistake))
                planted = trace(open_checkpoint(folder, "none")).graph
            wrong = Loaded(model.backend, planted)
            assert share_of_limit(family, expected, wrong.logits(tokens)) > 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_tuned_model_matches(tmp_path, measured, device):
    folder = tiny_model(tmp_path, "qwen35moe", "hf", settings=realistic_routing("qwen35moe"))
    tokens = prose_tokens(folder, 256)
    expected = reference_logits(folder, tokens, "q8")
    assert measured("KL of q8", mean_kl(transformers_logits(folder, tokens), expected)) < 0.002
    with loaded(folder, device, "q8") as model:
        for chunk in (1, 256):
            actual = model.logits(tokens, chunk=chunk, tuned=True)
            measured(f"KL, chunks of {chunk}", mean_kl(expected, actual))
            assert share_of_limit("qwen35moe", expected, actual) < 1


@pytest.mark.parametrize("family", FAMILIES)
def test_what_save_pretrained_writes_in_shards_matches(tmp_path, family):
    folder = tiny_model(tmp_path, family, "hf")
    transformers_model(folder).save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 1
    tokens = prose_tokens(folder, 64)
    with loaded(tmp_path / "saved") as model:
        assert share_of_limit(family, transformers_logits(folder, tokens), model.logits(tokens)) < 1


@pytest.mark.weights
@pytest.mark.parametrize(("hub_id", "limit"), [(SMOLLM, 8 * 5e-7), (GRANITE, 2.8 * 7e-4)])
def test_real_models_match(measured, hub_id, limit):
    """Each limit is a margin times what was measured. Ties between experts make up Granite's."""
    folder = real_model(hub_id)
    tokens = prose_tokens(folder, 512)
    expected = transformers_logits(folder, tokens)
    with loaded(folder) as model:
        assert measured("KL", mean_kl(expected, model.logits(tokens))) < limit
