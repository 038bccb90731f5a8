"""Expressions run on every backend, and fusing them changes no result."""

from contextlib import closing
from functools import partial
from itertools import compress, product

import pytest
import torch

from mag.kernels.ir import ops, reference
from mag.kernels.ir.graph import Tracer
from mag.kernels.ir.ops.examples import array, matrix, reseed, wide
from mag.kernels.ir.ops.expression import (
    PRODUCT,
    UP,
    exp,
    maximum,
    mean,
    minimum,
    read,
    rsqrt,
    sigmoid,
    tanh,
)
from mag.kernels.ir.ops.norm import random_norm
from mag.kernels.ir.weights import F32, Q8
from mag.kernels.planning.fusion import FUSIONS, fuse, without_last
from tests.support import steps
from tests.support.backends import VULKAN, opened


def biased_graph():
    reseed("biased")
    t = Tracer()

    def project(x, **options):
        return t.linear(x, matrix(F32, 64, 64), array(64), **options)

    x = t.embed(matrix(F32, 50, 64, gain=8))
    h = t.rms_norm(x, random_norm(64))
    gated, bent = t.activate(project(h), "silu", project(h)), t.activate(project(h), "relu2")
    x = t.add(t.add(x, project(gated, scale=2.0), scale=0.25), project(bent))
    return t.finish(x, random_norm(64), matrix(F32, 50, 64))


def sandwiched_graph():
    """Two branches and their sum are each normalised, and three norms read one stream."""
    reseed("sandwiched")
    t = Tracer()

    def normed(x, **options):
        return t.rms_norm(x, random_norm(64), **options)

    def project(x):
        return t.linear(x, matrix(F32, 64, 64), wide=True)

    x = t.embed(matrix(F32, 50, 64, gain=8))
    for _ in range(2):
        x = t.add(x, normed(project(normed(x)), wide=True))
        branches = [normed(project(h), wide=True) for h in (normed(x), normed(x))]
        x = t.add(x, normed(t.add(*branches), wide=True), gain=array(1))
    return t.finish(x, random_norm(64), matrix(F32, 50, 64), softcap=3.0)


def novel_graph():
    """An activation, a gate and a norm that no backend has heard of."""
    reseed("novel")
    t = Tracer()

    def clamped(gate, up):
        gate = minimum(gate, 0.7)
        return gate * sigmoid(1.702 * gate) * (minimum(maximum(up, -0.7), 0.7) + 1)

    def layer_norm(x):
        centred = read(x) - mean(x, 64)
        return t.compute(
            centred * rsqrt(mean(centred * centred, 64) + 1e-5) * array(64) + array(64)
        )

    x = t.embed(matrix(F32, 300, 64, gain=8))
    h = layer_norm(x)
    hidden = t.compute(clamped(*(t.linear(h, matrix(Q8, 96, 64), array(96)) for _ in range(2))))
    x = t.compute(tanh(read(t.linear(hidden, matrix(Q8, 64, 96)))) * array(16) + x, wide=True)
    h = layer_norm(x)
    routing = t.route(t.linear(h, matrix(F32, 2, 64), wide=True), 2)
    stacks = matrix(Q8, 2, 32, 64), matrix(Q8, 2, 32, 64), matrix(Q8, 2, 64, 32)
    routed = t.experts(h, routing, *stacks, clamped(PRODUCT, UP))
    x = t.compute(x + read(routed) / (1 + exp(x)), wide=True)
    return t.finish(x, random_norm(64), matrix(F32, 300, 64))


@pytest.mark.parametrize("make", [biased_graph, sandwiched_graph, novel_graph])
def test_no_choice_of_fusions_changes_the_result(make):
    graph = make()
    want = reference.ReferenceSession().forward(graph, [3, 1, 4])
    for chosen in product([False, True], repeat=len(FUSIONS)):
        for whole in (graph, without_last(graph)):
            fused = fuse(whole, list(compress(FUSIONS, chosen)))
            got = reference.ReferenceSession().forward(fused, [3, 1, 4])
            assert set(fused.weights) == set(graph.weights)
            assert (got - want).norm() < 1e-6 * want.norm()


@pytest.mark.parametrize(
    ("make", "kinds"),
    [
        (biased_graph, [ops.Linear] * 4),
        (sandwiched_graph, [*[ops.Linear] * 6, ops.RowWise, ops.Linear]),
        (novel_graph, [*[ops.Linear] * 3, ops.Experts, ops.Linear]),
    ],
)
def test_little_but_products_is_left(make, kinds):
    """A chain ends with the last layer."""
    assert [type(op) for op in fuse(without_last(make())).ops] == [ops.Embedding, *kinds]


@pytest.mark.parametrize(
    "where",
    ["cpu", "mlx", "interpreter", "emulator", VULKAN, pytest.param("gpu", marks=pytest.mark.gpu)],
)
def test_a_new_expression_needs_no_kernel(where):
    graph, text = novel_graph(), steps.TEXT[:8]
    with closing(opened(where)) as backend:
        executor = steps.executor_on(backend, graph=graph)
        got = torch.cat([steps.read(executor, text[:7], 7), steps.read(executor, text[7:], 1)])
    assert steps.errors(got, reference.ReferenceSession().forward(graph, text)).max() < 3e-3


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", torch.nn.functional.silu),
        ("gelu", partial(torch.nn.functional.gelu, approximate="tanh")),
        ("relu2", lambda x: x.relu().square()),
    ],
)
def test_activations_are_those_of_torch(name, function):
    op, x = ops.RowWise.act_and_mul(ops.Value(201), name), torch.linspace(-10, 10, 201)[None]
    got = op.reference(reference.ReferenceSession(), {op.inputs[0]: x})[op.result]
    torch.testing.assert_close(got, function(x))


@pytest.mark.parametrize(
    "expression",
    [
        mean(wide(8), 4) + mean(wide(8), 2),
        mean(wide(8), 3),
        read(wide(8)) * array(3),
        read(wide(8)) + wide(4),
    ],
)
def test_an_expression_that_does_not_fit_its_row_is_refused(expression):
    with pytest.raises(ValueError, match="columns"):
        ops.RowWise.of(expression)
