"""Logits do not depend on how a prompt is cut up, or on what runs beside it."""

import pytest

from tests.support.logits import DEVICES, loaded, mean_kl, prose_tokens
from tests.support.models import FAMILIES, SMOLLM, real_model, realistic_routing, tiny_model

ROUNDING = 1e-4  # mean KL: a twentieth of what is allowed against transformers
# With 0, two experts tie at some token, and a GPU's kernels differ.
SEEDS = {"nemotron_h_moe": 1, "gpt_oss": 7}


def worst_kl(model, tokens, chunks):
    prompt, others = tokens[:150], [tokens[150:170], tokens[170:]]
    whole = model.logits(prompt, chunk=128)
    ways = [model.logits(prompt, chunk=chunk) for chunk in chunks]
    ways.append(model.batch_logits([others[0], prompt, others[1]], chunks=[1, 13, 16])[1])
    ways.append(model.batch_logits([others[0], others[0][:7], prompt[:24]], chunks=[1, 1, 1])[2])
    return max(mean_kl(whole[: len(logits)], logits) for logits in ways)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_models(tmp_path, measured, family, device):
    path = tiny_model(
        tmp_path, family, seed=SEEDS.get(family, 0), settings=realistic_routing(family)
    )
    with loaded(path, device) as model:
        assert measured("KL", worst_kl(model, prose_tokens(path, 260), (1, 3, 67))) < ROUNDING


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "family",
    ["llama", "qwen35", "qwen35moe", "gemma4", "nemotron_h", "lfm2", "qwen4exp", "glm4moelite"],
)
def test_sessions_that_verify_drafts_together(tmp_path, measured, family, device):
    path = tiny_model(tmp_path, family, settings=realistic_routing(family))
    tokens = prose_tokens(path, 260)
    prompts = [tokens[:30], tokens[30:180], tokens[180:]]
    with loaded(path, device) as model:
        plain = [logits[:-1] for logits in model.batch_logits(prompts, chunks=[1, 1, 1])]
        ways = [model.verified_logits(prompts, size) for size in (4, 16)]
    worst = max(mean_kl(*pair) for way in ways for pair in zip(plain, way, strict=True))
    assert measured("KL", worst) < ROUNDING


@pytest.mark.weights
def test_a_real_model(measured):
    path = real_model(SMOLLM)
    with loaded(path) as model:
        assert measured("KL", worst_kl(model, prose_tokens(path, 200), (37,))) < ROUNDING
