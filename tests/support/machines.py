"""Made-up machines: /proc and /sys as a folder, and a library that answers as NVML does."""

from pathlib import Path
from types import SimpleNamespace

from mag.hardware import passed_over, usable

GIB = 1 << 30


def pretend_torch(monkeypatch, **versions: tuple[int, int]) -> None:
    for module in (usable, passed_over):
        monkeypatch.setattr(module, "installed_torch", lambda: usable.TorchBuild(**versions))


def write_tree(root: Path, files: dict[str, object]) -> Path:
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def server_tree(root: Path, sockets: int = 2, cores: int = 16) -> Path:
    """Two threads a core, numbered as Linux does, a NUMA node a socket, and 256 GiB."""
    count = sockets * cores
    files = {
        "proc/meminfo": f"MemTotal: {256 << 20} kB\nMemAvailable: {200 << 20} kB",
        "proc/cpuinfo": "model name\t: Example  CPU 9000\nflags\t\t: sse2 avx2 fma f16c",
        "proc/self/cgroup": "0::/",
    }
    for cpu in range(2 * count):
        core, folder = cpu % count, f"sys/devices/system/cpu/cpu{cpu}"
        socket, siblings = core // cores, f"{core},{core + count}"
        first = socket * cores
        package = f"{first}-{first + cores - 1},{first + count}-{first + count + cores - 1}"
        files[f"{folder}/topology/physical_package_id"] = socket
        files[f"{folder}/topology/thread_siblings_list"] = siblings
        caches = [(1, "Data", "48K", siblings), (3, "Unified", "32768K", package)]
        for n, cache in enumerate(caches):
            for name, value in zip(
                ("level", "type", "size", "shared_cpu_list"), cache, strict=True
            ):
                files[f"{folder}/cache/index{n}/{name}"] = value
        node = f"sys/devices/system/node/node{socket}"
        files[f"{node}/cpulist"] = package
        files[f"{node}/meminfo"] = f"Node {socket} MemTotal: {(256 << 20) // sockets} kB"
    return write_tree(root, files)


def card(number: int, **changes: object) -> dict[str, object]:
    """Answers by the name of the query, less `nvmlDeviceGet`. `None` means not supported."""
    return {
        "Name": "NVIDIA GeForce RTX 5090",
        "UUID": f"GPU-{number}{number}aa",
        "PciInfo": SimpleNamespace(busId=f"00000000:{number}B:00.0"),
        "CudaComputeCapability": (12, 0),
        "MemoryInfo": SimpleNamespace(total=32 * GIB, used=(number + 1) * GIB),
        "UtilizationRates": SimpleNamespace(gpu=79),
        "Temperature": lambda sensor: 74,
        "PowerUsage": 412_000,
        "EnforcedPowerLimit": 575_000,
        "MaxPcieLinkGeneration": 5,
        "MaxPcieLinkWidth": 16,
    } | changes


class FakeNvml:
    class NVMLError(Exception):
        pass

    def __init__(self, *cards: dict[str, object], driver: bool = True, cuda: int = 13010):
        self.cards, self.driver, self.cuda = cards, driver, cuda

    def nvmlInit(self):
        if not self.driver:
            raise self.NVMLError("driver not loaded")

    def nvmlSystemGetDriverVersion(self):
        return b"590.44"

    def nvmlSystemGetCudaDriverVersion_v2(self):
        return self.cuda

    def nvmlDeviceGetCount(self):
        return len(self.cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self.cards[index]

    def __getattr__(self, name):
        def query(handle, *arguments):
            answer = handle.get(name.removeprefix("nvmlDeviceGet"))
            answer = answer(*arguments) if callable(answer) else answer
            if answer is None:
                raise self.NVMLError("not supported")
            return answer

        return query
