"""LoRA adapters against peft in float32."""

import pytest
import torch

from tests.support.adapters import as_gguf, trained_by_peft
from tests.support.logits import DEVICES, loaded, mean_kl, prose_tokens
from tests.support.models import FAMILIES, SMOLLM, real_model, realistic_routing, tiny_model
from tests.support.oracles import transformers_logits
from tests.support.parity import share_of_limit

TOKENS = 96


def peft_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_either_kind_of_adapter_matches_over_either_kind_of_base(
    tmp_path, measured, family, device
):
    settings = realistic_routing(family)
    folder = tiny_model(tmp_path, family, "hf", settings=settings)
    file = tiny_model(tmp_path, family, "gguf", settings=settings, kind="F16")
    tokens, adapter = prose_tokens(folder, TOKENS), tmp_path / "adapter"
    adapted = peft_logits(trained_by_peft(folder, adapter), tokens)
    plain = transformers_logits(folder, tokens)
    assert share_of_limit(family, adapted, plain) > 100
    adapters = adapter, as_gguf(folder, adapter, tmp_path / "adapter.gguf")
    for name, base in (("safetensors", folder), ("GGUF", file)):
        with loaded(base, device, adapters=adapters) as model:
            model.adapters = (1, 0, 2)
            results = model.batch_logits([tokens] * 3, chunks=[32, 23, 17])
        for kind, expected, actual in zip(
            ("PEFT", "none", "GGUF"), (adapted, plain, adapted), results, strict=True
        ):
            measured(f"KL, adapter {kind} over {name}", mean_kl(expected, actual))
            assert share_of_limit(family, expected, actual) < 1, (kind, name)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "r": 9},
        {"rank_pattern": {"q_proj": 40}, "alpha_pattern": {r"layers\.1\..*_proj": 3, "v_proj": 20}},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
    ],
)
def test_pefts_settings_scale_as_in_peft(tmp_path, settings):
    folder, adapter = tiny_model(tmp_path, "llama", "hf"), tmp_path / "adapter"
    tokens = prose_tokens(folder, TOKENS)
    expected = peft_logits(trained_by_peft(folder, adapter, **settings), tokens)
    with loaded(folder, adapters=[adapter]) as model:
        model.adapters = (1,)
        assert share_of_limit("llama", expected, model.logits(tokens)) < 1


@pytest.mark.weights
def test_real_weights_match_with_two_adapters_in_one_step(tmp_path, measured):
    folder, adapters = real_model(SMOLLM), [tmp_path / "a", tmp_path / "b"]
    tokens = prose_tokens(folder, TOKENS)
    expected = [
        peft_logits(trained_by_peft(folder, path, seed, r=rank, lora_alpha=rank), tokens)
        for seed, (path, rank) in enumerate(zip(adapters, (16, 8), strict=True))
    ]
    assert mean_kl(*expected) > 0.01
    with loaded(folder, adapters=adapters) as model:
        model.adapters = (1, 2)
        results = model.batch_logits([tokens] * 2, chunks=[32, 32])
    for wanted, actual in zip(expected, results, strict=True):
        measured("KL", kl := mean_kl(wanted, actual))
        assert kl < 4e-6
