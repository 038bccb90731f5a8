"""A backend on a driver that mag has not met serves only after some checks."""

import pytest

from mag import LLM
from mag.errors import MagError
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.checks import spot_check, verdicts
from tests.support.models import tiny_model


@pytest.fixture
def model(tmp_path, own_home, monkeypatch):
    monkeypatch.setattr(CpuBackend, "unproven", True)
    return tiny_model(tmp_path, "llama")


def reply(model):
    with LLM(str(model), device="cpu", tune=False) as llm:
        return llm.generate(["Hello"], max_tokens=2)[0].text


def test_a_pass_is_remembered(model, monkeypatch):
    ran, checks = [], verdicts.verdicts
    monkeypatch.setattr(verdicts, "verdicts", lambda *given: ran.append(1) or checks(*given))
    reply(model), reply(model)
    assert ran == [1] and set(spot_check.CASES) <= set(verdicts.CASES)


def test_a_wrong_kernel_stops_every_load(model, monkeypatch):
    monkeypatch.setattr(verdicts, "_worst_error", lambda *_: 0.5)
    for _ in range(2):
        with pytest.raises(MagError, match=r"cpu fails the check \S+ \(it is off by 0.5\)"):
            reply(model)
