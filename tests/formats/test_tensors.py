import gguf
import numpy as np
import pytest
import torch

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.formats.encodings import ENCODINGS
from mag.formats.tensor import Tensor
from mag.kernels.ir.weights import Q4_MIN, Q8
from tests.support.convert import write_gguf
from tests.support.logits import TORCH_DEVICES

CPU = torch.device("cpu")
HALVES = {
    "Q8_0": [0],
    "Q4_0": [0],
    "Q4_1": [0, 1],
    "Q5_0": [0],
    "Q5_1": [0, 1],
    "Q3_K": [54],
    "Q4_K": [0, 1],
    "Q5_K": [0, 1],
    "Q6_K": [104],
    "Q2_K": [40, 41],
    **{f"IQ{name}": [0] for name in ("1_S", "2_XXS", "2_XS", "2_S", "3_XXS", "3_S")},
    "IQ4_NL": [0],
    "IQ4_XS": [0],
}
SCALE_BYTES = {"MXFP4": ([0], 104, 141), "NVFP4": ([0, 1, 2, 3], 0, 128)}  # places, and a range
SCALE_BYTES["IQ1_M"] = [55], 0, 112  # its top nibble is that of the block's float16


def opened(tmp_path, *tensors):
    path = write_gguf(tmp_path / "t.gguf", {"general.architecture": "llama"}, tensors)
    return open_checkpoint(path).tensors


def stored(tmp_path, name, *shape, beside=()):
    """A tensor in which every bit is random, and its values according to the `gguf` package."""
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[name]
    if ENCODINGS[name].layout.quantised:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = rng.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
        if places := HALVES.get(name):
            blocks.view(np.float16)[:, places] = rng.normal(size=(len(blocks), len(places)))
        else:
            places, low, high = SCALE_BYTES[name]
            blocks[:, places] = rng.integers(low, high, (len(blocks), len(places)))
        data = blocks.reshape(*shape[:-1], -1)
    else:
        data = gguf.quantize(rng.standard_normal(shape, np.float32), kind)
    tensor = opened(tmp_path, ("t.weight", data, name), *beside)["t.weight"]
    return tensor, torch.from_numpy(gguf.dequantize(data, kind))


def values(weight, start=0, stop=None, device=CPU):
    planes = weight.read(start, stop or weight.shape[0], device)
    assert planes.layout == weight.layout and planes.codes.device.type == device.type
    return planes.dequantise().cpu()


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("name", ENCODINGS)
def test_each_type_dequantises_as_the_gguf_package_does(tmp_path, name, device):
    tensor, expected = stored(tmp_path, name, 3, 5, 768)
    assert values(tensor.weight(), device=torch.device(device)).equal(expected)
    assert values(tensor.weight(), 1, 2, torch.device(device)).equal(expected[1:2])


@pytest.mark.parametrize("name", ["BF16", "Q5_0", "Q6_K"])
def test_row_views(tmp_path, name):
    matrix, expected = stored(tmp_path, name, 10, 256)
    order = np.array([4, 0, 3, 1])
    assert values(matrix.rows(2, 6).weight(), 1, 99).equal(expected[3:8])
    assert values(matrix.rows(2, 6).take(order).weight(), 1, 3).equal(expected[[2, 5]])
    stack = Tensor.stacked("s", [matrix.rows(5, 5), matrix.rows(0, 5)])
    assert values(stack.rows(1, 2).weight()).equal(torch.stack([expected[6:8], expected[1:3]]))


@pytest.mark.parametrize("name", ["BF16", "Q5_0", "MXFP4"])
def test_column_views(tmp_path, name):
    stack, expected = stored(tmp_path, name, 2, 3, 128)
    assert values(stack.columns(32, 64).weight(), 1).equal(expected[1:, :, 32:96])


def test_columns_do_not_cut_blocks(tmp_path):
    with pytest.raises(MagError, match=r"'t\.weight' is Q4_K.*columns 0 to 128"):
        stored(tmp_path, "Q4_K", 2, 256)[0].columns(0, 128)


@pytest.mark.parametrize(
    ("shape", "factors"), [((6, 128), [0.3]), ((3, 6, 128), [0.3]), ((3, 6, 128), [0.3, 0.7, 2])]
)
def test_nvfp4_takes_its_factors_in(tmp_path, shape, factors):
    factors = np.array(factors, np.float32)
    beside = [("t.scale", factors, "F32"), ("t.input_scale", factors, "F32")]
    tensor, plain = stored(tmp_path, "NVFP4", *shape, beside=beside)
    expected = plain * torch.from_numpy(factors).view(-1, *[1] * (len(shape) - 1))
    assert open_checkpoint(tmp_path / "t.gguf").tensors.keys() == {"t.weight"}
    got = values(tensor.rows(2, 3).weight(), 1)
    assert torch.allclose(got, expected[..., 2:5, :][1:], rtol=2**-11, atol=0)


def test_a_scale_beside_another_type_stays_a_tensor(tmp_path):
    stored(tmp_path, "Q4_0", 2, 3, 32, beside=[("t.scale", np.ones(2, np.float32), "F32")])
    assert open_checkpoint(tmp_path / "t.gguf").tensors.keys() == {"t.weight", "t.scale"}


def test_factors_that_do_not_fit_are_refused(tmp_path):
    with pytest.raises(MagError, match=r"'t\.scale' is not a float for each matrix"):
        stored(tmp_path, "NVFP4", 3, 2, 64, beside=[("t.scale", np.ones(2, np.float32), "F32")])


@pytest.mark.parametrize("exponent", [141, 255])
def test_a_scale_beyond_float16_is_refused(tmp_path, exponent):
    tensor = opened(tmp_path, ("t", np.full((1, 17), exponent, np.uint8), "MXFP4"))["t"]
    with pytest.raises(MagError, match="'t' has MXFP4 scales too large for float16"):
        values(tensor.weight())


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_small_tensors_are_read_on_the_host(tmp_path, name):
    tensor, expected = stored(tmp_path, name, 7)
    assert np.array_equal(tensor.floats(), expected)


@pytest.mark.parametrize(("layout", "error"), [(Q8, 0.01), (Q4_MIN, 0.1)])
def test_floats_are_quantised_as_they_are_read(tmp_path, layout, error):
    tensor, expected = stored(tmp_path, "BF16", 16, 96)
    assert 0 < (values(tensor.weight(layout)) - expected).std() < error
