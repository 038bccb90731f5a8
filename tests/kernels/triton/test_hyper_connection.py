"""The two kernels that take the place of a hyper-connection's four ops."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from mag.formats import open_checkpoint
from mag.kernels.backends.triton.gemm.hyper_connection import HyperConnection, example, fused
from mag.kernels.checks import verdicts
from mag.kernels.checks.cases import CASES, harness_for
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops.expression import PRODUCT
from mag.kernels.ir.ops.streams import MixStreams
from mag.kernels.ir.reference import ReferenceSession
from mag.kernels.ir.weights import BF16, Q4_K, Q5
from mag.models import trace
from tests.support import not_finite, steps
from tests.support.backends import opened
from tests.support.engines import words
from tests.support.models import tiny_model
from tests.support.triton import bound_for

ONE = Shape(1, 1), [[1]]
WHERE = ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def test_its_reference_is_that_of_its_four_ops():
    (op,) = fused(four := example())
    given = {value: torch.randn(1, value.width) for value in op.inputs}
    got, want = (ReferenceSession().step(each, given, [0]) for each in ([op], four))
    assert len(op.outputs) == 4 and all(got[value].equal(want[value]) for value in op.outputs)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"count": 3, "width": 768, "rank": 96, "down": Q4_K, "up": Q5, "added": "float"},
        {"count": 2, "width": 256, "rank": 40, "down": BF16, "up": BF16, "inject": None},
    ],
)
def test_it_matches_its_reference(where, changes):
    case = ops.Case(*fused(example(**changes)))
    with closing(opened(where)) as backend:
        assert harness_for(backend, case, *ONE).error({}) < bound_for(case)


@pytest.mark.parametrize("where", WHERE)
def test_it_hands_a_nan_on(where, monkeypatch):
    monkeypatch.setitem(CASES, "connection", ops.Case(*fused(example(2, 256, 32))))
    with closing(opened(where)) as backend:
        assert not_finite.faults(backend, "connection", [ONE]) == []


def test_mag_doctor_checks_it_only_where_it_can_run(interpreter, monkeypatch):
    monkeypatch.setattr(verdicts, "CASES", {})
    monkeypatch.setattr(verdicts, "_wrong_samples", lambda _: 0.0)
    found = [(each.name, each.passed) for each in verdicts.verdicts(opened("emulator"))]
    assert found == [("hyper-connection", True), ("sampler", True)]
    assert verdicts.count(opened("emulator")) == verdicts.count(interpreter) + 1


def test_what_the_kernels_cannot_take_is_left_alone():
    add, down, up, mix = example()
    biased = replace(up.gemms[0], epilogue=ops.Formula.of(2048, PRODUCT + add.norm.weight))
    for others in (
        example(width=320),
        example(count=16),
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
