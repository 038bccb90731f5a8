"""The slabs that a GPU falls back to, here over the host's memory and under the CPU's kernels."""

import gc
import inspect
import weakref

import pytest
import torch

from mag.engine.commands import Release, Unload
from mag.errors import OutOfMemoryError
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.memory.multi_device_pool import MultiDevicePool
from mag.kernels.memory.slabs import SlabPool, Slabs
from tests.engine import test_prefixes, test_pressure, test_tiers
from tests.engine.conftest import (  # noqa: F401
    cramped,
    eager,
    late_fences,
    local_model,
    serve,
    store_folder,
)
from tests.engine.speculative import test_exactness
from tests.engine.test_pressure import held  # noqa: F401
from tests.support import steps
from tests.support.engines import ask, runner_of, settle, state_of, until, words

ITEM = 3 * 256


class Counted(Slabs):
    """Knows which slabs are still referred to."""

    def __init__(self):
        super().__init__(torch.device("cpu"), "a test", granule=1024)
        self.alive, self.room = {}, 1 << 40

    @property
    def held(self):
        return sum(self.alive.values())

    def take(self, size):
        if self.held + size > self.room:
            raise OutOfMemoryError("refused")
        slab = super().take(size).fill_(0xFF)
        self.alive[id(slab)] = size
        weakref.finalize(slab, self.alive.pop, id(slab))
        return slab


@pytest.fixture
def slabs(monkeypatch):
    monkeypatch.setattr(CpuBackend, "slabs", Counted())
    monkeypatch.setattr(CpuBackend, "arena", None)
    return CpuBackend.slabs


def noise(size):
    return torch.randint(256, (size,), dtype=torch.uint8)


def test_items_keep_their_bytes_across_slabs_and_are_where_their_numbers_say(slabs):
    pool, data = SlabPool(slabs, ITEM, 100, paged=True), noise(40 * ITEM)
    cost, before = pool.cost(range(5, 45)), slabs.held
    pool.hold(range(5, 45))
    assert cost == pool.backed_bytes == slabs.held - before and len(slabs.alive) > 4
    with pool.writing(5, 40) as there:
        there.copy_(data)
    assert pool.read(5, 40).equal(data) and pool.view(6, 38).equal(data[ITEM:-ITEM])
    for item, number in zip(range(5, 45), pool.numbers(range(5, 45)), strict=True):
        assert pool.view(item).data_ptr() == pool.address + number * ITEM
    pool.drop(range(5, 44))
    assert len(slabs.alive) == 2 and pool.view(44).equal(data[-ITEM:])


def test_a_refusal_leaves_nothing_held(slabs):
    pool = SlabPool(slabs, ITEM, 100, paged=True)
    before = slabs.held
    slabs.room = before + pool.cost(range(40)) - 1
    with pytest.raises(OutOfMemoryError):
        pool.hold(range(40))
    assert (pool.backed_bytes, slabs.held) == (0, before)


def test_fixed_items_stay_in_place_and_are_counted_held_or_not(slabs):
    pool = SlabPool(slabs, ITEM, 10, 4)
    address = pool.address
    for items in ([1, 3], [7], []):
        pool.hold(items)
        assert pool.backed_bytes + pool.vacant_bytes == slabs.held
        assert (pool.backed_bytes > 0, pool.address) == (bool(items), address)
        pool.clear()
    pool.close()
    assert slabs.held == pool.vacant_bytes == 0


def test_a_pool_over_two_devices_moves_items_across_slabs(slabs):
    first, second = (SlabPool(slabs, size, 50, paged=True) for size in (ITEM, 512))
    pool, data = MultiDevicePool(first, {"other": second}), noise(30 * (ITEM + 512))
    cost = pool.cost(range(30))
    pool.hold(range(30))
    with pool.writing(0, 30) as there:
        there.copy_(data)
    assert pool.read(0, 30).equal(data) and cost == pool.backed_bytes == first.backed_bytes


@pytest.mark.parametrize("name", steps.GRAPHS)
def test_logits_are_those_of_a_reserved_range_as_the_scratch_grows(name):
    logits = []
    for slabs in (None, Counted()):
        backend = CpuBackend("f16")
        backend.slabs = slabs
        executor, parts = steps.executor_on(backend, "k8v4", graph=steps.GRAPHS[name]), []
        for size in (1, 16, 200, 1, 16):  # the small steps are built first, and used again
            parts.append(steps.read(executor, steps.TEXT[:size], size, slot=2))
        logits.append(torch.cat(parts))
        scratch = executor.runtime.home.scratch.backed_bytes
        executor.close()
        backend.close()
    assert logits[0].equal(logits[1]) and scratch > 100 * slabs.granule and slabs.held == 0


REUSED = [
    (test_prefixes.test_attention_resumes_at_any_token_and_leaves_the_old_branch_whole, {}),
    (test_prefixes.test_a_conversation_keeps_two_snapshots_on_the_device_and_a_few_in_ram, {}),
    (test_tiers.test_a_prefix_comes_back_from_ram, {"family": "llama"}),
    (test_tiers.test_a_session_resumes_after_an_unload_and_after_a_restart, {}),
    (test_pressure.test_old_prefixes_make_way_for_new_ones, {}),
    (test_exactness.test_sessions_verify_together_and_end_apart, {}),
]


@pytest.mark.parametrize(("test", "given"), REUSED, ids=[t.__name__[5:] for t, _ in REUSED])
@pytest.mark.usefixtures("slabs", "eager")
def test_the_engine_on_slabs(request, test, given):
    given = {"device": "cpu", "family": "qwen35"} | given
    names = inspect.signature(test).parameters
    test(**{n: given[n] if n in given else request.getfixturevalue(n) for n in names})


def test_the_status_counts_the_slabs_and_they_go_back(serve, slabs):  # noqa: F811
    engine = serve("qwen35", disk=0)
    engine.load()
    tables, loaded = runner_of(engine).executor.tables.nbytes, settle(engine).memory
    unseen = slabs.held - (loaded.scratch - tables)
    assert 0 <= unseen < slabs.granule and loaded.evictable == 0
    ask(engine, words(1000))
    memory = settle(engine).memory
    assert memory.evictable > 0
    assert slabs.held - unseen == memory.held - memory.weights - tables
    engine.command(Release())
    until(lambda: engine.snapshot.memory.evictable == 0)
    assert slabs.held - unseen == loaded.scratch - tables
    engine.command(Unload())
    until(lambda: state_of(engine) == "unloaded")
    gc.collect()
    assert slabs.held == 0
