"""Every kernel against its reference, on each instruction set that this CPU has."""

import pytest

from mag.kernels.backends.cpu.build import runnable
from mag.kernels.checks.cases import CASES, harness_for, scripts
from mag.kernels.checks.limits import limit
from mag.kernels.ir import ops
from mag.kernels.ir.ops.head_linear import HeadLinear
from mag.kernels.ir.weights import Weight
from tests.support import sparse


def rounds_activations(case):
    if isinstance(case.op, ops.Attention):
        return case.kv != "f16" and not case.op.kv_cache.by_token
    quantised = any(weight.layout.quantised for weight in case.op.find(Weight))
    return quantised and isinstance(case.op, ops.Linear | ops.Experts | HeadLinear)


def exact(case):
    """Shares of values have 16 bits, and a key that is off by a bit may get the next code.

    That counts for more among the few keys of a window.
    """
    if not isinstance(case.op, ops.Attention):
        return 1e-5
    return 1e-3 if case.op.kv_cache.window and case.kv != "f16" else 3e-4


def worst_error(backend, case, every_candidate):
    errors = []
    for shape, counts in scripts(backend, case):
        harness = harness_for(backend, case, shape, counts)
        configs = backend.candidates(case.op, shape, case.kv)
        errors += [
            harness.error(config) for config in (configs if every_candidate else configs[:1])
        ]
        harness.close()
    return max(errors)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("instruction_set", runnable())
def test_a_kernel_matches_its_reference(backends, instruction_set, name):
    case = CASES[name]
    error = worst_error(backends(instruction_set), case, instruction_set == runnable()[0])
    assert error < min(
        limit(backends(instruction_set), case), 0.02 if rounds_activations(case) else exact(case)
    )


@pytest.mark.parametrize("name", [n for n, case in CASES.items() if rounds_activations(case)])
@pytest.mark.parametrize("instruction_set", runnable())
def test_f16_activations_are_never_rounded_to_8_bits(backends, instruction_set, name):
    assert worst_error(backends(instruction_set, "f16"), CASES[name], False) < exact(CASES[name])


@pytest.mark.parametrize("instruction_set", runnable())
@pytest.mark.parametrize("spoilt", [False, True])
def test_the_indexer_breaks_ties_and_hands_on_a_nan(backends, instruction_set, spoilt):
    sparse.check_choices(backends(instruction_set), spoilt)


@pytest.mark.parametrize("instruction_set", runnable())
def test_sparse_attention_reads_only_what_was_chosen(backends, instruction_set):
    sparse.check_reading_only_the_chosen(backends(instruction_set))
