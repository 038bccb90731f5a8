"""Steps with image tokens on every backend, against the ops' references."""

from contextlib import closing

import pytest
import torch

from mag.kernels.ir import ops
from mag.kernels.ir.graph import Tracer
from mag.kernels.ir.images import with_images
from mag.kernels.ir.ops.base import ImageMode
from mag.kernels.ir.ops.examples import frequencies, matrix, reseed
from mag.kernels.ir.ops.norm import random_norm
from mag.kernels.ir.reference import ReferenceSession
from mag.kernels.ir.weights import F32, Q8
from mag.kernels.runtime.step import Row
from tests.support import steps
from tests.support.backends import VULKAN, opened

SHIFT = -29


@pytest.mark.parametrize(
    "where", ["cpu", "mlx", "interpreter", VULKAN, pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("sparse", ImageMode(pairs=16)),
        ("windowed", ImageMode(bidirectional="windowed")),
        ("windowed", ImageMode(16, "all")),
    ],
)
def test_an_image_is_read_between_text_and_later_positions_shift(where, name, mode):
    graph, text, random = steps.GRAPHS[name], steps.TEXT, torch.Generator().manual_seed(0)
    variant, values = with_images(graph, mode)
    count = 35 if name == "windowed" else 11  # past what a window's ring has spare
    given = {value: torch.randn(count, value.width, generator=random) for value in values.all}
    given[values.is_text] = (torch.arange(count)[:, None] % 5 == 4).float()
    oracle = ReferenceSession()
    oracle.forward(graph, text[:5])
    want = [oracle.step(variant.ops, given, text[5 : 5 + count])[graph.logits][-1]]
    oracle.shift = SHIFT
    want += [oracle.forward(graph, text[50:54])[-1], oracle.forward(graph, text[54:55])[-1]]

    with closing(opened(where)) as backend:
        executor = steps.executor_on(backend, graph=graph)
        steps.step(executor, Row(1, text[:5], False))
        row = Row(1, text[5 : 5 + count], False, given=list(given.values()))
        executor.run([row], executor.shapes.with_images(count, mode))
        got = [executor.logits()[0, 0].cpu().clone()]
        executor.sample()
        executor.tables.set_shift(1, SHIFT)
        got += [steps.read(executor, part, 4, slot=1)[-1] for part in (text[50:54], text[54:55])]
    assert steps.errors(torch.stack(got), torch.stack(want)).max() < 5e-3


@pytest.mark.parametrize(
    "where", ["cpu", "interpreter", VULKAN, pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_later_tokens_meet_earlier_ones_a_million_positions_on(where):
    """Only far apart does an error in taking whole circles off an angle show."""
    reseed("a")
    t, oracle = Tracer(), ReferenceSession()
    x = t.rms_norm(t.embed(matrix(Q8, 300, 64, gain=8)), random_norm(64))
    q, k, v = (t.linear(x, matrix(F32, 64, 64)) for _ in range(3))
    own = {"kv_cache": ops.KVCache(1, 64), "scale": 0.2, "frequencies": frequencies(32)}
    attention = ops.Attention.of(q, k, v, **own)
    graph = t.finish(t.record(attention), random_norm(64), matrix(F32, 300, 64))
    with closing(opened(where)) as backend:
        executor = steps.executor_on(backend, graph=graph)
        for shift, tokens in (0, steps.TEXT[:8]), (1_000_000, steps.TEXT[8:12]):
            oracle.shift = shift
            executor.tables.set_shift(0, shift)
            got = steps.read(executor, tokens, 8)
            assert steps.errors(got, oracle.forward(graph, tokens)).max() < 3e-3
