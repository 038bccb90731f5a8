"""The CPU computes experts from the GPU's layout. These tests play the GPU."""

import time
from functools import cache

import numpy as np
import psutil
import pytest
import torch

from mag.kernels.backends.cpu.build import runnable
from mag.kernels.backends.cpu.mailbox_worker import MailboxWorker
from mag.kernels.backends.triton.core.packing import pack, packing
from mag.kernels.ir import ops, reference
from mag.kernels.ir.weights import F16, IQ2_XS, MXFP4, Q4, Q4_K, Q6_K, Q8, WEIGHT_LAYOUTS
from mag.kernels.memory.expert_worker import (
    MOST_ROWS,
    MailField,
    TiledLayer,
    TiledStack,
    mailbox_words,
)

CPU = torch.device("cpu")
QUANTISED = [layout for layout in WEIGHT_LAYOUTS if layout.quantised]
IDS = [[2, -1, 0], [-1, -1, -1], [-1, 1, -1]]


def example(gate, up, down, width=512, inner=256):
    return ops.Experts.example(gate, up, down, 3, 3, width, inner, False)


@cache
def tiled(op):
    parts = [pack(w.read(0, op.count, CPU)).view(op.count, -1) for w in op.stacks]
    memory, stacks, at = torch.cat(parts, 1).view(torch.uint8), [], 0
    for weight, part in zip(op.stacks, parts, strict=True):
        p = packing(weight.layout, weight.shape[-1])
        stacks.append(
            TiledStack(memory.data_ptr() + at, p.stride, p.high_at, p.scales_at, p.super_at)
        )
        at += 4 * part.shape[1]
    return TiledLayer(op, memory, stacks)


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Gpu:
    def __init__(self, layers, instruction_set=None):
        self.layers, self.ticket = layers, 0
        self.worker = MailboxWorker(instruction_set, threads=3)
        mailbox = torch.zeros(mailbox_words(max(op.x.width for op in layers)), dtype=torch.int64)
        self.worker.start(list(map(tiled, layers)), mailbox)
        self.mail = mailbox.numpy()

    def write(self, at, numbers):
        bits = numbers.flatten().numpy().view(np.uint32).astype(np.int64)
        self.mail[at : at + len(bits)] = bits | self.ticket << 32

    def ask(self, layer, ids, weights, x):
        self.ticket += 1
        self.write(MailField.EXPERTS, ids)
        self.write(MailField.WEIGHTS, weights)
        if x is not None:
            self.write(MailField.ROWS, x)
        self.mail[MailField.ASKED] = self.ticket << 32 | layer << 16 | len(ids)
        self.worker.expect(self.ticket)

    def error(self, layer, ids=IDS, change=lambda x: x):
        op, random = self.layers[layer], torch.Generator().manual_seed(layer)
        ids, width = torch.tensor(ids, dtype=torch.int32), op.x.width
        x = change(torch.randn(len(ids), width, generator=random))
        weights = torch.rand(ids.shape, generator=random) + 0.5
        self.ask(layer, ids, weights, x)
        soon(lambda: self.mail[MailField.ANSWERED] >> 32 == self.ticket)
        asked = (ids >= 0).any(1)
        words = self.mail[MailField.ROWS + MOST_ROWS * width :][: len(ids) * width]
        words = words.reshape(-1, width)[asked.numpy()]
        assert (words >> 32 == self.ticket).all()
        self.got = torch.from_numpy(words.astype(np.uint32).view(np.float32))
        given = {op.x: x, op.ids: ids.clamp_min(0), op.weights: weights * (ids >= 0)}
        want = op.reference(reference.ReferenceSession(), given)[op.out][asked]
        return ((self.got - want).norm(dim=1) / want.norm(dim=1)).max().item()


@pytest.fixture
def gpus():
    made = []
    yield lambda *arguments: made.append(Gpu(*arguments)) or made[-1]
    for gpu in made:
        gpu.worker.stop()


@cache
def every_layout():
    biased = example(MXFP4, MXFP4, MXFP4, 160, 96).biased()
    return [
        *(example(layout, layout, layout) for layout in QUANTISED),
        *(example(None, it, it, 96, 160) for it in QUANTISED if not it.two_level),  # half tiles
        example(IQ2_XS, Q4_K, Q6_K),
        ops.Experts(**vars(biased) | {"bias": None}),
    ]


@pytest.mark.parametrize("instruction_set", runnable())
def test_every_layout_gives_the_reference_to_16_bits(gpus, instruction_set):
    gpu = gpus(every_layout(), instruction_set)
    errors = {(n, op.label): gpu.error(n) for n, op in enumerate(gpu.layers)}
    assert {name: error for name, error in errors.items() if not error < 2e-4} == {}


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_is_handed_on_in_its_own_row(gpus, bad):
    def spoil(x):
        x[0, 70] = bad
        return x

    gpu = gpus([example(Q4, Q4, Q8), example(IQ2_XS, IQ2_XS, IQ2_XS)])
    for layer in range(2):
        gpu.error(layer, change=spoil)
        assert gpu.got[0].isnan().all() and gpu.got[1].isfinite().all()


def test_a_broken_request_gets_no_answer_and_the_next_one_does(gpus):
    gpu, ids = gpus([example(Q4, Q4, Q8)]), torch.tensor(IDS, dtype=torch.int32)
    x, weights = torch.ones(3, 512), torch.ones(3, 3)
    many = ids.repeat(6, 1), weights.repeat(6, 1), None
    requests = (0, ids, weights, None), (1, ids, weights, x), (0, ids + 1, weights, x), (0, *many)
    for request in requests:  # with the last one's rows, and then beyond each limit
        assert gpu.error(0) < 2e-4
        gpu.ask(*request)
        time.sleep(0.03)
        assert gpu.mail[MailField.ANSWERED] >> 32 == gpu.ticket - 1
    assert gpu.error(0, [[0, 1, 2]] * MOST_ROWS) < 2e-4


def test_a_request_is_answered_however_long_after_it_was_announced(gpus):
    gpu = gpus([example(Q4, Q4, Q8)])
    gpu.worker.expect(1)
    gpu.worker.expect = lambda ticket: None
    time.sleep(1.2)
    assert gpu.error(0) < 2e-4


def test_the_threads_sleep_once_nothing_is_expected_and_end_with_stop(gpus):
    def threads():
        return {each.id for each in psutil.Process().threads()}

    def asleep():
        return all(psutil.Process(each).status() == psutil.STATUS_SLEEPING for each in own)

    layers = [example(Q4, Q4, Q8)]
    gpus(layers).error(0)  # torch starts its own threads
    before, gpu = threads(), gpus(layers)
    own = threads() - before
    assert len(own) == 3 and gpu.error(0) < 2e-4
    if psutil.LINUX:
        soon(asleep)
    gpu.worker.stop()
    soon(lambda: not own & threads())


def test_float_experts_do_not_suit():
    worker = MailboxWorker()
    assert worker.suits(example(None, Q4, Q8)) and not worker.suits(example(Q4, Q4, F16))
