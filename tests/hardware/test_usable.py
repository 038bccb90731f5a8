"""Which GPUs mag uses, and what it says of the others."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from mag import hardware
from mag.engine import EngineOptions
from mag.engine.placement import placer
from mag.errors import MagError
from mag.hardware import usable
from mag.hardware.amdgpu import AmdGpus
from mag.hardware.nvml import Nvml
from mag.kernels.backends import select
from mag.library.device import find_device, find_surroundings
from tests.support.machines import GIB, FakeNvml, card, pretend_torch, server_tree, write_tree

CUDA, ROCM = {"cuda": (13, 0)}, {"rocm": (7, 1)}
TURING = {"CudaComputeCapability": (7, 5), "MemoryInfo": SimpleNamespace(total=48 * GIB, used=0)}
ON_THE_BUS = {
    "sys/bus/pci/devices/0000:01:00.0/vendor": "0x10de",
    "sys/bus/pci/devices/0000:01:00.0/class": "0x030000",
    "sys/bus/pci/devices/0000:01:00.1/vendor": "0x10de",  # its sound
    "sys/bus/pci/devices/0000:01:00.1/class": "0x040300",
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("HSA_OVERRIDE_GFX_VERSION", raising=False)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return server_tree(tmp_path, 1, 1)


def with_amd(root, *versions, access=True):
    for n, version in enumerate(versions):
        facts = f"gfx_target_version {version}\ndrm_render_minor {128 + n}"
        write_tree(root, {f"sys/class/kfd/kfd/topology/nodes/{n}/properties": facts})
    return write_tree(root, {"dev/kfd": ""} if access else {})


def verdict(root, library):
    machine = hardware.describe(root, Nvml(library))
    used = [gpu.index for gpu in hardware.usable_gpus(machine.gpus)]
    return used, " | ".join(map(str, machine.passed_over))


def test_torchs_build_is_read_rightly():
    found = usable.installed_torch()
    for own, text in ((found.cuda, torch.version.cuda), (found.rocm, torch.version.hip)):
        assert own == (text and tuple(map(int, text.split(".")[:2])))


@pytest.mark.parametrize(
    ("source", "build"),
    [
        ("cuda: Optional[str] = '13.0'\nhip: Optional[str] = None", CUDA),
        ("cuda: Optional[str] = None\nhip: Optional[str] = '7.1.25424'\nrocm = '7.2'", ROCM),
    ],
)
def test_gpu_builds_are_known_without_an_import(tmp_path, monkeypatch, source, build):
    write_tree(tmp_path, {"torch/__init__.py": "raise SystemExit", "torch/version.py": source})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    assert usable.installed_torch.__wrapped__() == usable.TorchBuild(**build)


@pytest.mark.parametrize(
    ("build", "driver", "changes", "said"),
    [
        (CUDA, 13000, {}, ""),
        (CUDA, 13000, {"CudaComputeCapability": (8, 0)}, ""),
        ({"cuda": (12, 8)}, 12020, {}, ""),
        ({"cuda": (12, 8)}, 13010, {}, ""),
        (CUDA, None, {"CudaComputeCapability": None}, ""),
        (CUDA, 12080, {}, "runs only 12.8: update the NVIDIA driver to 580 or later"),
        ({"cuda": (12, 6)}, 13000, {}, "older than sm_120: install a build of torch for CUDA 12.8"),
        (CUDA, 13000, TURING, "sm_75 is older than Ampere"),
        ({}, 13000, {}, "built for the CPU: install a CUDA build"),
        (ROCM, 13000, {}, "built for ROCm: install a CUDA build"),
    ],
)
def test_an_nvidia_card(root, monkeypatch, build, driver, changes, said):
    pretend_torch(monkeypatch, **build)
    used, words = verdict(root, FakeNvml(card(0, **changes), cuda=driver))
    assert used == ([] if said else [0]) and said in words and bool(words) == bool(said)


@pytest.mark.parametrize(
    ("build", "version", "override", "said"),
    [
        (ROCM, 90010, "", ""),
        (ROCM, 110501, "", ""),
        (ROCM, 120001, "", ""),
        (ROCM, 100301, "10.3.0", ""),
        (ROCM, 100301, "", "no code for gfx1031: try HSA_OVERRIDE_GFX_VERSION=10.3.0"),
        (ROCM, 100306, "11.0.0", "no code for gfx1036"),
        (ROCM, 90012, "", "no code for gfx90c"),
        (CUDA, 110000, "", "built for CUDA: install a ROCm build"),
    ],
)
def test_an_amd_card(root, monkeypatch, build, version, override, said):
    pretend_torch(monkeypatch, **build)
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", override)
    used, words = verdict(root, AmdGpus(with_amd(root, version)))
    assert used == ([] if said else [0]) and said in words and bool(words) == bool(said)


def test_an_amd_card_needs_its_device_file(root, monkeypatch):
    pretend_torch(monkeypatch, **ROCM)
    used, words = verdict(root, AmdGpus(with_amd(root, 110000, access=False)))
    assert not used and "join the render group" in words


def test_the_other_vendors_card_is_named_but_not_its_built_in_graphics(root, monkeypatch):
    pretend_torch(monkeypatch, **CUDA)
    memory = "sys/class/drm/renderD129/device/mem_info_vram"
    write_tree(root, {f"{memory}_total": 24 * GIB, f"{memory}_used": 0})
    used, words = verdict(with_amd(root, 100306, 110000), FakeNvml(card(0)))
    assert used == [0] and "gfx1100 is not used" in words and "gfx1036" not in words


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ([], "driver is not loaded"),
        (["sys/module/nvidia/version"], "--gpus all"),
        (["sys/module/nvidia/version", "dev/nvidiactl"], "driver does not answer"),
    ],
)
def test_a_card_that_its_driver_does_not_show_is_named(root, monkeypatch, files, said):
    pretend_torch(monkeypatch, **CUDA)
    write_tree(root, ON_THE_BUS | dict.fromkeys(files, ""))
    _, words = verdict(root, AmdGpus(root))
    assert words.startswith("the NVIDIA GPU is not used") and said in words
    assert verdict(root, FakeNvml(card(0))) == ([0], "")


def test_a_variable_is_named_only_if_it_hides_every_card(root, monkeypatch):
    pretend_torch(monkeypatch, **CUDA)
    cards = FakeNvml(card(0), card(1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert verdict(root, cards) == ([0], "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert "2 NVIDIA GPUs is not used, since CUDA_VISIBLE_DEVICES='2'" in verdict(root, cards)[1]


def test_hips_variable_comes_before_cudas(root, monkeypatch):
    pretend_torch(monkeypatch, **ROCM)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert verdict(root, AmdGpus(with_amd(root, 100306, 110000))) == ([0], "")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "5")
    assert "HIP_VISIBLE_DEVICES='5'" in verdict(root, AmdGpus(root))[1]


@pytest.fixture
def mixed(root, monkeypatch):
    """The larger card, which comes first, is too old."""
    pretend_torch(monkeypatch, **CUDA)
    nvml = Nvml(FakeNvml(card(0, **TURING), card(1)))
    machine = hardware.describe(root, nvml)
    monkeypatch.setattr(hardware, "describe", lambda **_: machine)
    monkeypatch.setattr(hardware, "apple_silicon", lambda: False)
    return nvml


def test_auto_the_placer_and_recommendations_take_the_same_card(mixed, monkeypatch, caplog):
    monkeypatch.setattr(
        select, "open_backend", lambda name, _: Mock(device_name=name, unproven=False)
    )
    assert placer.Placer(EngineOptions(device="auto"), "auto").home.device_name == "cuda:1"
    assert "(cuda:0) is not used" in caplog.text
    assert select.default_device() == find_device("auto", None, mixed).id == "cuda:1"
    assert find_surroundings("auto", None, None, mixed).gpus == ()


def test_a_card_that_is_asked_for_is_refused_with_its_reason(mixed):
    for ask in (select.open_backend, lambda name: find_device(name, None, mixed)):
        with pytest.raises(MagError, match="sm_75 is older than Ampere"):
            ask("cuda:0")


def test_auto_does_not_take_the_cpu_when_cuda_fails_to_start(mixed, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(MagError, match=r"torch cannot start .* \(cuda:1\)"):
        select.open_backend("auto")


@pytest.mark.gpu
def test_the_real_card_is_usable():
    assert hardware.usable_gpus(hardware.describe().gpus)
    assert select.default_device().startswith("cuda")
