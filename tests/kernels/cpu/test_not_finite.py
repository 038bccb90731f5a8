"""A NaN is not rounded away on its way to the logits."""

import pytest

from mag.kernels.backends.cpu.build import runnable
from tests.support import not_finite


@pytest.mark.parametrize("instruction_set", runnable())
def test_every_op_hands_a_nan_on(backends, instruction_set):
    backend = backends(instruction_set)
    assert {n: found for n in not_finite.NAMES if (found := not_finite.faults(backend, n))} == {}


@pytest.mark.parametrize("graph", ["hybrid", "windowed"])
def test_a_spoilt_session_ends_alone_and_leaves_nothing_behind(backends, graph):
    not_finite.check_sessions(backends(), graph)
