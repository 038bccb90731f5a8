"""Every op against its reference, and every layout of weights against its own numbers."""

from contextlib import closing
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import torch

from mag.kernels.backends.mlx.backend import MlxBackend
from mag.kernels.backends.mlx.matrices import pack
from mag.kernels.backends.mlx.records import sides
from mag.kernels.backends.mlx.sizes import bits_per_weight
from mag.kernels.checks.cases import CASES, harness_for, scripts
from mag.kernels.checks.limits import limit
from mag.kernels.ir import ops
from mag.kernels.ir import weights as layouts
from mag.kernels.ir.ops.examples import matrix
from mag.kernels.ir.quantise import held, quantise
from mag.kernels.ir.weights import QuantizedTensor
from tests.support import sparse

# NVFP4 only with scales beyond its own.
WIDENED = [layout for layout in layouts.WEIGHT_LAYOUTS if layout.group == 16]


def worst_error(backend, case, chosen=slice(None)):
    errors = []
    for shape, counts in scripts(backend, case)[chosen]:
        with closing(harness_for(backend, case, shape, counts)) as harness:
            errors.append(harness.error({}))
    return max(errors)


def bound(case):
    if any(weight.layout in WIDENED for weight in case.op.find(layouts.Weight)):
        return 0.012
    if isinstance(case.op, ops.Attention):  # a key that is off by a bit may get the next code
        return 1e-4 if case.kv == "f16" else 1e-3
    return 1e-5


@pytest.mark.parametrize("name", CASES)
def test_an_op_matches_its_reference(backend, name):
    assert worst_error(backend, CASES[name]) < min(bound(CASES[name]), limit(backend, CASES[name]))


@pytest.mark.parametrize(
    "name",
    ["linear-merged", "linear-residual", "experts-k", "embed-q8", "attention-k8v4", "scan"],
)
def test_float16_activations_stay_close(name):
    assert worst_error(MlxBackend(dtype=mx.float16), CASES[name], slice(-3, None)) < 0.012


def unpacked(weight):
    packed = pack(weight, mx.float16)
    return packed, torch.from_numpy(np.array(packed.rows(mx.arange(weight.shape[0]))))


def numbers(weight):
    return weight.read(0, weight.shape[0], torch.device("cpu")).dequantise()


@pytest.mark.parametrize("layout", layouts.WEIGHT_LAYOUTS, ids=lambda layout: layout.name)
def test_repacking_loses_nothing_where_groups_allow(layout):
    weight = matrix(layout, 9, 512)
    packed, got = unpacked(weight)
    error = (got - numbers(weight)).norm() / numbers(weight).norm()
    assert error < (0.006 if layout in WIDENED else 2e-7)
    if layout.quantised and not layout.table:
        assert packed.bits == (8 if layout in WIDENED else layout.bits)
    if layout not in (layouts.MXFP4, layouts.NVFP4):  # whose scales here are beyond their own
        sizes = [8 * each.nbytes / weight.size for each in (packed, packed.widened())]
        assert sizes == [bits_per_weight(layout, wide=wide) for wide in (False, True)]


@pytest.mark.parametrize("layout", [layouts.MXFP4, layouts.NVFP4], ids=lambda layout: layout.name)
def test_four_bit_floats_keep_their_own_mode(layout):
    quantized = matrix(layout, 9, 128).read(0, 9, torch.device("cpu"))
    scales = torch.randint(-8, 3, quantized.scales.shape).exp2() * (
        1 if layout.group == 32 else 1.5
    )
    weight = held("matrix", replace(quantized, scales=scales.half()))
    packed, got = unpacked(weight)
    assert packed.mode == layout.name and got.equal(numbers(weight))
    assert 8 * packed.nbytes / weight.size == bits_per_weight(layout)
    gemm = np.array(packed.times(mx.eye(128)))
    assert torch.from_numpy(gemm).T.equal(got)


def test_larger_groups_are_found_again():
    quantized = matrix(layouts.Q4_MIN, 9, 256).read(0, 9, torch.device("cpu"))
    twice = (
        field[:, :4].repeat_interleave(2, -1) for field in (quantized.scales, quantized.minimums)
    )
    weight = held("matrix", QuantizedTensor(quantized.layout, quantized.codes, *twice))
    packed, got = unpacked(weight)
    assert packed.nbytes * 8 / weight.size == 4.5 and got.equal(numbers(weight))


@pytest.mark.parametrize("kv", layouts.KV_LAYOUTS)
def test_keys_and_values_are_coded_as_the_reference_codes_them(kv):
    x = torch.randn(2, 50, 96, generator=torch.Generator().manual_seed(0))
    x[:, 0] = 1.0  # a group with no range
    both = sides(ops.KVCache(1, 96), kv)
    records = mx.concatenate([side.encode(mx.array(x[i])) for i, side in enumerate(both)], -1)
    for side, given in zip(both, x, strict=True):
        got = torch.from_numpy(np.array(side.decode(records, mx.float32)))
        assert got.equal(quantise(given, side.layout).dequantise())


@pytest.mark.parametrize("spoilt", [False, True])
def test_the_indexer_breaks_ties_and_hands_on_a_nan(backend, spoilt):
    sparse.check_choices(backend, spoilt)


def test_sparse_attention_reads_only_what_was_chosen(backend):
    sparse.check_reading_only_the_chosen(backend)
