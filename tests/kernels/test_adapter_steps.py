"""Steps with LoRA adapters on every backend, against the references with each adapter merged in."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from mag.kernels.ir.control import MIXED_CHUNKS
from mag.kernels.ir.lora import LowRank, with_adapters
from mag.kernels.ir.ops import Linear
from mag.kernels.ir.reference import ReferenceSession
from mag.kernels.ir.weights import F32, QuantizedTensor
from mag.kernels.runtime.step import Row
from tests.support import steps
from tests.support.backends import VULKAN, opened

GRAPH = steps.GRAPHS["hybrid"]
LINEAR = [op for op in GRAPH.ops if isinstance(op, Linear) and not op.x.per_session]


def random_adapter(seed, rank, ops):
    rng, adapter = np.random.default_rng(seed), {}
    for weight in (op.gemms[0].weight for op in ops if op.result.kind == "half"):
        a = rng.normal(0, weight.shape[1] ** -0.5, (rank, weight.shape[1]))
        b = rng.normal(0, 0.3 * rank**-0.5, (weight.shape[0], rank))
        adapter[weight] = LowRank(rank, a.copy, b.copy)
    return adapter


def merged_logits(adapter, tokens):
    def merged(op):
        if op not in LINEAR or not (pair := adapter.get(weight := op.gemms[0].weight)):
            return op
        whole = ReferenceSession().read(weight) + torch.tensor(pair.b() @ pair.a()).float()
        new = replace(weight, layout=F32, read=lambda i, j, _: QuantizedTensor(F32, whole[i:j]))
        return replace(op, gemms=(replace(op.gemms[0], weight=new),))

    return ReferenceSession().forward(replace(GRAPH, ops=tuple(map(merged, GRAPH.ops))), tokens)


@pytest.mark.parametrize(
    "where", ["cpu", "mlx", "interpreter", VULKAN, pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_sessions_with_different_adapters_share_mixed_and_decode_steps(where):
    adapters, text = [random_adapter(0, 3, LINEAR), random_adapter(1, 5, LINEAR[::2])], steps.TEXT
    numbers = [2, 0, 1]  # by slot
    want = [merged_logits([{}, *adapters][number], text[:7]) for number in numbers]
    assert min(steps.errors(want[0], other).min() for other in want[1:]) > 0.02

    with closing(opened(where)) as backend:
        executor = steps.executor_on(backend, graph=with_adapters(GRAPH, adapters))
        for slot, number in enumerate(numbers):
            executor.tables.open(slot, 0, steps.GREEDY, adapter=number)
        steps.step(executor, Row(0, text[:5], False))
        chunks = [Row(1, text[:6], False), Row(2, text[:6], False)]
        unused = [Row(0, (), False)] * (MIXED_CHUNKS - len(chunks))
        executor.run([*chunks, *unused, Row(0, text[5:6], False)], executor.shapes.mixing(1, 12))
        mixed = executor.logits()[[MIXED_CHUNKS, 0, 1], 0].cpu().clone()
        executor.sample()
        executor.forward([Row(slot, text[6:7], False) for slot in range(3)])
        decoded = executor.logits()[:, 0].cpu().clone()
        executor.sample().result()
    for position, got in ((5, mixed), (6, decoded)):
        assert steps.errors(got, torch.stack([each[position] for each in want])).max() < 5e-3
