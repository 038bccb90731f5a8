"""gpt-oss as it is published: safetensors whose experts are in MXFP4."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.kernels.ir import ops
from mag.kernels.ir.weights import MXFP4, Q8
from mag.models import trace
from tests.support.engines import words
from tests.support.logits import Loaded, mean_kl, reference_logits
from tests.support.models import edit_json, tiny_model
from tests.support.triton import Interpreted

TOKENS, WEIGHTS = words(20), "model.safetensors"
DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture
def twins(tmp_path):
    """A model in MXFP4, and the same in floats as transformers decodes it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, plain = (tiny_model(tmp_path / name, "gpt_oss", "hf") for name in "ab")
    rng, coded, floats = np.random.default_rng(0), *(load_file(plain / WEIGHTS) for _ in "ab")
    for name in [name for name in floats if name.endswith("_proj")]:
        count, columns, rows = coded.pop(name).shape
        blocks = rng.integers(0, 256, (count, rows, columns // 32, 16), np.uint8)
        scales = rng.integers(120, 124, blocks.shape[:-1], np.uint8)
        coded |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        both = map(torch.from_numpy, (blocks, scales))
        floats[name] = convert_moe_packed_tensors(*both, dtype=torch.float32).contiguous().numpy()
    save_file(coded, packed / WEIGHTS), save_file(floats, plain / WEIGHTS)
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    return packed, plain


def test_its_experts_are_exact_and_stay_in_four_bits(twins):
    packed, plain = twins
    assert mean_kl(reference_logits(plain, TOKENS), reference_logits(packed, TOKENS)) < 1e-10
    model = trace(open_checkpoint(packed, "q8"))
    stacks = [stack for op in model.graph.ops if isinstance(op, ops.Experts) for stack in op.stacks]
    assert model.quant == "MXFP4" and {stack.layout for stack in stacks} == {MXFP4}
    assert model.graph.landmarks.head.layout is Q8


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(f"{DOWN}_scales"), "do not fit each other"),
        (lambda tensors: tensors.pop(f"{DOWN}_blocks"), "lacks its blocks"),
        (lambda t: t.update({f"{DOWN}_scales": t[f"{DOWN}_scales"][:1]}), "do not fit each other"),
    ],
)
def test_blocks_and_scales_that_do_not_match_are_refused(twins, change, cause):
    change(tensors := load_file(twins[0] / WEIGHTS))
    save_file(tensors, twins[0] / WEIGHTS)
    with pytest.raises(MagError, match=cause):
        open_checkpoint(twins[0])


def test_an_experts_result_past_float16_is_not_clipped_on_a_gpu(tmp_path):
    folder = tiny_model(tmp_path, "gpt_oss", "hf", settings={"num_hidden_layers": 1})
    tensors = load_file(folder / WEIGHTS)
    tensors[f"{DOWN}_bias"] *= 2e5
    save_file(tensors, folder / WEIGHTS)
    model = Loaded(Interpreted(), trace(open_checkpoint(folder, "none")).graph)
    assert mean_kl(reference_logits(folder, TOKENS), model.logits(TOKENS, chunk=32)) < 1e-4
