"""A NaN is not clamped or rounded away on its way to the logits."""

import pytest

from tests.support import not_finite


@pytest.mark.parametrize("name", ["norm", "softcap", "route", "attention-unturned"])
def test_the_ops_that_clamp_or_compare_hand_a_nan_on(interpreter, name):
    assert not_finite.faults(interpreter, name, [not_finite.DECODE]) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", not_finite.ONE_OF_EACH)
def test_an_op_hands_a_nan_on(gpu, name):
    assert not_finite.faults(gpu, name) == []


@pytest.mark.gpu
@pytest.mark.parametrize("graph", ["hybrid", "windowed"])
def test_a_spoilt_session_ends_alone_and_leaves_nothing_behind(gpu, graph):
    not_finite.check_sessions(gpu, graph)
