"""A made-up machine whose GPUs are on the bus, in NVML, in ROCm's list and in Vulkan's."""

from functools import partial

from mag import hardware
from mag.hardware import nvml, sysfs, torch_builds
from mag.hardware.amdgpu import AmdGpus
from mag.hardware.nvml import Nvml
from mag.kernels.backends.vulkan import spec
from tests.support.machines import GIB, FakeNvml, card, pretend_torch, server_tree, write_tree

_DESCRIBE = hardware.describe


class FakeAdapter:
    """What the spec reads of an `Adapter`, whose module needs the Vulkan loader."""

    def __init__(self, name, address, kind="discrete", gib=16, obstacle="", fragment=True):
        self.name, self.pci_address, self.kind, self.obstacle = name, address, kind, obstacle
        self.memory_bytes, self.unified, self.fragment = gib * GIB, kind != "discrete", fragment
        self.driver = "Mesa 26.2"


LAVAPIPE = FakeAdapter("llvmpipe", None, "software", 256)


class Rig:
    """Starts with a CPU build of torch, Debian, 256 GiB, and lavapipe as its only device."""

    def __init__(self, root, monkeypatch):
        self.root, self.patch = server_tree(root, 1, 1), monkeypatch
        self.adapters, self.nvidia_cards, self.enumerations, self._nodes = [LAVAPIPE], [], 0, 0
        for name in ("CUDA", "HIP", "ROCR"):
            monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("HSA_OVERRIDE_GFX_VERSION", raising=False)
        monkeypatch.setattr(sysfs, "ROOT", root)
        monkeypatch.setattr(hardware, "apple_silicon", lambda: False)
        monkeypatch.setattr(hardware, "describe", lambda: _DESCRIBE(root, self._system_nvml()))
        for module in (nvml, torch_builds):
            monkeypatch.setattr(module, "nvidia_nvml", self._nvidia_nvml)
        command = partial(torch_builds.command_for_a_gpu, root)
        monkeypatch.setattr(torch_builds, "command_for_a_gpu", command)
        for module in ("hardware.sensors", "hardware.gauge", "library.device"):
            monkeypatch.setattr(f"mag.{module}.system_nvml", self._system_nvml)
        monkeypatch.setattr("mag.library.device.memory_limit", lambda: hardware.memory_limit(root))
        monkeypatch.setattr(spec, "_adapters", self._enumerate)
        monkeypatch.setattr(spec, "find_spec", lambda name: True)
        monkeypatch.setattr(spec, "_system_names", lambda: ["debian"])
        self.torch()

    def torch(self, **build):
        pretend_torch(self.patch, **build)

    def on_bus(self, vendor, address, files=(), behind=""):
        folder = self.root / "sys/devices/pci0000:00" / behind / address
        node, self._nodes = f"renderD{128 + self._nodes}", self._nodes + 1
        facts = {"vendor": vendor, "class": "0x030000", f"drm/{node}/dev": "226"}
        write_tree(folder, facts | dict(files))
        write_tree(self.root, {f"dev/dri/{node}": ""})
        for link in (f"sys/bus/pci/devices/{address}", f"sys/class/drm/{node}/device"):
            (self.root / link).parent.mkdir(parents=True, exist_ok=True)
            (self.root / link).symlink_to(folder)
        return folder

    def offer(self, name, address, **changes):
        self.adapters.insert(len(self.adapters) - 1, FakeAdapter(name, address, **changes))

    def nvidia(self, chip, offered=True, **changes):
        number = len(self.nvidia_cards)
        address = f"0000:{number}b:00.0"
        self.on_bus("0x10de", address)
        self.nvidia_cards.append(card(number, CudaComputeCapability=chip, **changes))
        if offered:
            self.offer("NVIDIA GeForce RTX 5090", address, gib=32)

    def amd(self, version, address="0000:c3:00.0", vram=24, gtt=16, files=()):
        node = f"sys/class/kfd/kfd/topology/nodes/{self._nodes}/properties"
        facts = f"gfx_target_version {version}\ndrm_render_minor {128 + self._nodes}"
        write_tree(self.root, {node: facts, "dev/kfd": ""} if version else {})
        sizes = {"vram_total": int(vram * GIB), "vram_used": GIB // 4, "gtt_total": gtt * GIB}
        memory = {f"mem_info_{name}": size for name, size in sizes.items()}
        return self.on_bus("0x1002", address, memory | dict(files))

    def _enumerate(self):
        self.enumerations += 1
        return tuple(self.adapters)

    def _nvidia_nvml(self):
        return Nvml(FakeNvml(*self.nvidia_cards, driver=bool(self.nvidia_cards)))

    def _system_nvml(self):
        return self._nvidia_nvml() if self.nvidia_cards else Nvml(AmdGpus(self.root))
