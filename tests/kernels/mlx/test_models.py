"""Whole models against transformers and mlx-lm."""

import mlx.core as mx
import numpy as np
import pytest
import torch

from mag.formats import open_checkpoint
from mag.kernels.backends.mlx.backend import MlxBackend
from mag.models import trace
from tests.support.logits import Loaded, mean_kl, prose_tokens, reference_logits
from tests.support.models import FAMILIES, SMOLLM, real_model, realistic_routing, tiny_model
from tests.support.oracles import transformers_logits
from tests.support.parity import share_of_limit
from tests.support.processes import mag


def loaded(backend, path, quantize="none"):
    return Loaded(backend, trace(open_checkpoint(path, quantize)).graph)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model_matches_transformers_alone_and_in_a_batch(backend, tmp_path, family):
    folder = tiny_model(tmp_path, family, "hf", settings=realistic_routing(family))
    tokens, model = prose_tokens(folder, 200), loaded(backend, folder)
    whole = model.logits(tokens, chunk=64)
    assert share_of_limit(family, transformers_logits(folder, tokens), whole) < 1
    for logits in model.batch_logits([tokens[:40], tokens[:6]], chunks=[13, 1]):
        assert mean_kl(whole[: len(logits)], logits) < 1e-4


def test_a_mac_s_float16_activations_match_too(tmp_path):
    folder = tiny_model(tmp_path, "qwen35", "hf")
    tokens, model = prose_tokens(folder, 70), loaded(MlxBackend(dtype=mx.float16), folder, "q8")
    assert (
        share_of_limit(
            "qwen35", reference_logits(folder, tokens, "q8"), model.logits(tokens, chunk=64)
        )
        < 1
    )


@pytest.mark.weights
def test_a_real_model_answers():
    options = "--device", "mlx", "--temperature", 0, "--max-tokens", 7, "--draft", "off"
    result = mag("run", real_model(SMOLLM), "What is the capital of France?", *options)
    assert result.returncode == 0 and "Paris" in result.stdout, result.stderr


@pytest.mark.peer
@pytest.mark.weights
@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
def test_logits_agree_with_mlx_lm_on_what_it_quantised(backend, tmp_path, mode):
    mlx_lm, folder = pytest.importorskip("mlx_lm"), tmp_path / "quantised"
    mlx_lm.convert(str(real_model(SMOLLM)), folder, quantize=True, q_mode=mode, dtype="float16")
    tokens, (theirs, _) = prose_tokens(folder, 32), mlx_lm.load(str(folder))
    theirs.set_dtype(mx.float32)
    expected = torch.from_numpy(np.array(theirs(mx.array([tokens]))[0].astype(mx.float32)))
    kl = mean_kl(expected, loaded(backend, folder).logits(tokens, chunk=32))
    print(f"KL {kl:.2g}")
    assert kl < 1e-4
