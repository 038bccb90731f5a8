"""The kernels' logic, in Triton's interpreter."""

import pytest
import torch

from mag.kernels import reference
from mag.kernels.graph import Shape
from tests.support import sampler, steps
from tests.support.kernels import CASES, rig_for, scripts
from tests.support.triton import bound_for


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_matches_its_reference(interpreter, name):
    case = CASES[name]
    for shape, counts in scripts(interpreter, case):
        rig = rig_for(interpreter, case, shape, counts)
        assert rig.error(interpreter.candidates(case.op, shape, case.kv)[0]) < bound_for(case), (
            shape
        )


def test_attention_carries_its_result_from_window_to_window(interpreter):
    case, shape = CASES["attention-k8v4"], Shape(1, 128)
    config = {"m": 128, "n": 64, "warps": 4, "stages": 1, "window_kib": 32}  # a page a window
    assert rig_for(interpreter, case, shape, [[70], [90]]).error(config) < bound_for(case)


def test_decoding_attends_over_several_steps_and_splits(interpreter):
    case = CASES["attention-wide"]
    rig = rig_for(interpreter, case, Shape(1, 1), [[1]] * 35)
    assert rig.error({"warps": 1, "waves": 0}) < bound_for(case)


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
