"""The build of torch that each simulated machine gets, and the command that `mag doctor` gives."""

import pytest

from mag import hardware
from mag.cli import doctor
from mag.hardware import torch_builds
from mag.hardware.nvml import Nvml
from tests.hardware.test_usable import root, with_amd  # noqa: F401
from tests.support.machines import FakeNvml, card, pretend_torch

ADA, BLACKWELL, PASCAL = (8, 9), (12, 0), (6, 1)


def nvidia(driver, *chips):
    cards = (card(n, CudaComputeCapability=chip) for n, chip in enumerate(chips))
    return Nvml(FakeNvml(*cards, cuda=driver, driver=bool(chips)))


@pytest.mark.parametrize(
    ("driver", "chips", "amd", "build"),
    [
        (0, [], [], "cpu"),
        (13000, [ADA], [], "cu130"),
        (13020, [BLACKWELL], [], "cu130"),
        (12020, [ADA], [], "cu126"),
        (12080, [BLACKWELL], [], "cu129"),
        (12080, [ADA, BLACKWELL], [], "cu129"),
        (11080, [ADA], [], "cpu"),
        (13000, [PASCAL], [], "cpu"),
        (0, [], [110000], "rocm7.2"),
        (0, [], [90012], "cpu"),  # built-in graphics that ROCm has no code for
        (13000, [ADA], [110003], "cu130"),
        (13000, [PASCAL], [110501], "rocm7.2"),
    ],
)
def test_the_build_fits_the_driver_and_the_chips(root, driver, chips, amd, build):  # noqa: F811
    with_amd(root, *amd, access=False)  # which is mended without another install
    assert torch_builds.fitting_build(nvidia(driver, *chips), root) == build


@pytest.mark.parametrize(
    ("installed", "chip", "build"),
    [({}, ADA, "cu126"), ({"cuda": (13, 0)}, BLACKWELL, "cu129"), ({}, PASCAL, None)],
)
def test_doctor_gives_the_command_for_the_right_build(root, monkeypatch, installed, chip, build):  # noqa: F811
    pretend_torch(monkeypatch, **installed)
    monkeypatch.setattr(torch_builds, "nvidia_nvml", lambda: nvidia(12080, chip))
    machine = hardware.describe(root, nvidia(12080, chip))
    mends = [it.mend for it in doctor._passed_over(machine, "auto") if it.subject == "torch"]
    ending = f"+{build} --index-url https://download.pytorch.org/whl/{build}"
    assert [mend.endswith(ending) for mend in mends] == [True] * bool(build)
