"""Vulkan's memory, as torch and the engine see it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mag.errors import OutOfMemoryError
from mag.kernels.ir.ops.examples import matrix
from mag.kernels.ir.weights import Q5_K
from mag.kernels.memory import staging
from mag.kernels.memory.slabs import SlabPool
from tests.support.backends import vulkan

pytestmark = pytest.mark.vulkan
MIB = 1 << 20
CHANGES = {
    "a row": lambda t: t[2].copy_(torch.arange(7.0)),
    "a column": lambda t: t[:, 3].fill_(9),
    "a broadcast": lambda t: t[1:3].copy_(torch.tensor([5])),
    "another type": lambda t: t.view(torch.uint8)[1, 1:4].fill_(7),
    "itself": lambda t: t[0].copy_(t[4]),
    "arithmetic": lambda t: t[1:, ::2].add_(t[0, ::2]),
    "by index": lambda t: t.__setitem__([0, 3], torch.ones(2, 7)),
    "a copy": lambda t: t.T.reshape(-1).zero_(),
    "nothing": lambda t: t[:0].fill_(1),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_on_the_device_acts_as_one_on_the_host(backend, change, mode):
    with mode():
        plain = torch.arange(35.0).view(5, 7)
        held = backend.held(plain)
        for tensor in (plain, held):
            CHANGES[change](tensor)
        assert held.tolist() == plain.tolist() and held.T[2].cpu().equal(plain.T[2])
        assert held.softmax(-1).equal(plain.softmax(-1)) and held[1, 2].item() == plain[1, 2]
        assert staging.in_ram(held.half()) and not staging.in_ram(held)


def test_a_copy_that_is_not_waited_for_has_what_was_there_at_its_turn(backend):
    held, copies = backend.zeros((3,), torch.int32), []
    for number in range(5):
        copies.append(held.fill_(number).to("cpu", non_blocking=True, copy=True))
    backend.fence().wait()
    assert [copy.tolist() for copy in copies] == [[number] * 3 for number in range(5)]


def test_threads_copy_more_than_the_ring_holds_at_once(backend):
    def round_trip(seed):
        random = torch.Generator().manual_seed(seed)
        sent = torch.randint(256, (21 * MIB + seed,), generator=random, dtype=torch.uint8)
        return backend.held(sent).cpu().equal(sent)

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(round_trip, range(6)))


def test_a_pool_grows_past_one_buffer_and_is_given_back():
    backend = vulkan(buffer_bytes=32 * MIB)
    memory, pool = backend._gpu.memory, SlabPool(backend.slabs, MIB, 100, paged=True)
    gc.collect()
    backend.idle()
    before = memory.held_bytes
    pool.hold(range(100))
    assert memory.held_bytes - before == pool.backed_bytes >= 100 * MIB
    pool.view(99).fill_(7)
    pool.copy(99, 0)
    assert pool.read(0, 1).cpu().eq(7).all()
    pool.drop(range(100))
    assert memory.held_bytes == before
    with pytest.raises(OutOfMemoryError, match="buffers hold 33554432 bytes"):
        backend.slabs.take(33 * MIB)


def test_a_matrix_that_is_packed_on_many_threads_comes_out_in_order(backend, monkeypatch):
    weight, threads = matrix(Q5_K, 200, 256), torch.get_num_threads()
    whole = backend.pack(weight).cpu()
    monkeypatch.setattr("mag.kernels.backends.vulkan.weights._AT_ONCE", 1)
    assert backend.pack(weight).cpu().equal(whole) and torch.get_num_threads() == threads


def test_more_than_is_free_is_refused_before_the_driver_pages(backend, monkeypatch):
    memory = backend._gpu.memory
    monkeypatch.setattr(memory, "_free", lambda: [4 * MIB] * len(memory._held))
    with pytest.raises(OutOfMemoryError, match="the GPU is out of memory"):
        backend.slabs.take(6 * MIB)


def test_speeds_are_measured(backend):
    assert 1e7 < backend.link_bandwidth() < 1e13 and 1e7 < backend.bandwidth() < 1e14
