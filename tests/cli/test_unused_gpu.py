"""A GPU that mag cannot use is named, with its fix, by every command that a user would try."""

import json
import subprocess
from pathlib import Path

import pytest

from mag import hardware
from mag.cli import doctor
from mag.cli.log import log_file
from mag.hardware.nvml import Nvml
from tests.support.machines import FakeNvml, card, pretend_torch
from tests.support.processes import mag, record_of, started

SAID = "sm_75 is older than Ampere (sm_80)"
FIX = "use another GPU, or --device cpu"
PYNVML = """
from tests.support.machines import FakeNvml, card

_library = FakeNvml(card(0, Name="Quadro RTX 8000", CudaComputeCapability=(7, 5)))


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(_library, name)
"""

pytestmark = pytest.mark.skipif(hardware.apple_silicon(), reason="there, auto is mlx")


@pytest.fixture(autouse=True)
def turing(empty_hub, tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text(PYNVML)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parents[2]}")
    monkeypatch.setenv("MAG_DEVICE", "auto")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("command", ["hardware", "models"])
def test_a_listing_names_it_without_torch(command, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = mag(command)
    assert SAID in result.stdout and FIX in result.stdout
    assert "torch" not in [line.split()[-1] for line in result.stderr.splitlines()]


def test_models_are_recommended_for_the_cpu():
    report = json.loads(mag("models", "--json").stdout)
    assert report["device"]["id"] == "cpu" and report["passed_over"][0]["obstacle"]["fix"] == FIX


def test_run_says_so_and_answers(model):
    result = mag("run", model, "hi", "--max-tokens", 1)
    assert result.returncode == 0 and f"{SAID}: {FIX}" in result.stderr


def test_serve_its_log_and_status_say_so(model):
    with started("serve", model, stderr=subprocess.PIPE, text=True) as server:
        said = ""
        while "serving" not in said:
            said += (line := server.stderr.readline())
            assert line, said
        status = mag("status", "--port", record_of(server).port).stdout
    assert all(f"{SAID}: {FIX}" in words for words in (said, status, log_file().read_text()))


@pytest.mark.parametrize(
    ("capability", "device", "fails"),
    [((9, 0), "auto", True), ((9, 0), "cpu", False), ((7, 5), "auto", False)],
)
def test_the_doctor_fails_only_for_what_can_be_fixed(monkeypatch, capability, device, fails):
    pretend_torch(monkeypatch, cuda=(13, 0))
    nvml = Nvml(FakeNvml(card(0, CudaComputeCapability=capability), cuda=12040))
    finding, *_ = doctor._passed_over(hardware.describe(nvml=nvml), device)
    assert "RTX 5090 (cuda:0) is not used" in finding.found and bool(finding.mend) == fails
