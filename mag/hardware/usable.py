"""Whether mag can run on a GPU, and if not, why. torch is read about, and never imported."""

import functools
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mag.hardware import sysfs
from mag.hardware.sysfs import ROOT

_AMPERE, _BLACKWELL = 80, 100
_BLACKWELL_CUDA = (12, 8)
_LEAST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
# What both torch's ROCm builds and Triton have code for. Later generations are let through.
_GFX = {"908", "90a", "942", "950", "1030", "1100", "1101", "1102", "1103", "1150", "1151"}
_LATER_GFX = 0x1200
_NEAREST_GFX = {"103": "10.3.0", "115": "11.5.1"}  # whose code a generation's other chips can run
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
USE_CPU = "use another GPU, or --device cpu"
RENDER_GROUP = "join the render group and log in again"


@dataclass(frozen=True)
class Obstacle:
    """Why mag cannot use a GPU."""

    reason: str
    fix: str
    broken_setup: bool = True  # and neither the card's own limit nor the user's choice


@dataclass(frozen=True)
class TorchBuild:
    """The versions of CUDA and ROCm that torch was built for. A CPU build has neither."""

    cuda: tuple[int, int] | None = None
    rocm: tuple[int, int] | None = None

    def lacks(self, kit: str) -> Obstacle | None:
        """`kit` is CUDA or ROCm."""
        own = "ROCm" if self.rocm else "CUDA" if self.cuda else "the CPU"
        if own == kit:
            return None
        return Obstacle(f"torch is built for {own}", f"install a {kit} build of torch")


@functools.cache
def installed_torch() -> TorchBuild:
    spec = find_spec("torch")
    source = spec and spec.origin and sysfs.text(Path(spec.origin).with_name("version.py"))
    lines = re.findall(r"^(cuda|hip)\b.*= *['\"](\d+)\.(\d+)", source or "", re.MULTILINE)
    found = {kit: (int(major), int(minor)) for kit, major, minor in lines}
    return TorchBuild(found.get("cuda"), found.get("hip"))


def obstacle(capability: str | None, driver_cuda: int | None, root: Path = ROOT) -> Obstacle | None:
    """What keeps mag from a visible GPU. Everything that chooses or recommends one goes by this.

    `capability` is as `sm_90` or `gfx942`. `driver_cuda` is the newest CUDA that NVIDIA's driver
    runs, as 12080 for 12.8. What a card does not tell is not held against it.
    """
    torch = installed_torch()
    if capability and capability.startswith("gfx"):
        return unknown_to_rocm(capability[3:]) or torch.lacks("ROCm") or _no_access(root)
    return nvidia_obstacle(capability, driver_cuda, torch)


def nvidia_obstacle(
    capability: str | None, driver_cuda: int | None, torch: TorchBuild
) -> Obstacle | None:
    generation = int(capability[3:]) if capability else _AMPERE
    if generation < _AMPERE:
        return Obstacle(f"{capability} is older than Ampere (sm_80)", USE_CPU, broken_setup=False)
    if torch.cuda is None:
        return torch.lacks("CUDA")
    major, minor = torch.cuda
    if driver_cuda and driver_cuda // 1000 < major:  # any driver of the same major version will do
        wanted = _LEAST_DRIVER.get(major, f"one for CUDA {major}")
        return Obstacle(
            f"torch is built for CUDA {major}.{minor}, and the driver runs only "
            f"{driver_cuda // 1000}.{driver_cuda % 1000 // 10}",
            f"update the NVIDIA driver to {wanted} or later, "
            f"or install a build of torch for CUDA {driver_cuda // 1000}",
        )
    if generation >= _BLACKWELL and torch.cuda < _BLACKWELL_CUDA:
        return Obstacle(
            f"torch is built for CUDA {major}.{minor}, which is older than {capability}",
            "install a build of torch for CUDA 12.8 or later",
        )
    return None


def torch_would_do_better(capability: str) -> bool:
    """Whether mag's fastest kernels for this chip are those that need torch's build for it."""
    return capability.startswith("sm_") and int(capability[3:]) >= _AMPERE


def unknown_to_rocm(gfx: str) -> Obstacle | None:
    if gfx in _GFX or int(gfx, 16) >= _LATER_GFX:
        return None
    nearest = _NEAREST_GFX.get(gfx[:-1])
    if os.environ.get(_OVERRIDE, "").startswith(f"{gfx[:-2]}."):  # to one of its own generation
        return None
    fix = f"try {_OVERRIDE}={nearest} with a ROCm build of torch, or use --device cpu"
    return Obstacle(f"torch has no code for gfx{gfx}", fix if nearest else USE_CPU, False)


def _no_access(root: Path) -> Obstacle | None:
    if os.access(root / "dev/kfd", os.R_OK | os.W_OK):
        return None
    fix = f"{RENDER_GROUP}, or give the container /dev/kfd and /dev/dri"
    return Obstacle("this account cannot open /dev/kfd", fix)
