"""A NaN is not rounded away on its way to the logits."""

import pytest

from tests.support import not_finite


@pytest.mark.parametrize("name", not_finite.ONE_OF_EACH)
def test_an_op_hands_a_nan_on(backend, name):
    assert not_finite.faults(backend, name) == []


@pytest.mark.parametrize("graph", ["hybrid", "windowed"])
def test_a_spoilt_session_ends_alone_and_leaves_nothing_behind(backend, graph):
    not_finite.check_sessions(backend, graph)
