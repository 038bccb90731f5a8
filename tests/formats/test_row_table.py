import gguf
import numpy as np
import pytest
import torch

from mag.formats.encodings import ENCODINGS
from mag.formats.row_table import row_table
from mag.formats.tensor import Tensor
from mag.formats.versions import OpenFile
from tests.formats.test_tensors import stored


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"])
def test_a_row_is_the_same_among_few_and_among_many(tmp_path, kind):
    random = np.random.default_rng(0)
    numbers = random.normal(size=(50, 96)).astype(np.float32)
    raw = gguf.quantize(numbers, gguf.GGMLQuantizationType[kind])
    (path := tmp_path / "table").write_bytes(b"head" + raw.tobytes())
    table = row_table([Tensor.stored("table", (50, 96), ENCODINGS[kind], OpenFile(path), 4)])
    rows = random.integers(50, size=2000)
    many, few = (table.take(rows[:count], torch.device("cpu")) for count in (2000, 16))
    assert torch.allclose(few, many[:16], atol=1e-6, rtol=0)
    assert np.abs(many.numpy() - numbers[rows]).max() < 0.5


def test_a_few_rows_in_iq4_nl_are_those_of_the_gguf_package(tmp_path):
    tensor, numbers = stored(tmp_path, "IQ4_NL", 50, 96)
    rows = np.array([49, 0, 7, 7])
    assert row_table([tensor]).take(rows, torch.device("cpu")).equal(numbers[rows])
