"""The kernels' logic, in Triton's interpreter."""

import pytest
import torch

from mag.kernels import reference
from tests.support import sampler, steps
from tests.support.kernels import CASES, rig_for, scripts
from tests.support.triton import bound_for


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_matches_its_reference(interpreter, name):
    case = CASES[name]
    for shape, counts in scripts(interpreter, case):
        rig = rig_for(interpreter, case, shape, counts)
        assert rig.error(interpreter.candidates(case.op, shape)[0]) < bound_for(case), shape


@pytest.mark.parametrize("name", sampler.SETTINGS)
def test_draws_match_the_reference(interpreter, name):
    sampler.check_draws(interpreter, name, turns=3)


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token(interpreter, fill):
    sampler.check_broken_logits(interpreter, fill)


def test_a_model_matches_the_reference(interpreter):
    executor = steps.executor_on(interpreter, "k8v8")
    prefilled = steps.read(executor, steps.TEXT[:20], 20)
    got = torch.cat([prefilled, steps.read(executor, steps.TEXT[20:21], 1)])
    errors = steps.errors(got, reference.Session("k8v8").forward(steps.GRAPH, steps.TEXT[:21]))
    assert errors.median() < 5e-3 and errors[-1] < 5e-3
