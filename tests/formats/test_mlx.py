import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mag.errors import MagError
from mag.formats import open_checkpoint
from tests.support.logits import TORCH_DEVICES, reference_logits
from tests.support.models import edit_json, tiny_model

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stream(codes, bits):
    planes = np.unpackbits(codes.byte().numpy()[..., None], -1, count=bits, bitorder="little")
    packed = np.packbits(planes.reshape(*codes.shape[:-1], -1), -1, bitorder="little")
    return torch.from_numpy(packed).view(torch.uint32)


def affine(module, weights, bits, group, dtype=torch.bfloat16):
    """A module's tensors, and the weights that they stand for. Scales are negative."""
    groups = weights.unflatten(-1, (-1, group))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales, biases = ((low - high) / (2**bits - 1)).bfloat16(), high.bfloat16()
    codes = ((groups - biases) / scales).round().clamp(0, 2**bits - 1)
    tensors = {
        f"{module}.weight": stream(codes.flatten(-2), bits),
        f"{module}.scales": scales[..., 0].to(dtype),
        f"{module}.biases": biases[..., 0].to(dtype),
    }
    return tensors, (codes * scales + biases).flatten(-2)


def opened(folder, tensors, **quantization):
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    config = {"model_type": "llama", "quantization": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return open_checkpoint(folder)


def values(checkpoint, device="cpu"):
    weight = checkpoint.tensors["m.weight"].weight()
    return weight.read(0, weight.shape[0], torch.device(device)).dequantise().cpu()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize(
    ("bits", "group", "dtype"),
    [
        (2, 64, torch.bfloat16),
        (3, 32, torch.float32),
        (4, 64, torch.bfloat16),
        (5, 128, torch.float16),
        (6, 64, torch.bfloat16),
        (8, 32, torch.float16),
    ],
)
def test_affine_weights_are_exact(tmp_path, bits, group, dtype, device):
    tensors, expected = affine("m", normal(2, 3, 256), bits, group, dtype)
    checkpoint = opened(tmp_path, tensors, bits=4, group_size=64, m={"group_size": group})
    assert values(checkpoint, device).equal(expected)
    assert (checkpoint.quant, checkpoint.quantize) == (f"MLX-{bits}bit", "none")


@pytest.mark.parametrize(
    ("mode", "group", "dtype"),
    [("mxfp4", 32, torch.float8_e8m0fnu), ("nvfp4", 16, torch.float8_e4m3fn)],
)
def test_four_bit_floats_are_exact(tmp_path, mode, group, dtype):
    codes, scales = torch.arange(384).view(2, 3, 64) * 7 % 16, normal(2, 3, 64 // group).exp()
    tensors = {"m.weight": stream(codes, 4), "m.scales": scales.to(dtype).view(torch.uint8)}
    expected = E2M1[codes] * scales.to(dtype).float().repeat_interleave(group, -1)
    if mode == "nvfp4":
        tensors["m.global_scale"] = torch.tensor([1.0, 0.25]) * 6 * 448
        expected[1] /= 4
    assert values(opened(tmp_path, tensors, mode=mode, bits=4, group_size=group)).equal(expected)


@pytest.mark.parametrize(
    ("settings", "lacking", "cause"),
    [
        ({"mode": "mxfp8"}, "", "MLX's mode 'mxfp8'"),
        ({"m": {"mode": "mxfp8"}}, "", "MLX's mode 'mxfp8'"),
        ({"group_size": 256}, "", "'m' in 1 bits with groups of 256"),
        ({}, "m.biases", "scales and biases of 'm' do not fit"),
        ({}, "m.scales", "'m.weight' lacks its codes or scales"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, settings, lacking, cause):
    tensors, _ = affine("m", normal(2, 64), 4, 64)
    tensors.pop(lacking, None)
    with pytest.raises(MagError, match=cause):
        opened(tmp_path, tensors, **{"bits": 4, "group_size": 64} | settings)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("mixer.switch_mlp.fc1", "mixer.experts.up_proj"),
        ("mixer.switch_mlp.fc2", "mixer.experts.down_proj"),
        ("experts.switch_glu.gate_proj", "experts.gate_proj"),
        ("block_sparse_moe.switch_mlp.down_proj", "block_sparse_moe.output_linear"),
        ("feed_forward.switch_mlp.up_proj", "feed_forward.experts.up_proj"),
        ("feed_forward.up_proj", "feed_forward.w3"),
    ],
)
def test_modules_get_their_usual_names(tmp_path, theirs, ours):
    checkpoint = opened(tmp_path, {f"layers.0.{theirs}.weight": normal(2, 32)})
    assert checkpoint.tensors.keys() == {f"layers.0.{ours}.weight"}


def as_mlx_names_them(tensors):
    for name, tensor in tensors.items():
        name = "language_model." + name.replace("model.language_model.", "model.")
        experts = name.replace(".experts.", ".switch_mlp.") + ".weight"
        if name.endswith("gate_up_proj"):
            for half, part in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                yield experts.replace("gate_up", half), part.contiguous()
        elif name.endswith("conv1d.weight"):
            yield name, tensor.mT.contiguous()
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            yield name, tensor + 1
        else:
            yield experts if ".experts." in name else name, tensor


@pytest.mark.parametrize("quantised", [False, True])
def test_a_converted_model_gives_the_logits_of_its_source(tmp_path, quantised):
    source, target = (tiny_model(tmp_path / name, "qwen35moe", "hf") for name in "ab")
    tensors, converted = load_file(source / "model.safetensors"), {"vision_tower.w": normal(2)}
    for name, tensor in as_mlx_names_them(tensors):
        if quantised and tensor.shape[-1] % 32 == 0 and tensor.dim() > 1:
            bits = 6 if "up_proj" in name else 8
            converted |= affine(name.removesuffix(".weight"), tensor, bits, 32)[0]
        else:
            converted[name] = tensor
    save_file(converted, target / "model.safetensors", {"format": "mlx"})
    if quantised:
        edit_json(target / "config.json", quantization={"bits": 8, "group_size": 32})
    expected, got = (reference_logits(folder, [5, 6, 7, 8]) for folder in (source, target))
    assert (got - expected).norm() / expected.norm() < (0.05 if quantised else 1e-5)
