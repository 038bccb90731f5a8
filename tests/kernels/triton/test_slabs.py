"""Triton's kernels over slabs, as where the driver has no virtual memory calls."""

import gc
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from mag.errors import OutOfMemoryError
from mag.kernels.backends.triton.backend import TritonBackend
from mag.kernels.backends.triton.driver.memory import arena_fault
from mag.kernels.backends.triton.driver.rocm import HipMemory
from mag.kernels.checks.cases import CASES, harness_for
from mag.kernels.checks.verdicts import verdicts
from mag.kernels.ir.graph import Shape
from mag.kernels.memory.pool import HostArena
from mag.kernels.memory.slabs import SlabPool, Slabs
from tests.engine import test_tiers
from tests.engine.conftest import local_model, serve, store_folder  # noqa: F401
from tests.kernels.triton import test_streaming
from tests.support import steps
from tests.support.triton import Interpreted, bound_for

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def forced():
    with closing(TritonBackend(0, slabs=True)) as backend:
        yield backend


def logits(backend, name, sizes):
    """Slot 2's pages are every third, so a session crosses slabs."""
    executor = steps.executor_on(backend, "k8v4", graph=steps.GRAPHS[name])
    parts = [steps.read(executor, steps.TEXT[:size], size, slot=2) for size in sizes]
    executor.close()
    return torch.cat(parts)


def test_missing_and_refused_calls_are_told_from_a_full_gpu():
    def fault(**calls):
        return arena_fault(HipMemory(SimpleNamespace(**calls), 0), CPU)

    assert fault() == "hipMemGetAllocationGranularity failed (missing)"
    cleared, some = [], {"hipMemGetAllocationGranularity": lambda *_: 0}
    some["hipGetLastError"] = lambda: cleared.append(True)
    assert fault(**some, hipMemAddressReserve=lambda *_: 801) == "hipMemAddressReserve failed (801)"
    assert cleared and fault(**some, hipMemAddressReserve=lambda *_: 2) == ""


def test_interpreted_attention_finds_pages_below_the_pool_s_address(interpreter, monkeypatch):
    backend, case = Interpreted(), CASES["attention-k8v4"]
    backend.slabs, memory = Slabs(CPU, "a test", granule=1024), HostArena(1 << 26).data
    tops = [len(memory)]

    def downwards(size):
        tops.append(tops[-1] - size)
        return memory[tops[-1] : tops[-2]]

    monkeypatch.setattr(backend.slabs, "take", downwards)
    shape = Shape(2, 1)
    with closing(harness_for(backend, case, shape, [[1, 1], [1, 1]])) as harness:
        assert harness.error(backend.candidates(case.op, shape, case.kv)[0]) < bound_for(case)
        assert harness._executor.tables.pages.min() < 0


def test_interpreted_experts_stream_through_slabs(interpreter):
    backend = Interpreted()
    backend.slabs = Slabs(CPU, "a test", granule=1024)
    resident, streamed = (
        test_streaming.executor_on(backend, expert_caches) for expert_caches in (False, True)
    )
    resident.load()
    streamed.load()
    expert_cache, expected = streamed.split.expert_caches[0], test_streaming.logits(resident, [3])
    expert_cache.keep(test_streaming.EXPERTS)
    expert_cache._stamps[:, : expert_cache.least_slots] = (
        1  # so that experts go to slabs of their own
    )
    for _ in range(2):
        assert test_streaming.logits(streamed, [3]).equal(expected)
    assert (
        expert_cache.counts()[0] > 0
        and expert_cache._residents[:, expert_cache.least_slots :].max() >= 0
    )


@pytest.mark.gpu
def test_a_driver_that_has_the_calls_gets_no_slabs(gpu):
    assert gpu.slabs is None


@pytest.mark.gpu
@pytest.mark.parametrize("granule", [1024, 2 << 20])
@pytest.mark.parametrize("name", steps.GRAPHS)
def test_logits_are_those_of_a_reserved_range(gpu, forced, monkeypatch, name, granule):
    monkeypatch.setattr(forced.slabs, "granule", granule)
    sizes = 1, 30, 250, 250, 1, 30
    assert logits(forced, name, sizes).equal(logits(gpu, name, sizes))


@pytest.mark.gpu
def test_experts_stream_through_slabs(forced, monkeypatch):
    monkeypatch.setattr(forced.slabs, "granule", 1024)
    test_streaming.test_any_cache_gives_the_resident_logits(forced)


@pytest.mark.gpu
def test_items_cross_slabs_and_dropped_ones_go_back_to_the_driver(forced):
    def used():
        return forced.process_bytes() or -forced.free_bytes()

    gc.collect()
    forced.idle()
    pool = SlabPool(forced.slabs, 560 << 10, 1 << 14, paged=True)
    pool.hold(range(5000, 5600))
    data = torch.randint(256, (100 * pool.item_bytes,), dtype=torch.uint8)
    with pool.writing(5010, 100) as there:
        there.copy_(data)
    assert pool.read(5010, 100).equal(data)
    assert pool.view(5109).cpu().equal(data[-pool.item_bytes :])
    holding, backed = used(), pool.backed_bytes
    pool.clear()
    assert pool.backed_bytes == 0 and holding - used() >= 0.9 * backed > 250 << 20
    with pytest.raises(OutOfMemoryError):
        forced.slabs.take(1 << 42)


@pytest.mark.gpu
def test_the_doctor_s_cases_pass(forced):
    assert [verdict for verdict in verdicts(forced) if not verdict.passed] == []


@pytest.mark.gpu
def test_the_variable_puts_an_engine_on_slabs(serve, monkeypatch, caplog):  # noqa: F811
    monkeypatch.setenv("MAG_SLABS", "1")
    test_tiers.test_a_prefix_comes_back_from_ram(serve, "qwen35", "cuda")
    assert "holds its memory in slabs" in caplog.text
