"""Which of PyTorch's builds fits this machine. Run as a module, it prints the build's name."""

from importlib import metadata
from pathlib import Path

from mag.hardware.amdgpu import AmdGpus
from mag.hardware.gpu import describe_gpus
from mag.hardware.nvml import Nvml, nvidia_nvml
from mag.hardware.sysfs import ROOT
from mag.hardware.usable import TorchBuild, installed_torch, nvidia_obstacle, unknown_to_rocm
from mag.system.packages import install_command

# By their names in PyTorch's index, for the release in constraints.txt. The first is the usual one.
_CUDA = {"cu130": (13, 0), "cu126": (12, 6), "cu129": (12, 9)}
_ROCM = "rocm7.2"
_INDEX = "https://download.pytorch.org/whl"


def fitting_build(nvidia: Nvml, root: Path = ROOT) -> str:
    """The one that can use the most NVIDIA cards; else ROCm's, if it knows a card; else `cpu`."""
    driver = nvidia.ask("SystemGetCudaDriverVersion_v2")
    chips = [gpu.capability for gpu in describe_gpus(nvidia, root)]
    usable = {
        name: sum(not nvidia_obstacle(chip, driver, TorchBuild(cuda)) for chip in chips)
        for name, cuda in _CUDA.items()
    }
    if any(usable.values()):
        return max(usable, key=usable.__getitem__)
    targets = (gpu.capability for gpu in describe_gpus(Nvml(AmdGpus(root)), root))
    return _ROCM if any(gfx and not unknown_to_rocm(gfx[3:]) for gfx in targets) else "cpu"


def command_for_a_gpu(root: Path = ROOT, *, cuda_only: bool = False) -> str | None:
    """Where torch can use no GPU: what installs a build that fits one, if the build is at fault."""
    build = fitting_build(nvidia_nvml(), root)
    if build == "cpu" or (build == _ROCM and (cuda_only or installed_torch().rocm)):
        return None
    release = metadata.version("torch").partition("+")[0]
    return install_command(f"torch=={release}+{build}", "--index-url", f"{_INDEX}/{build}")


if __name__ == "__main__":
    print(fitting_build(nvidia_nvml()))
