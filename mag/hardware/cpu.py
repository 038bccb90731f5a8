"""The processor: its vector units, sockets, caches and NUMA nodes."""

import platform
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

from mag.hardware import limits, sysfs
from mag.hardware.sysfs import ROOT
from mag.system import host

_AVX512 = {"avx512f", "avx512bw", "avx512vl", "avx512dq"}
_UNITS = {  # each unit and the /proc/cpuinfo flags that it needs, widest first
    "amx": {"amx_tile", "amx_int8"},
    "avx512_bf16": _AVX512 | {"avx512_bf16"},
    "avx512_vnni": _AVX512 | {"avx512_vnni"},
    "avx512": _AVX512,
    "avx_vnni": {"avx2", "avx_vnni"},
    "avx2": {"avx2", "fma", "f16c"},
    "sve": {"sve"},
    "i8mm": {"asimd", "i8mm"},
    "dotprod": {"asimd", "asimddp"},
    "neon": {"asimd"},
}


@dataclass(frozen=True)
class Cache:
    """One kind of CPU cache."""

    name: str  # L1d, L1i, L2, L3
    size_bytes: int  # of one instance
    count: int


@dataclass(frozen=True)
class Socket:
    """One processor package."""

    index: int
    cores: int
    threads: int
    caches: tuple[Cache, ...]


@dataclass(frozen=True)
class NumaNode:
    """A NUMA node: its CPUs and its RAM."""

    index: int
    cpus: str  # as the kernel lists them: 0-15,32-47
    memory_bytes: int | None


@dataclass(frozen=True)
class Cpu:
    """The machine's processors, and how much of them mag may use."""

    name: str
    architecture: str
    vector_units: tuple[str, ...]
    usable_threads: int
    quota: float | None  # the cgroup's, in CPUs
    sockets: tuple[Socket, ...]
    numa_nodes: tuple[NumaNode, ...]

    @property
    def title(self) -> str:
        """Stored benchmarks name their device so, and `mag models` finds them by it."""
        return f"{self.name}, {self.usable_threads} threads"


def _cpuinfo(root: Path, *keys: str) -> list[str]:
    lines = (line.partition(":") for line in (sysfs.text(root / "proc/cpuinfo") or "").splitlines())
    return [value.strip() for key, _, value in lines if key.strip() in keys]


def vector_units(root: Path = ROOT) -> tuple[str, ...]:
    """The units that every core has, widest first.

    x86: amx, avx512_bf16, avx512_vnni, avx512, avx_vnni, avx2. Arm: sve, i8mm, dotprod, neon.
    """
    cores = [set(flags.split()) for flags in _cpuinfo(root, "flags", "Features")]
    flags = set.intersection(*cores) if cores else host.cpu_flags()
    return tuple(unit for unit, needed in _UNITS.items() if needed <= flags)


def _caches(cpus: list[Path]) -> tuple[Cache, ...]:
    instances = set()
    for index in (index for cpu in cpus for index in cpu.glob("cache/index*")):
        level, size = sysfs.integer(index / "level"), sysfs.text(index / "size") or ""
        scale = {"K": 1 << 10, "M": 1 << 20}.get(size[-1:])
        if level and scale and size[:-1].isdecimal():
            kind = {"Data": "d", "Instruction": "i"}.get(sysfs.text(index / "type") or "", "")
            sharers = sysfs.cpu_list(index / "shared_cpu_list")
            instances.add((f"L{level}{kind}", int(size[:-1]) * scale, sharers))
    counts = Counter((name, size) for name, size, _ in instances)
    return tuple(Cache(name, size, count) for (name, size), count in sorted(counts.items()))


def _sockets(root: Path) -> tuple[Socket, ...]:
    packages: dict[int, list[Path]] = {}
    for cpu in sysfs.numbered(root / "sys/devices/system/cpu", "cpu").values():
        package = sysfs.integer(cpu / "topology/physical_package_id")
        if package is not None:  # an offline CPU has no topology
            packages.setdefault(package, []).append(cpu)
    if not packages:
        threads = psutil.cpu_count() or 1
        return (Socket(0, psutil.cpu_count(logical=False) or threads, threads, ()),)
    sockets = []
    for index, (_, cpus) in enumerate(sorted(packages.items())):
        cores = {sysfs.text(cpu / "topology/thread_siblings_list") or cpu.name for cpu in cpus}
        sockets.append(Socket(index, len(cores), len(cpus), _caches(cpus)))
    return tuple(sockets)


def describe_cpu(root: Path = ROOT, allowed: frozenset[int] | None = None) -> Cpu:
    nodes = tuple(
        NumaNode(
            index,
            sysfs.text(node / "cpulist") or "",
            sysfs.counters(node / "meminfo").get("MemTotal"),
        )
        for index, node in sysfs.numbered(root / "sys/devices/system/node", "node").items()
    )
    names = _cpuinfo(root, "model name", "Model", "Hardware")
    return Cpu(
        name=" ".join((names[0] if names else host.cpu_name()).split()),
        architecture=platform.machine(),
        vector_units=vector_units(root),
        usable_threads=limits.usable_threads(root, allowed),
        quota=limits.cpu_quota(root),
        sockets=_sockets(root),
        numa_nodes=nodes,
    )
