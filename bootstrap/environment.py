"""A virtual environment with pip in it, from whatever Python the machine has."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from bootstrap import InstallError, pip_wheel

_LEAST = (3, 11)
_NEWER_PYTHONS = ("python3.13", "python3.12", "python3.11", "python3.14")
_FETCHED_PYTHON = "3.12"
_GETTING_PYTHON = {
    "darwin": "brew install python@3.12",
    "win32": "winget install Python.Python.3.12",
}


def create(venv: Path) -> Path:
    """Its interpreter. An environment that is there is kept."""
    python = venv / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    if _is_new_enough(python):
        return python
    if (venv / "pyvenv.cfg").exists():
        raise InstallError(f"the Python of {venv} is gone or too old", f"rm -r {venv.name}")
    base = next(filter(_is_new_enough, (sys.executable, *_NEWER_PYTHONS)), None)
    if base is None:
        _create_with_uv(venv)
    elif subprocess.call([base, "-m", "venv", "--without-pip", venv]):
        raise InstallError(f"{base} could not make {venv}", "sudo apt install python3-venv")
    return python


def add_pip() -> None:
    """To this environment. Debian and Ubuntu ship Python without `ensurepip`."""
    if find_spec("pip") or _succeeds(sys.executable, "-m", "ensurepip", "--default-pip"):
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            pip = pip_wheel.fetch(Path(folder))
            subprocess.run([*pip, "install", "--quiet", "--ignore-installed", "pip"], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise InstallError(
                f"this Python has no pip, and none could be fetched ({error})",
                "sudo apt install python{}.{}-venv".format(*sys.version_info),
            ) from None


def _create_with_uv(venv: Path) -> None:
    """uv fetches a Python into the user's home."""
    need = "mag needs Python {}.{} or later".format(*_LEAST)
    print(f"{need}, so uv gets {_FETCHED_PYTHON}.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        try:
            uv = shutil.which("uv") or _fetch_uv(Path(folder))
            subprocess.run([uv, "venv", "--python", _FETCHED_PYTHON, venv], check=True)
        except (OSError, subprocess.CalledProcessError):
            command = _GETTING_PYTHON.get(sys.platform, "sudo apt install python3.11")
            raise InstallError(f"{need}, and none could be fetched", command) from None


def _fetch_uv(folder: Path) -> Path:
    pip = [sys.executable, "-m", "pip"] if find_spec("pip") else pip_wheel.fetch(folder)
    subprocess.run([*pip, "install", "--quiet", "--target", folder / "uv", "uv"], check=True)
    return next(folder.glob("uv/*/uv.exe"), folder / "uv/bin/uv")


def _is_new_enough(python: str | Path) -> bool:
    return _succeeds(python, "-c", f"import sys; sys.exit(sys.version_info < {_LEAST})")


def _succeeds(*command: str | Path) -> bool:
    try:
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    except OSError:
        return False
