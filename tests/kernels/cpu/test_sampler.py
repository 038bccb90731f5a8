"""The sampler picks the very token that the reference does."""

import pytest
import torch

from mag.kernels.backends.cpu.build import runnable
from tests.support import sampler


@pytest.mark.parametrize("name", sampler.SETTINGS)
@pytest.mark.parametrize("instruction_set", runnable())
def test_samples_match_the_reference(backends, instruction_set, name):
    sampler.check_samples(backends(instruction_set), name)


@pytest.mark.parametrize("name", ["greedy", "all"])
def test_drafts_are_kept_while_they_equal_the_samples(backends, name):
    sampler.check_verified_samples(backends(), name)


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_halt_their_session(backends, fill):
    sampler.check_broken_logits(backends(), fill)
