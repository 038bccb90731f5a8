"""Safetensors in FP8 and NVFP4, against the floats that they stand for."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.kernels.ir.weights import F16, NVFP4, Q8
from mag.models import trace
from tests.support.engines import words
from tests.support.logits import loaded, mean_kl, reference_logits
from tests.support.models import edit_json, tiny_model

TOKENS, WEIGHTS, E4M3 = words(20), "model.safetensors", torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
QUERIES = "model.layers.0.self_attn.q_proj.weight"


def fp8(scale_name, block):
    """`block` gives a scale's rows and columns from the matrix's. The last blocks may be short."""

    def code(weight):
        *stack, rows, columns = weight.shape
        height, width = block(rows, columns)
        scales = (1 + torch.rand(*stack, -(-rows // height), -(-columns // width))) / 300
        each = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)
        codes = (weight / each[..., :rows, :columns]).clamp(-448, 448).to(E4M3)
        stored = scales.reshape(stack) if (height, width) == (rows, columns) else scales
        return {"": codes, scale_name: stored}, codes.float() * each[..., :rows, :columns]

    return code


def nvfp4(codes_name, factor_name):
    def code(weight):
        codes = torch.randint(16, weight.shape, dtype=torch.uint8)
        scales = (100 + 300 * torch.rand(*weight.shape[:-1], weight.shape[-1] // 16)).to(E4M3)
        factor = (1 + torch.rand(weight.shape[:-2])) / 1e4
        floats = E2M1[codes.long()] * scales.float().repeat_interleave(16, -1)
        stored = factor if factor_name == "_scale_2" else 1 / factor
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        parts = {codes_name: packed, "_scale": scales, factor_name: stored}
        return parts, floats * factor[..., None, None]

    return code


BLOCKS = {"weights": {"block_structure": [48, 32]}}
FORMS = {
    "blocks": (fp8("_scale_inv", lambda *_: (48, 64)), "fp8", {"weight_block_size": [48, 64]}),
    "one scale": (fp8("_scale_inv", lambda *all: all), "fp8", {"weight_block_size": None}),
    "rows": (
        fp8("_scale", lambda _, columns: (1, columns)),
        "compressed-tensors",
        {"format": "float-quantized"},
    ),
    "grouped blocks": (
        fp8("_scale", lambda *_: (48, 32)),
        "compressed-tensors",
        {"format": "float-quantized", "config_groups": {"group_0": BLOCKS}, "transform_config": {}},
    ),
    "ModelOpt's FP8": (fp8("_scale", lambda *all: all), "modelopt", {"quant_algo": "FP8"}),
    "ModelOpt's NVFP4": (nvfp4("", "_scale_2"), "modelopt", {"quant_algo": "NVFP4"}),
    "packed NVFP4": (
        nvfp4("_packed", "_global_scale"),
        "compressed-tensors",
        {"format": "nvfp4-pack-quantized"},
    ),
}


def twins(folder, form, family="minimax_m2"):
    """A model whose layers' matrices are quantised, and the same in floats."""
    packed, plain = (tiny_model(folder / name, family, "hf") for name in "ab")
    (code, method, settings), floats = FORMS[form], load_file(plain / WEIGHTS)
    coded = dict(floats)
    torch.manual_seed(0)
    for name, weight in list(coded.items()):
        if ("self_attn" in name or "experts" in name) and weight.dim() > 1:
            parts, floats[name] = code(coded.pop(name))
            coded |= {name + end: part for end, part in parts.items()}
            coded[name.removesuffix(".weight") + ".input_scale"] = torch.tensor(0.1)
    save_file(coded, packed / WEIGHTS), save_file(floats, plain / WEIGHTS)
    edit_json(packed / "config.json", quantization_config={"quant_method": method, **settings})
    return packed, plain


@pytest.mark.parametrize("family", ["minimax_m2", "qwen35moe"], ids=["apart", "stacked"])
@pytest.mark.parametrize("form", FORMS)
def test_each_weight_is_its_code_times_its_scales(tmp_path, form, family):
    packed, plain = (trace(open_checkpoint(p, "none")).graph for p in twins(tmp_path, form, family))
    for ours, theirs in zip(packed.weights, plain.weights, strict=True):
        for rows in ((0, 1), (1, ours.shape[0])):
            got, want = (w.read(*rows, torch.device("cpu")).dequantise() for w in (ours, theirs))
            assert torch.allclose(got, want, rtol=2**-11 * 1.01, atol=2**-24)


@pytest.mark.parametrize(
    ("form", "quantize", "quant", "layout"),
    [
        ("blocks", "q8", "q8", Q8),
        ("blocks", "none", "FP8", F16),
        ("packed NVFP4", "q8", "NVFP4", NVFP4),
    ],
)
def test_fp8_is_held_as_floats_would_be_and_nvfp4_as_it_is(tmp_path, form, quantize, quant, layout):
    model = trace(open_checkpoint(twins(tmp_path, form)[0], quantize))
    (queries,) = (weight for weight in model.graph.weights if weight.name == QUERIES)
    assert (model.quant, queries.layout) == (quant, layout)


@pytest.mark.parametrize("form", ["blocks", "ModelOpt's NVFP4"])
def test_a_backend_runs_it(tmp_path, form):
    packed, plain = twins(tmp_path, form)
    with loaded(packed) as model:
        assert mean_kl(reference_logits(plain, TOKENS), model.logits(TOKENS)) < 2e-5


@pytest.mark.parametrize(
    ("form", "change", "cause"),
    [
        ("blocks", {"_scale_inv": None}, "lacks its codes or scales"),
        ("blocks", {"_scale_inv": torch.ones(2, 7)}, "do not fit it"),
        ("blocks", {"_scale_inv": torch.ones(3, 1, dtype=torch.uint8)}, "unknown form of FP8"),
        ("rows", {"_zero_point": torch.ones(1)}, "weight_zero_point"),
        ("ModelOpt's NVFP4", {"_scale_2": None}, "unknown form of 4 bits"),
        ("ModelOpt's NVFP4", {"_scale_2": torch.ones(5)}, "is not a float for each matrix"),
        ("packed NVFP4", {"_global_scale": torch.zeros(1)}, "too large for float16"),
        ("one scale", {"_scale_inv": torch.tensor(torch.nan)}, "too large for float16"),
    ],
)
def test_scales_that_are_missing_odd_or_damaged_are_refused(tmp_path, form, change, cause):
    packed, _ = twins(tmp_path, form)
    tensors = load_file(packed / WEIGHTS) | {QUERIES + end: one for end, one in change.items()}
    save_file({name: one for name, one in tensors.items() if one is not None}, packed / WEIGHTS)
    with pytest.raises(MagError, match=cause):
        reference_logits(packed, TOKENS)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "'pack-quantized'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "transform_config": {"R1": {}}}, "has a transform_config"),
    ],
)
def test_other_forms_are_refused_by_name(tmp_path, settings, cause):
    folder = tiny_model(tmp_path, "llama", "hf")
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(MagError, match=cause):
        open_checkpoint(folder)
