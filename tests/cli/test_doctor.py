import json
import os
from itertools import pairwise

import pytest
import typer

from mag.cli import doctor
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.checks import verdicts
from mag.kernels.checks.cases import CASES
from mag.kernels.memory.slabs import Slabs
from tests.support.processes import mag


def test_a_sound_machine_passes_every_case():
    result = mag("doctor", "--json")
    report = json.loads(result.stdout)
    found = {finding["subject"]: finding["found"] for finding in report["findings"]}
    assert result.returncode == 0 and report["ok"], report
    assert found["kernels"].startswith(f"{verdicts.COUNT} of {verdicts.COUNT} cases match")
    assert found["backend"].startswith("cpu: ") and "torch" in found["versions"]


def test_a_missing_compiler_and_a_file_for_a_home_each_get_a_mend(tmp_path):
    (tmp_path / "cache").touch()
    result = mag("doctor", env=os.environ | {"CC": "no-such-cc", "MAG_HOME": str(tmp_path)})
    lines = result.stdout.splitlines()
    mends = {a.split()[1]: b for a, b in pairwise(lines) if a.startswith("FAIL")}
    assert result.returncode == 1 and mends.keys() == {"cache", "compiler", "backend"}
    assert "name a C compiler" in mends["compiler"] and "MAG_HOME" in mends["cache"]


def test_slabs_are_reported_with_their_reason_and_are_no_failure(monkeypatch, capsys):
    monkeypatch.setattr(CpuBackend, "slabs", Slabs(CpuBackend.device, "hipMemMap failed (801)"))
    monkeypatch.setattr(verdicts, "CASES", {"attention": CASES["attention-k8v4"]})
    with pytest.raises(typer.Exit) as ended:
        doctor.doctor(device="cpu", activations="f16")
    assert ended.value.exit_code == 0
    assert "held in slabs, which takes more of it: hipMemMap failed" in capsys.readouterr().out


def test_a_wrong_kernel_and_one_that_raises_are_named(monkeypatch, capsys):
    lower = CpuBackend.lower

    def broken(self, op, frame, config):
        if op is CASES["route"].op:
            raise RuntimeError("no such instruction")
        return [] if op is CASES["add"].op else lower(self, op, frame, config)

    monkeypatch.setattr(CpuBackend, "lower", broken)
    monkeypatch.setattr(verdicts, "CASES", {name: CASES[name] for name in ("add", "route", "norm")})
    with pytest.raises(typer.Exit) as ended:
        doctor.doctor(device="cpu", activations=None)
    out = capsys.readouterr().out
    assert ended.value.exit_code == 1 and "2 of 4 cases match" in out
    assert "add: off by inf" in out and "route: no such instruction" in out
