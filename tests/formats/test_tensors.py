import gguf
import numpy as np
import pytest
import torch

from mag.formats import open_checkpoint
from mag.formats.tensor import ENCODINGS, Tensor
from mag.kernels.weights import Q4_MIN, Q8
from tests.support.convert import write_gguf
from tests.support.logits import DEVICES

CPU = torch.device("cpu")
HALVES = {
    "Q8_0": [0],
    "Q4_0": [0],
    "Q4_1": [0, 1],
    "Q5_0": [0],
    "Q4_K": [0, 1],
    "Q5_K": [0, 1],
    "Q6_K": [104],
}


def stored(tmp_path, name, *shape):
    """A tensor in which every bit is random, and its values according to the `gguf` package."""
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[name]
    if name in HALVES:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = rng.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
        blocks.view(np.float16)[:, HALVES[name]] = rng.normal(size=(len(blocks), len(HALVES[name])))
        data = blocks.reshape(*shape[:-1], -1)
    else:
        data = gguf.quantize(rng.standard_normal(shape, np.float32), kind)
    path = write_gguf(tmp_path / "t.gguf", {"general.architecture": "llama"}, [("t", data, name)])
    return open_checkpoint(path).tensors["t"], torch.from_numpy(gguf.dequantize(data, kind))


def values(weight, start=0, stop=None, device=CPU):
    planes = weight.read(start, stop or weight.shape[0], device)
    assert planes.layout == weight.layout and planes.codes.device.type == device.type
    return planes.dequantise().cpu()


@pytest.mark.parametrize("device", DEVICES)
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


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_small_tensors_are_read_on_the_host(tmp_path, name):
    tensor, expected = stored(tmp_path, name, 7)
    assert np.array_equal(tensor.floats(), expected)


@pytest.mark.parametrize(("layout", "error"), [(Q8, 0.01), (Q4_MIN, 0.1)])
def test_floats_are_quantised_as_they_are_read(tmp_path, layout, error):
    tensor, expected = stored(tmp_path, "BF16", 16, 96)
    assert 0 < (values(tensor.weight(layout)) - expected).std() < error
