"""Installs torch and then mag, with this environment's pip."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

from bootstrap import CLONE, COMMAND, InstallError, sources

PYTORCH = "https://download.pytorch.org/whl"
_FOLLOW_TORCH = ("torch", "triton", "cuda-bindings")  # whose releases depend on torch's build
_PYPI_BUILD = "cu130" if sys.platform == "linux" else "cpu"  # of the release in constraints.txt


def install(build: str | None, torch_index: str | None, *, dev: bool) -> None:
    """A torch of the right release stays, unless `build` or `torch_index` is given."""
    print("Installing mag into .venv; the first time takes a few minutes.", flush=True)
    if build or torch_index or _installed_torch().partition("+")[0] != _torch_release():
        install_torch(_fitting_build() if build in (None, "auto") else build, torch_index)
    extras = ["dev"] * dev + ["zig"] * (not _has_compiler())
    _require("--editable", f"{CLONE}[{','.join(extras)}]" if extras else str(CLONE))


def install_torch(build: str, index: str | None) -> None:
    """From the user's own sources if they have it. PyTorch's index never stands in for those."""
    release = _torch_release()
    exact = f"{release}+{build}"
    if build == "any" or _installed_torch() == exact:
        return
    print(f"Installing torch {release}, built for {build}.", flush=True)
    if index is None and exact in _offered_torches():
        return _require(f"torch=={exact}", quiet=False)
    if index is None and build == _PYPI_BUILD:
        return _require(f"torch==={release}", quiet=False)  # `==` would take any other build too
    if index is None and sources.main_index() != sources.PYPI:
        raise InstallError(
            f"your package index has no torch {exact}. PyTorch's has it, and `--torch any` "
            "takes whichever build yours has",
            f"{COMMAND} --torch {build} --torch-index {PYTORCH}",
        )
    url = f"{(index or PYTORCH).rstrip('/')}/{build}"
    if not _pip_install(f"torch=={exact}", "--index-url", url, quiet=False):
        raise InstallError(
            f"torch {exact} could not be had from PyTorch's index. `--torch-index` names a "
            f"mirror, or you can take PyPI's build, which is for {_PYPI_BUILD}",
            f"{COMMAND} --torch any",
        )


def unused_gpus() -> list[str]:
    """What the installed mag says of each GPU that needs more, such as a driver from root."""
    command = [sys.executable, "-m", "mag", "hardware", "--device", "auto", "--json"]
    done = subprocess.run(command, cwd=CLONE, capture_output=True, text=True, check=False)
    if done.returncode:  # mag will say why when it starts
        return []
    return [
        "For {name}, since {reason}: {fix}".format(name=card["name"], **card["obstacle"])
        for card in json.loads(done.stdout)["passed_over"]
    ]


def _fitting_build() -> str:
    """mag's own rules choose it, so what they import is installed first."""
    project = tomllib.loads((CLONE / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    _require(*(need for need in project["dependencies"] if not need.startswith(_FOLLOW_TORCH)))
    every_gpu = {k: v for k, v in os.environ.items() if not k.endswith("_VISIBLE_DEVICES")}
    command = [sys.executable, "-m", "mag.hardware.torch_builds"]
    return subprocess.check_output(command, cwd=CLONE, env=every_gpu, text=True).strip()


def _torch_release() -> str:
    pins = (CLONE / "constraints.txt").read_text(encoding="utf-8").split()
    return next(pin for pin in pins if pin.startswith("torch==")).removeprefix("torch==")


def _installed_torch() -> str:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return ""


def _offered_torches() -> list[str]:
    """The versions in the user's sources, with their builds."""
    command = [sys.executable, "-m", "pip", "index", "versions", "torch"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return "".join(re.findall(r"Available versions: (.*)", listing)).split(", ")


def _has_compiler() -> bool:
    return any(map(shutil.which, ("cc", "gcc", "clang")))


def _require(*arguments: str, quiet: bool = True) -> None:
    if not _pip_install(*arguments, quiet=quiet):
        raise InstallError("pip failed. What it says above must be mended first", COMMAND)


def _pip_install(*arguments: str, quiet: bool) -> bool:
    command = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
    command += ["--constraint", str(CLONE / "constraints.txt"), *["--quiet"] * quiet]
    return subprocess.call([*command, *arguments]) == 0
