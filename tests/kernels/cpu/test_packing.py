"""Packing loses nothing, however a weight is cut up on its way in."""

import pytest
import torch

from mag.kernels.backends.cpu import packing
from mag.kernels.backends.cpu.build import runnable
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Graph
from mag.kernels.ir.ops.examples import matrix, wide
from mag.kernels.ir.quantise import held
from mag.kernels.ir.weights import (
    F32,
    IQ1_M,
    IQ2_XS,
    IQ2_XXS,
    IQ3_XXS,
    IQ4_NL,
    Q4,
    Q4_K,
    Q5,
    Q6_K,
    Q8,
    WEIGHT_LAYOUTS,
    QuantizedTensor,
)
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import load_weights
from mag.kernels.runtime.step import Row


def run(backend, *steps):
    """The last op's result for every row of the first one's table."""
    graph, count = Graph(steps, steps[-1].outputs[0]), steps[0].table.shape[0]
    executor = Executor(
        backend, graph, load_weights(backend, graph), kv="f16", context=256, slots=1
    )
    executor.forward([Row(0, range(count), False)], every_token=True)
    return executor.logits()[0, :count].clone()


def whole(weight):
    return weight.read(0, weight.shape[0], torch.device("cpu")).dequantise()


@pytest.mark.parametrize("layout", WEIGHT_LAYOUTS, ids=lambda layout: layout.name)
@pytest.mark.parametrize("instruction_set", runnable())
def test_every_weight_reads_back(backends, monkeypatch, instruction_set, layout):
    monkeypatch.setattr(packing, "_PACK_AT_ONCE", 1)
    table = matrix(layout, 75, 512)
    got = run(backends(instruction_set), ops.Embedding(wide(512), table))
    torch.testing.assert_close(got, whole(table), rtol=0, atol=1e-7)


def test_each_expert_is_one_blob_of_the_size_it_has_in_a_file(backends, monkeypatch):
    monkeypatch.setattr(packing, "_PACK_AT_ONCE", 2 * 64 * 256)
    stack = matrix(Q4_K, 5, 64, 256)
    packed = backends().pack(stack)
    assert packed.nbytes == stack.nbytes
    quantized = stack.read(4, 5, packed.device).map(lambda field: field[0])
    assert packed[4].equal(backends().pack(held("expert", quantized)))


@pytest.mark.parametrize("layout", [Q4, Q5, Q6_K, Q8, IQ4_NL], ids=lambda it: it.name)
@pytest.mark.parametrize("instruction_set", runnable())
def test_the_largest_codes_do_not_overflow(backends, instruction_set, layout):
    codes = torch.tensor([[0], [2**layout.bits - 1]], dtype=torch.uint8).expand(2, 256)
    scales = torch.ones(
        2, 256 // layout.group, dtype=torch.int8 if layout.two_level else torch.half
    )
    upper = torch.ones(2, 1, dtype=torch.half) if layout.two_level else None
    weight = held("weight", QuantizedTensor(layout, codes, scales, None, upper))
    check_sums(backends(instruction_set), weight)


@pytest.mark.parametrize("layout", [IQ1_M, IQ2_XXS, IQ2_XS, IQ3_XXS], ids=lambda it: it.name)
@pytest.mark.parametrize("instruction_set", runnable())
def test_the_largest_entries_of_a_codebook_do_not_overflow(backends, instruction_set, layout):
    """Of many random records, the two whose weights add up to the most and to the least."""
    size, random = layout.compact.size, torch.Generator().manual_seed(0)
    records = torch.randint(256, (4000, size), generator=random, dtype=torch.uint8).repeat(1, 8)
    many = QuantizedTensor(layout, records, None, None, torch.ones(4000, 1, dtype=torch.half))
    ends = many.dequantise().sum(1).argsort()[[0, -1]]
    check_sums(backends(instruction_set), held("weight", many.map(lambda field: field[ends])))


def check_sums(backend, weight):
    uneven = 0.1 + torch.rand(30, 256, generator=torch.Generator().manual_seed(0))
    x = torch.cat([torch.ones(1, 256), -torch.ones(1, 256), uneven, -uneven])
    embed = ops.Embedding(wide(256), held("x", QuantizedTensor(F32, x)))
    got = run(backend, embed, ops.Linear(embed.out, (ops.GEMM(wide(2), weight),)))
    want = x @ whole(weight).T
    torch.testing.assert_close(got[:2], want[:2], rtol=1e-5, atol=0)  # these round exactly
    torch.testing.assert_close(got, want, rtol=3e-3, atol=0)


@pytest.mark.parametrize("instruction_set", runnable())
def test_a_row_s_product_does_not_depend_on_how_many_there_are(backends, instruction_set):
    x, gemms = matrix(F32, 15, 256), [matrix(it, 24, 256) for it in WEIGHT_LAYOUTS]
    embed = ops.Embedding(wide(256), x)
    linear = ops.Linear(embed.out, tuple(ops.GEMM(wide(24), it) for it in gemms))
    parts = tuple(ops.ColumnSlice(out, 0, 24) for out in linear.outputs)
    steps, backend = (linear, ops.Concat(wide(24 * len(parts)), parts)), backends(instruction_set)
    together = run(backend, embed, *steps)
    for count in (1, 2):
        first = held("x", QuantizedTensor(F32, whole(x)[:count]))
        assert run(backend, ops.Embedding(embed.out, first), *steps).equal(together[:count])
