"""NEON under an emulator, against the plain C that `test_ops.py` checks against the reference."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from mag.kernels.backends.cpu.build import INSTRUCTION_SETS, LAYOUTS, SOURCES, flags

CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
pytestmark = pytest.mark.skipif(
    not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)),
    reason="needs gcc-aarch64-linux-gnu and qemu-user",
)


def exercise(folder, name, compiler, runner=()):
    source, program = Path(__file__).with_name("exercise.c"), folder / name
    options = [*flags(INSTRUCTION_SETS[name]), f"-I{SOURCES}", "-pthread"]
    subprocess.run([*compiler, *options, source, "-o", program, "-lm"], check=True)
    lines = subprocess.check_output([*runner, program], text=True).splitlines()
    return {title: np.array(numbers, float) for title, *numbers in map(str.split, lines)}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return exercise(tmp_path_factory.mktemp("plain"), "plain", ["cc"])


@pytest.mark.parametrize(("name", "core"), [("neon", "cortex-a53"), ("dotprod", "cortex-a76")])
def test_neon_agrees_with_plain_c(tmp_path, plain, name, core):
    results = exercise(tmp_path, name, [CROSS_COMPILER, "-static"], [EMULATOR, "-cpu", core])
    assert results.keys() == plain.keys() and len(plain) == 2 * (len(LAYOUTS) + 3)
    for title, want in plain.items():
        assert np.linalg.norm(results[title] - want) < 1e-4 * np.linalg.norm(want), title
