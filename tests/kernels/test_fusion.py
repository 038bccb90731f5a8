"""Fusion changes no result."""

import pytest

from mag.kernels.ir import ops, reference
from mag.kernels.ir.graph import Tracer
from mag.kernels.ir.ops.examples import array, matrix, reseed
from mag.kernels.ir.ops.norm import random_norm
from mag.kernels.ir.weights import F32
from mag.kernels.planning.fusion import FUSIONS, fuse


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


@pytest.mark.parametrize("chosen", [FUSIONS, ["gate-up"], ["residual"], ["merge"], ["norm"]])
def test_biases_pass_through_each_fusion(chosen):
    graph = biased_graph()
    fused = fuse(graph, chosen)
    assert len(fused.ops) < len(graph.ops) and set(fused.weights) == set(graph.weights)
    got, want = (reference.ReferenceSession().forward(each, [3, 1, 4]) for each in (fused, graph))
    assert (got - want).norm() < 1e-6 * want.norm()


def test_a_bias_stands_in_the_way_of_no_fusion():
    kinds = [type(op) for op in fuse(biased_graph()).ops]
    assert kinds == [ops.Embedding, *[ops.Linear] * 3, ops.GatherRow, ops.Linear]
