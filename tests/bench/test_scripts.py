"""No test runs the scripts in `bench/`, so a renamed name would break them unseen."""

import ast
import pkgutil
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "bench"


def imported_from_mag(script):
    for node in ast.walk(ast.parse(script.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "mag":
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_all_that_they_import_from_mag_exists():
    pytest.importorskip("triton")
    names = {name for script in SCRIPTS.rglob("*.py") for name in imported_from_mag(script)}
    assert "mag.engine.Engine" in names
    for name in sorted(names):
        pkgutil.resolve_name(name)
