"""The two kernels that take the place of a hyper-connection's four ops."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from mag.formats import open_checkpoint
from mag.kernels.backends.triton.gemm.hyper_connection import HyperConnection, fused
from mag.kernels.checks.cases import CASES, harness_for
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops.examples import matrix, reseed, wide
from mag.kernels.ir.ops.expression import ACTIVATIONS, PRODUCT, sigmoid
from mag.kernels.ir.ops.norm import random_norm
from mag.kernels.ir.ops.streams import AddToStreams, MixStreams
from mag.kernels.ir.reference import ReferenceSession
from mag.kernels.ir.weights import BF16, F32, Q4_K, Q5, Q8
from mag.models import trace
from tests.support import not_finite, steps
from tests.support.backends import opened
from tests.support.engines import words
from tests.support.models import tiny_model
from tests.support.triton import bound_for

ONE = Shape(1, 1), [[1]]
WHERE = ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def connection(count=4, width=512, rank=320, down=Q8, up=Q8, inject=F32, added=ops.Value):
    reseed(__name__)
    every = count * width
    add = AddToStreams.of(wide(every), added(width), wide(count), random_norm(every, width))
    silu = ACTIVATIONS["silu"](PRODUCT * (1 / count))
    gemms = [ops.GEMM.of(ops.Value(rank), matrix(down, rank, every, gain=4), silu)]
    if inject:
        gemms += [ops.GEMM.of(wide(count), matrix(inject, count, every), 2 * sigmoid(PRODUCT))]
    gated = sigmoid(PRODUCT) * add.out_normed
    gate = ops.GEMM.of(ops.Value(every), matrix(up, every, rank, gain=4), gated)
    products = ops.Linear(add.out_normed, tuple(gemms)), ops.Linear(gemms[0].out, (gate,))
    return [add, *products, MixStreams.of(gate.out, count)]


def test_its_reference_is_that_of_its_four_ops():
    (op,) = fused(four := connection())
    given = {value: torch.randn(1, value.width) for value in op.inputs}
    got, want = (ReferenceSession().step(each, given, [0]) for each in ([op], four))
    assert len(op.outputs) == 4 and all(got[value].equal(want[value]) for value in op.outputs)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"count": 3, "width": 768, "rank": 96, "down": Q4_K, "up": Q5, "added": wide},
        {"count": 2, "width": 256, "rank": 40, "down": BF16, "up": BF16, "inject": None},
    ],
)
def test_it_matches_its_reference(where, changes):
    case = ops.Case(*fused(connection(**changes)))
    with closing(opened(where)) as backend:
        assert harness_for(backend, case, *ONE).error({}) < bound_for(case)


@pytest.mark.parametrize("where", WHERE)
def test_it_hands_a_nan_on(where, monkeypatch):
    monkeypatch.setitem(CASES, "connection", ops.Case(*fused(connection(2, 256, 32))))
    with closing(opened(where)) as backend:
        assert not_finite.faults(backend, "connection", [ONE]) == []


def test_what_the_kernels_cannot_take_is_left_alone():
    add, down, up, mix = connection()
    biased = replace(up.gemms[0], epilogue=ops.Formula.of(2048, PRODUCT + add.norm.weight))
    for others in (
        connection(width=320),
        connection(count=16),
        [add, down, up, mix, MixStreams.of(up.result, 2)],
        [add, down, replace(up, gemms=(biased,)), mix],
    ):
        assert list(fused(others)) == others


@pytest.mark.parametrize("where", WHERE)
def test_a_model_decodes_through_it(tmp_path, where):
    settings = {"hidden_size": 256, "num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    folder, text = tiny_model(tmp_path, "qwen4", "hf", settings=settings), words(2)
    graph = trace(open_checkpoint(folder, "q8")).graph
    with closing(opened(where)) as backend:
        executor = steps.executor_on(backend, graph=graph)
        counts = [
            sum(isinstance(op, HyperConnection) for op in executor.ops.of(shape))
            for shape in (Shape(1, 1), Shape(2, 1))
        ]
        got = steps.read(executor, text, 1)
    assert counts == [1, 0]
    assert steps.errors(got, ReferenceSession().forward(graph, text)).max() < 3e-3
