"""Reads of weights run ahead of their use, by a bounded amount, and give the same numbers."""

from contextlib import closing

import numpy as np
import pytest
import torch

from mag.errors import FileChangedError, MagError
from mag.formats.encodings import ENCODINGS
from mag.formats.tensor import Tensor
from mag.formats.versions import OpenFile
from mag.kernels.ir.weights import F32, AsyncRead, Weight
from mag.kernels.memory.read_ahead import read_ahead

CPU, AHEAD, WINDOW = torch.device("cpu"), 3, 48 << 20


def noting(events, broken=()):
    """Ten parts, of which AHEAD fill the window."""

    def begin(start, stop, device):
        def end():
            events.append(("end", start))
            if start in broken:
                raise MagError(f"part {start} is damaged")
            return start

        events.append(("begin", start))
        return end

    weight = Weight("w", (10, WINDOW // 4 // AHEAD), F32, AsyncRead(begin))
    return read_ahead([(weight, range(n, n + 1)) for n in range(10)], CPU, WINDOW)


def on_their_way(events):
    return np.cumsum([1 if kind == "begin" else -1 for kind, _ in events])


def test_parts_come_in_order_with_a_window_of_them_on_their_way():
    assert list(noting(events := [])) == list(range(10))
    assert on_their_way(events).max() == AHEAD


def test_no_read_outlasts_a_load_that_gives_up():
    with closing(noting(events := [], broken=[1])) as parts:
        assert next(parts) == 0
    assert on_their_way(events)[-1] == 0 and len(events) == 2 * AHEAD


def test_the_first_failure_is_raised_in_its_turn():
    parts = noting(events := [], broken=[1, 2])
    assert next(parts) == 0
    with pytest.raises(MagError, match="part 1"):
        next(parts)
    assert on_their_way(events)[-1] == 0


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def stored(tmp_path):
    """It is several of the copies' pieces long, and ends within one."""
    numbers = np.random.default_rng(0).standard_normal((5000, 1024), np.float32)
    numbers.tofile(path := tmp_path / "weights")
    return numbers, path, Tensor.stored("w", numbers.shape, ENCODINGS["F32"], OpenFile(path), 0)


def test_overlapping_reads_of_a_file_give_its_numbers(stored, device):
    numbers, _, tensor = stored
    spans = [range(5000), range(1, 2), range(7, 2055), range(100, 4999)]
    parts = read_ahead([(tensor.weight(), rows) for rows in spans], torch.device(device), WINDOW)
    for rows, part in zip(spans, parts, strict=True):
        assert np.array_equal(part.dequantise().cpu(), numbers[rows])


def test_a_file_that_was_cut_short_fails_the_read(stored, device):
    _, path, tensor = stored
    path.write_bytes(b"short")
    with pytest.raises(FileChangedError):
        list(read_ahead([(tensor.weight(), range(5000))] * 2, torch.device(device), WINDOW))
