"""Packing keeps to the room that the memory cap leaves, and gives the same bytes in any."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mag.formats.encodings import ENCODINGS
from mag.formats.tensor import Tensor
from mag.formats.versions import OpenFile
from mag.kernels.backends.triton.core import packer
from mag.kernels.ir.weights import Q4, Q8
from tests.support.triton import Interpreted

ROOM = 8 << 20


class Peak(TorchDispatchMode):
    """The most bytes that new tensors have held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if (address := storage.data_ptr()) not in self.live:
                self.live[address] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, address)
        self.bytes = max(self.bytes, sum(self.live.values()))
        return result


def stored(path, encoding, layout, shape):
    encoding = ENCODINGS[encoding]
    size = np.prod(shape[:-1]) * encoding.row_bytes(shape[-1])
    np.random.default_rng(0).integers(48, size=size, dtype=np.uint8).tofile(path)
    return Tensor.stored("w", shape, encoding, OpenFile(path), 0).weight(layout)


def packed_within(backend, weight, room):
    backend.unused = lambda: weight.nbytes + room
    try:
        return backend.pack(weight)
    finally:
        del backend.unused


@pytest.mark.parametrize("shape", [(4100, 1024), (64, 250, 256)])
@pytest.mark.parametrize(("encoding", "layout"), [("Q6_K", None), ("BF16", Q8), ("F32", Q4)])
def test_temporaries_fit_in_the_room(tmp_path, monkeypatch, encoding, layout, shape):
    monkeypatch.setattr(packer, "LEAST_AT_ONCE", 1)
    weight, taken, results = stored(tmp_path / "w", encoding, layout, shape), [], []
    for room in ROOM, 1 << 40:
        with Peak() as peak:
            results.append(packed_within(Interpreted(), weight, room))
        taken.append(peak.bytes - results[-1].nbytes)
    assert taken[0] <= ROOM < taken[1] and torch.equal(*results)


@pytest.mark.gpu
@pytest.mark.parametrize(("encoding", "layout"), [("Q4_K", None), ("F32", Q4)])
def test_on_a_gpu_they_do_with_all_that_is_read_ahead(gpu, tmp_path, encoding, layout):
    weight, room = stored(tmp_path / "w", encoding, layout, (128, 1024, 1024)), 320 << 20
    gpu.idle()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    packed = packed_within(gpu, weight, room)
    assert torch.cuda.max_memory_reserved() - before <= packed.nbytes + room
    assert torch.equal(packed, gpu.pack(weight))
