"""Whichever side computes a missed expert, and however the CPU fails, the result is the same."""

import logging
import os
import threading

import pytest
import torch

from mag.kernels.backends import select
from mag.kernels.backends.triton.core.launch import KernelLaunch
from mag.kernels.backends.triton.driver.compiler import Compiler
from mag.kernels.backends.triton.moe import calibration, cpu_share
from mag.kernels.ir import ops, reference
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.examples import reseed, wide
from mag.kernels.ir.weights import IQ1_M, IQ2_XS, MXFP4, Q4, Q4_K, Q5, Q8
from mag.kernels.memory.expert_worker import MOST_ROWS, ExpertWorker, MailField
from mag.kernels.runtime.backend import Split
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import stand_ins
from mag.kernels.runtime.step import Row
from tests.kernels.triton import test_streaming
from tests.support.backends import opened
from tests.support.triton import CARDS, TARGETS, Interpreted

PATIENT, HASTY = 1 << 21, 1  # polls that an expert earns
reseed(__name__)
PLAIN = ops.Experts.example(Q4, Q4, Q5, 16, 4, 32, 32, True)
KINDS = {
    "biased": ops.Experts.example(MXFP4, MXFP4, MXFP4, 8, 3, 96, 32, True).biased(),
    "codebooks": ops.Experts.example(IQ2_XS, Q4_K, IQ1_M, 4, 2, 256, 256, False),
}


class Worker(ExpertWorker):
    """The real one, but for the faults that a test gives it."""

    def __init__(self):
        self.real = select.spec_of("cpu").expert_worker()
        self.deaf, self.starts, self.calls = False, 0, []

    def suits(self, op):
        return self.real.suits(op)

    def start(self, layers, mailbox):
        self.starts, self.mail, self.running = self.starts + 1, mailbox, True
        self.real.start(layers, mailbox)

    def expect(self, ticket):
        self.calls.append(ticket)
        if not self.deaf:
            self.real.expect(ticket)

    def stop(self):
        self.running = False
        self.real.stop()


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def patient(monkeypatch):
    """A GPU gives up after a tenth of a second, for which a busy machine may stall the CPU."""
    monkeypatch.setattr(cpu_share, "MOST_POLLS", 8 * PATIENT)
    monkeypatch.setattr(calibration, "_MOST_WORTH", PATIENT)


@pytest.fixture
def uncalibrated(monkeypatch, patient):
    class Calibrator:
        compiling = ()

        def __init__(self, *_):
            pass

        def run(self, missed):
            return calibration.Calibration(2, PATIENT, 2.0)

    monkeypatch.setattr("mag.kernels.backends.triton.moe.offload.Calibrator", Calibrator)


class Layer:
    """One op behind a cache that has a worker."""

    def __init__(self, backend, op, worker=None, missed=1.0):
        self.op, self.worker, graph = op, worker or Worker(), Graph((op,), wide(32))
        self.cache = backend.expert_cache([op], "")
        self.cache.share_with(self.worker, missed)
        split = Split(expert_caches={0: self.cache})
        self.executor = Executor(
            backend, graph, stand_ins(graph), kv="f16", context=64, slots=16, split=split
        )
        self.executor.load()
        self.random = torch.Generator().manual_seed(0)

    def steer(self, taken, worth=PATIENT):
        self.cache._share.steer(taken, worth)

    def run(self, *ids, config=None, rows=None, spoilt=False):
        """Checks the rows, and gives the new hits, misses, the CPU's experts and its late ones."""
        op, shape, before = self.op, Shape(rows or len(ids), 1), self.counts()
        given = {v: torch.randn(len(ids), v.width, generator=self.random) for v in op.inputs}
        given = {value: (numbers / 2).half().float() for value, numbers in given.items()}
        given |= {op.ids: torch.tensor(ids).int(), op.weights: given[op.weights].softmax(-1)}
        want = op.reference(reference.ReferenceSession(), given)[op.out]
        if spoilt:
            given[op.x][0, 5] = torch.nan
        padded = {
            v: torch.nn.functional.pad(held, (0, 0, 0, shape.rows - len(ids)), value=-1)[:, None]
            for v, held in given.items()
        }
        probe = self.executor.runtime.probe([op], shape, op.inputs, op.outputs, config)
        got = probe.run([Row(slot, [0]) for slot in range(len(ids))], padded)[op.out][:, 0].cpu()
        errors = (got[: len(ids)] - want).norm(dim=1) / want.norm(dim=1)
        assert (errors[spoilt:] < 2e-3).all() and (not spoilt or got[0].isnan().all())
        return tuple(now - then for now, then in zip(self.counts(), before, strict=True))

    def counts(self):
        return *self.cache.counts(), *self.cache.cpu_counts()


@pytest.fixture
def layers():
    made = []
    yield lambda *arguments, **named: made.append(Layer(*arguments, **named)) or made[-1]
    for layer in made:
        layer.executor.close()
        assert not layer.worker.running


@pytest.mark.usefixtures("uncalibrated")
def test_misses_are_shared_out_and_those_that_come_back_are_cached(backend, layers):
    layer = layers(backend, PLAIN)
    assert layer.run([0, 1, 2, 3]) == (0, 4, 2, 0)
    assert layer.run([0, 1, 2, 3]) == (2, 2, 0, 0)
    assert layer.run([0, 1, 2, 3]) == (4, 0, 0, 0)
    assert layer.run([0, 1, 9, 8]) == (2, 2, 1, 0)
    layer.steer(4)
    assert layer.run([12, 13, 14, 15]) == (0, 4, 4, 0)
    assert layer.run([0, 1, 2, 3], [4, 5, 0, 1], [5, 6, 7, 10], rows=4) == (7, 5, 4, 0)
    layer.cache.keep(0)
    layer.steer(2)
    assert layer.run([0, 1, 2, 3]) == (0, 4, 2, 0)
    assert layer.run([8, 9, 10, 11], [12, 13, 14, 15], spoilt=True) == (0, 8, 3, 0)


@pytest.mark.parametrize(
    ("answered", "taken", "most", "after"),
    [(True, 80, 128, 81), (True, 128, 128, 128), (False, 80, 128, 78), (False, 64, 128, 64)]
    + [(answered, 80, 0, 80) for answered in (True, False)],
)
def test_the_share_follows_the_waits_within_its_bounds(interpreter, answered, taken, most, after):
    state, mail = torch.zeros(8, dtype=torch.int32), torch.zeros(32, dtype=torch.int64)
    state[:4], state[cpu_share.JOBS.value] = torch.tensor([taken, most, 3, 0]), 2
    mail[MailField.ANSWERED] = answered << 32
    cpu_share.await_answer[1,](state, mail, cpu_share.MOST_POLLS)
    assert state[cpu_share.TAKEN.value] == after


@pytest.mark.usefixtures("uncalibrated")
@pytest.mark.parametrize("kind", KINDS)
def test_biases_and_codebooks(backend, layers, kind):
    layer = layers(backend, op := KINDS[kind])
    assert layer.run([3, 1, 2][: op.ids.width])[2:] == (2, 0)


@pytest.mark.usefixtures("uncalibrated")
@pytest.mark.parametrize(
    "where", ["interpreter", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_every_kind_of_kernel_shares_and_makes_up_for_a_silent_cpu(layers, where):
    backend = opened(where)
    layer = layers(backend, PLAIN)
    offered = (backend.candidates(PLAIN, Shape(rows, 1), "f16") for rows in (1, 16))
    for config in {tuple(config): config for each in offered for config in each}.values():
        for layer.worker.deaf, worth, counts in (False, PATIENT, (3, 0)), (True, HASTY, (0, 3)):
            layer.cache.empty()
            layer.steer(2, worth)
            assert layer.run([9, 10, 11, 12], [0, 1, 2, 3], config=config, rows=4)[2:] == counts


@pytest.mark.usefixtures("uncalibrated")
def test_a_late_cpu_gets_a_rest_and_its_answer_is_not_taken_for_the_next(backend, layers):
    layer = layers(backend, PLAIN)
    worker, state = layer.worker, layer.cache._share._state
    assert layer.run([0, 1, 2, 3])[2:] == (2, 0)  # its answer stays in the mailbox
    worker.deaf = True
    layer.steer(2, HASTY)
    assert layer.run([4, 5, 6, 7])[2:] == (0, 2)
    assert layer.run([8, 9, 10, 11])[2:] == (0, 0)
    assert state[cpu_share.REST.value] == cpu_share.REST_LAYERS.value - 1
    state[cpu_share.REST.value] = 1
    assert layer.run([4, 5, 6, 7])[2:] == (0, 0)

    # The next answer is announced, but one word of it is still the old one.
    ticket = worker.calls[-1] + 1
    worker.mail[MailField.ANSWERED] = ticket << 32
    worker.mail[MailField.ROWS + MOST_ROWS * 32 :][:31] = ticket << 32
    assert layer.run([12, 13, 14, 15])[2:] == (0, 2)
    worker.deaf = False
    layer.cache.empty()
    layer.steer(4)
    assert layer.run([12, 13, 14, 15])[2:] == (4, 0)


@pytest.mark.usefixtures("uncalibrated")
def test_a_wait_is_bounded_whatever_the_credit(backend, layers, monkeypatch):
    monkeypatch.setattr(cpu_share, "MOST_POLLS", 3)
    layer = layers(backend, PLAIN)
    layer.worker.deaf = True
    assert layer.run([0, 1, 2, 3])[2:] == (0, 2)


@pytest.mark.usefixtures("uncalibrated")
def test_results_are_right_whenever_the_cpu_wakes(backend, layers):
    layer = layers(backend, PLAIN)
    for turn in range(300 if os.environ.get("MAG_TEST_THOROUGH") else 6):
        layer.cache.empty()
        layer.steer(4, HASTY)
        layer.worker.deaf = True
        ticket, delay = len(layer.worker.calls) + 1, float(torch.rand((), generator=layer.random))
        waking = threading.Timer(delay / 10, layer.worker.real.expect, [ticket])
        waking.start()
        assert sum(layer.run([turn % 4, 5, 9, 13])[2:]) == 4
        waking.join()


@pytest.mark.usefixtures("uncalibrated")
def test_tickets_begin_again_before_they_overflow(backend, layers, monkeypatch):
    layer = layers(backend, PLAIN)
    monkeypatch.setattr(cpu_share, "_LAST_TICKET", 2)
    assert [layer.run([n, n + 1, n + 2, n + 3])[2:] for n in (0, 4, 8, 12)] == [(2, 0)] * 4
    assert layer.worker.calls == [1, 2, 1, 2] and layer.worker.starts == 2


@pytest.mark.usefixtures("uncalibrated")
def test_a_models_logits_stay_and_a_step_wakes_the_cpu_once(backend):
    graph, worker = test_streaming.GRAPH, Worker()
    cache = backend.expert_cache(test_streaming.LAYERS, "")
    cache.share_with(worker, 1.0)
    split = Split(expert_caches={0: cache})
    shared = Executor(backend, graph, stand_ins(graph), kv="f16", context=128, slots=1, split=split)
    resident = test_streaming.executor_on(backend, False)
    shared.load()
    resident.load()
    for tokens in [3], [9], [3, 9, 30]:
        got, want = (test_streaming.logits(each, tokens) for each in (shared, resident))
        assert (got - want).norm() < 2e-3 * want.norm()
    assert worker.calls == [3, 6]  # one layer has floats, and a prefill is not shared
    assert sum(cache.counts()) == 16 and cache.cpu_counts()[0] >= 6
    shared.close()


class Clocked(Interpreted):
    """Time passes as on a machine with these seconds for an expert, and 1 µs for a poll."""

    def __init__(self, link, cpu, launches=0.0):
        super().__init__()
        self.speeds = link, cpu, launches

    def expert_cache(self, layers, model):
        self.cache = super().expert_cache(layers, model)
        return self.cache

    def program(self, launches):
        run = super().program(launches)
        return lambda: run() or launches

    def seconds(self, program):
        launches, (link, cpu, more) = program(), self.speeds
        if len(launches) == 1:
            return 1e-6 * self.polls.pop()
        (_, misses), (computed, _) = self.cache.counts(), self.cache.cpu_counts()
        return max(link * (misses - computed), cpu * computed) + more * (len(launches) > 4)


@pytest.fixture
def clocked(interpreter, monkeypatch):
    monkeypatch.setattr(calibration, "_ROUNDS", 1)
    monkeypatch.setattr(calibration, "_POLLS", 2)

    def make(*speeds):
        backend = Clocked(*speeds)
        backend.polls = [3, 3, 1, 1]
        return backend

    return make


@pytest.mark.parametrize(("cpu", "taken", "speedup"), [(50e-6, 2, 2), (15e-6, 3, 4)])
def test_a_load_finds_the_quickest_split(clocked, layers, cpu, taken, speedup):
    layer = layers(clocked(50e-6, cpu), PLAIN)
    assert layer.cache.cpu_speedup == pytest.approx(speedup) and layer.counts() == (0, 0, 0, 0)
    parts, _, worth = layer.cache._share._state[:3].tolist()
    assert (parts / cpu_share.PARTS.value, worth) == (taken + 0.5, 50)
    layer.steer(taken)
    assert layer.run([0, 1, 2, 3]) == (0, 4, taken, 0)


class Mistaken(Worker):
    def start(self, layers, mailbox):
        swapped = [each._replace(stacks=[each.stacks[i] for i in (1, 0, 2)]) for each in layers]
        super().start(swapped, mailbox)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("slow", "its best share takes 100% of the time of the link alone"),
        ("needless", "the cache will miss too seldom"),
        ("wrong", "its results differ from the GPU's by"),
        ("deaf", "it does not answer the GPU"),
    ],
)
def test_a_load_says_why_the_cpu_gets_no_share(clocked, layers, monkeypatch, caplog, fault, reason):
    backend = clocked(50e-6, 200e-6) if fault == "slow" else clocked(50e-6, 15e-6, 10e-6)
    worker = Mistaken() if fault == "wrong" else Worker()
    if fault == "deaf":
        worker.deaf = True
        monkeypatch.setattr(calibration, "_MOST_WORTH", HASTY)
    layer = layers(backend, PLAIN, worker, missed=0.05 if fault == "needless" else 1)
    assert f"the CPU computes no missed experts, since {reason}" in caplog.text
    assert not (worker.running or layer.cache.cpu_speedup)
    assert layer.cache.least_bytes == backend.expert_cache([PLAIN], "").least_bytes
    assert layer.run([0, 1, 2, 3]) == (0, 4, 0, 0)


@pytest.mark.gpu
@pytest.mark.usefixtures("patient")
def test_a_real_load_finds_the_cpu_right_and_many_steps_agree(gpu, layers, caplog):
    caplog.set_level(logging.INFO)
    layer = layers(gpu, ops.Experts.example(Q4_K, Q4_K, Q8, 32, 8, 2048, 512, True))
    assert layer.cache.cpu_speedup or "best share takes" in caplog.text or "seldom" in caplog.text
    layer.cache.keep(8)
    for rows in (1, 2, 4, 8, 16) * 4:
        layer.run(*torch.rand(rows, 32, generator=layer.random).topk(8).indices.tolist())


def own_launches(card):
    op = ops.Experts.example(Q4, Q4, Q4, 512, 10, 2560, 32, True)
    worker, backend = Worker(), Interpreted(card)
    share = cpu_share.CpuShare(backend, worker, [op], backend.pinned)
    share.start([torch.zeros(1, 256, dtype=torch.uint8)])
    cache = backend.expert_cache([op], "")
    cache._share, cache.cpu_speedup, graph = share, 2.0, Graph((op,), wide(32))
    split = Split(expert_caches={0: cache})
    executor = Executor(
        backend, graph, stand_ins(graph), kv="f16", context=64, slots=16, split=split
    )
    found = [executor.runtime.home.lower([op], Shape(n, 1), op.inputs)[0][0] for n in (1, 16)]
    share.close()
    return [
        it
        for launches in found
        for it in launches
        if isinstance(it, KernelLaunch) and it.variant.module == cpu_share.__name__
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_its_kernels_compile(target):
    card, launches = CARDS[target], own_launches(CARDS[target])
    assert [it.variant.name for it in launches] == ["deal", "await_answer", "collect"] * 2
    compiler = Compiler(card.target, 1, lambda _, binary: binary.shared_bytes)
    for launch in launches if target == "sm_90" else launches[:3]:
        assert compiler.submit(launch.variant).result() <= card.shared_bytes
    compiler.close()
