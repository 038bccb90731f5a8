"""Qwen2.5's key biases are huge in a few channels: the 7B model's reach a norm of about 900."""

import pytest
from safetensors.numpy import load_file, save_file

from mag.formats import open_checkpoint
from mag.kernels.ir.reference import ReferenceSession
from mag.library.summary import ModelSummary
from mag.models import trace
from tests.support.logits import DEVICES, Loaded, loaded, mean_kl, prose_tokens
from tests.support.models import tiny_model
from tests.support.oracles import transformers_logits

SLOWEST = [63, 127]  # the pair that RoPE turns least, where real models keep their outliers


def with_outliers(folder, key, query):
    settings = {"hidden_size": 256, "rope_theta": 1e6}
    folder = tiny_model(folder, "qwen2", "hf", settings=settings)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.k_proj.bias"][SLOWEST] = key, -key
    tensors["model.layers.0.self_attn.q_proj.bias"][SLOWEST] = query, -query
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tokens = prose_tokens(folder, 128)
    return folder, tokens, transformers_logits(folder, tokens)


@pytest.fixture(scope="module")
def outliers(tmp_path_factory):
    return with_outliers(tmp_path_factory.mktemp("outliers"), 400, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_the_default_kv_type_keeps_such_keys_in_16_bits(outliers, measured, caplog, device):
    folder, tokens, expected = outliers
    with loaded(folder, device) as model:
        kept = measured("KL", mean_kl(expected, model.logits(tokens, kv="k8v4")))
        rounded = measured(
            "KL in 8 bits", mean_kl(expected, ReferenceSession("k8v8").forward(model.graph, tokens))
        )
        assert kept < 3e-4 and rounded > 50 * kept
    assert "KV cache is f16" in caplog.text


def test_estimates_count_16_bits(outliers):
    model = trace(open_checkpoint(outliers[0]))
    assert ModelSummary.of(model, 1, "k8v4") == ModelSummary.of(model, 1, "f16")


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """Its scores are 2 * 800 * 800 / sqrt(128), and float16 ends at 65504."""
    return with_outliers(tmp_path_factory.mktemp("overflowing"), 800, 800)


@pytest.mark.parametrize("device", DEVICES)
def test_scores_beyond_float16_do_not_overflow(overflowing, device):
    folder, tokens, _ = overflowing
    with loaded(folder, device) as model:
        assert model.logits(tokens[:9], chunk=8).isfinite().all()


def test_nor_do_they_on_mlx(overflowing):
    mx = pytest.importorskip("mlx.core")
    from mag.kernels.backends.mlx.backend import MlxBackend

    folder, tokens, _ = overflowing
    model = Loaded(MlxBackend(dtype=mx.float16), trace(open_checkpoint(folder)).graph)
    assert model.logits(tokens[:3], chunk=2).isfinite().all()
