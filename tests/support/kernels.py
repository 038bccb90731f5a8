"""A small model with every common kind of layer."""

from mag.kernels.ir import ops
from mag.kernels.ir.graph import Tracer
from mag.kernels.ir.ops.examples import array, frequencies, matrix, reseed
from mag.kernels.ir.ops.norm import random_norm
from mag.kernels.ir.weights import F32, Q4_K, Q5, Q6_K, Q8


def hybrid_graph(vocabulary=300, width=256):
    """One delta-rule layer with routed and shared experts, and one dense attention layer."""
    reseed("hybrid")
    t = Tracer()

    def project(x, rows, layout=Q8, **options):
        return t.linear(x, matrix(layout, rows, x.width), **options)

    def mlp(x, inner):
        return project(t.activate(project(x, inner), "silu", project(x, inner)), width)

    x = t.embed(matrix(Q8, vocabulary, width, gain=width**0.5))
    h = t.rms_norm(x, random_norm(width))
    mixed = t.delta(
        t.conv(project(h, 256), ops.CausalConv1d(array(256, 4, spread=0.5))),
        project(h, 128),
        project(h, 4, F32, wide=True),
        project(h, 4, F32, wide=True),
        decay=array(4, mean=-0.5, spread=0.1),
        bias=array(4, mean=-2.0),
        norm=random_norm(32),
        key_heads=2,
        tiled=True,
    )
    x = t.add(x, project(mixed, width))
    h = t.rms_norm(x, random_norm(width))
    x = t.add(x, mlp(h, 64), gate=project(h, 1, F32, wide=True))
    stacks = matrix(Q4_K, 4, 64, width), matrix(Q4_K, 4, 64, width), matrix(Q5, 4, width, 64)
    x = t.add(x, t.experts(h, t.route(project(h, 4, F32, wide=True), 2), *stacks))
    h = t.rms_norm(x, random_norm(width))
    q, k, v = project(h, 256), project(h, 64), project(h, 64, Q6_K)
    mixed = t.attention(
        q, k, v, kv_cache=ops.KVCache(1, 64), scale=0.125, frequencies=frequencies(8)
    )
    x = t.add(x, project(mixed, width), scale=0.5)
    x = t.add(x, mlp(t.rms_norm(x, random_norm(width)), 96))
    return t.finish(x, random_norm(width), matrix(Q8, vocabulary, width, gain=3.0))
