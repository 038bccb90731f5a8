"""A backend is one folder and one line in `select.py`, and nothing else knows of it."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mag
from mag.errors import MagError
from mag.kernels.backends import select
from mag.kernels.backends.sources import source_digest

PACKAGE = Path(mag.__file__).parent
BACKENDS = PACKAGE / "kernels" / "backends"
SPEC = """
from mag.kernels.backends.spec import BackendSpec

class ToySpec(BackendSpec):
    device, numbered, splits, packages = "toy", True, True, ("rich",)

    def open(self, index, activations):
        from mag.kernels.backends.cpu.backend import CpuBackend

        return type("Toy", (CpuBackend,), {"name": f"toy {index}"})(activations, threads=1)

    def checks(self):
        return {"toy": lambda: "wound up"}

SPEC = ToySpec()
"""
USE = """
import sys
from mag.settings import SPECS, parsers

assert parsers.device("Toy:1, cpu") == "toy:1,cpu" and "toy:N" in repr(SPECS)
assert "torch" not in sys.modules

from mag.cli import main
from mag.kernels.checks import verdicts

verdicts.CASES = {"norm": verdicts.CASES["norm"]}
sys.argv = ["mag", "doctor", "--device", "toy:1"]
main()
"""


def test_a_new_backend_is_offered_opened_and_checked(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "mag")
    backends = tmp_path / BACKENDS.relative_to(PACKAGE.parent)
    (backends / "toy").mkdir()
    (backends / "toy" / "spec.py").write_text(SPEC)
    listed = (backends / "select.py").read_text()
    (backends / "select.py").write_text(re.sub(r"(?m)^(FOLDERS = \(.*?)\)", r'\1, "toy")', listed))
    done = subprocess.run(
        [sys.executable, "-c", USE],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    for line in (", rich ", "toy       wound up", "backend   toy 1: ", "2 of 2 cases match"):
        assert line in done.stdout, done.stdout + done.stderr


def code_words(path):
    """The words of a file's names and strings. Comments and docstrings may speak of anything."""
    tree = ast.parse(path.read_text())
    prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        texts = [value for _, value in ast.iter_fields(node) if isinstance(value, str)]
        for text in texts if id(node) not in prose else ():
            yield from re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def test_no_code_outside_a_backend_knows_its_name():
    """The host's is torch's word for the host too. MLX also writes files, which `formats` reads."""
    found = [
        f"{path.relative_to(PACKAGE)}: {name}"
        for path in PACKAGE.rglob("*.py")
        if path != BACKENDS / "select.py"
        for name in set(code_words(path)) & set(select.FOLDERS) - {select.HOST}
        if not path.is_relative_to(BACKENDS / name)
        and not (name == "mlx" and path.is_relative_to(PACKAGE / "formats"))
    ]
    assert found == []


def test_every_folder_is_listed():
    assert {path.parent.name for path in BACKENDS.glob("*/spec.py")} == set(select.FOLDERS)


@pytest.mark.parametrize("device", ["", "cpu:0", "cuda:", "cuda:x", "cuda:0,cpu", "auto"])
def test_what_is_not_one_device_has_no_spec(device):
    assert not select.on_host(device)
    with pytest.raises(MagError, match=r"unknown device .*: use auto, cpu, mlx"):
        select.spec_of(device)


@pytest.mark.parametrize(
    ("devices", "valid"),
    [
        *[(text, True) for text in ("auto", "mlx", "cuda", "cpu,cuda:1", "cuda:0,cuda:1,cpu")],
        ("cpu,cpu", True),
        *[
            (text, False)
            for text in ("cpu,cuda,cpu", "cuda,cpu,cuda:1", "mlx,cpu", "auto,cpu", "cpu,")
        ],
    ],
)
def test_a_list_holds_cards_and_at_one_end_the_host(devices, valid):
    assert select.is_valid(devices) == valid


def test_a_digest_covers_sources_at_any_depth(tmp_path):
    (deep := tmp_path / "ssm" / "chunked").mkdir(parents=True)
    digests = set()
    for name, text in (("scan.py", "one"), ("scan.py", "two"), ("scan.pyc", "compiled")):
        (deep / name).write_text(text)
        digests.add(source_digest(tmp_path, ".py"))
    assert len(digests) == 2
