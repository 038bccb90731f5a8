"""Float products in integers of 13 bits."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from mag.kernels.backends.cpu.build import runnable
from mag.kernels.checks import cases
from mag.kernels.checks.cases import harness_for, scripts
from mag.kernels.ir.ops import GEMM, Case, Linear, Value
from mag.kernels.ir.ops.examples import array, matrix, wide
from mag.kernels.ir.ops.expression import PRODUCT, read
from mag.kernels.ir.quantise import held
from mag.kernels.ir.weights import BF16, F16, F32, Q8, QuantizedTensor
from mag.kernels.runtime.harness import Harness
from tests.support.not_finite import faults

X86 = [name for name in runnable() if name.startswith("avx")]


def roundable(layout, rows):
    return replace(matrix(layout, rows, 288), roundable=True)


def worst_error(backend, op):
    errors = []
    for shape, counts in scripts(backend, Case(op)):
        with closing(harness_for(backend, Case(op), shape, counts)) as harness:
            errors.append(harness.error(backend.candidates(op, shape, "f16")[0]))
    return max(errors)


MERGED = Linear(
    Value(288),
    (
        GEMM.of(wide(75), roundable(F16, 75), read(wide(75)) + PRODUCT + array(75)),
        GEMM(Value(40), matrix(F16, 40, 288)),
        GEMM(Value(32), roundable(F32, 32)),
        GEMM(Value(33), roundable(BF16, 33)),
    ),
).normed()


@pytest.mark.parametrize("instruction_set", X86)
def test_they_are_about_as_fine_as_float16_and_can_be_switched_off(backends, instruction_set):
    assert 1e-5 < worst_error(backends(instruction_set), MERGED) < 6e-4
    assert worst_error(backends(instruction_set, "f16"), MERGED) < 1e-5
    beside = replace(MERGED, gemms=(*MERGED.gemms, GEMM(Value(64), roundable(Q8, 64))))
    assert worst_error(backends(instruction_set), beside) < 0.012


@pytest.mark.parametrize("instruction_set", X86)
def test_the_largest_sums_do_not_overflow(backends, instruction_set, monkeypatch):
    ones = replace(held("ones", QuantizedTensor(F32, torch.ones(32, 256))), roundable=True)
    monkeypatch.setattr(Harness, "_inputs", lambda h, rows: {h.op.x: torch.full((rows, 256), -3.0)})
    assert worst_error(backends(instruction_set), Linear.of(Value(256), ones)) < 1e-6


@pytest.mark.parametrize("instruction_set", X86)
def test_a_nan_is_handed_on(backends, instruction_set, monkeypatch):
    monkeypatch.setitem(cases.CASES, "words", Case(Linear.of(Value(288), roundable(F16, 40))))
    assert faults(backends(instruction_set), "words") == []
