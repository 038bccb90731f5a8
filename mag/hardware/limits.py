"""How much of the host this process may use: the least of hardware, affinity and cgroups."""

from pathlib import Path

import psutil

from mag.hardware import sysfs
from mag.hardware.sysfs import ROOT
from mag.system.host import allowed_cpus

_MEMORY_FILES = (  # limit, use, and the prefix of the counters that include child groups
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def _cgroups(root: Path, controller: str) -> list[Path]:
    """This process's groups and their ancestors, any of which may set a limit (v1 and v2)."""
    base = root / "sys/fs/cgroup"
    folders = []
    for line in (sysfs.text(root / "proc/self/cgroup") or "0::/").splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = base / controller if controllers else base
            group = Path(name.lstrip("/"))
            folders += [mount / part for part in (group, *group.parents)]
    return folders


def cpu_quota(root: Path = ROOT) -> float | None:
    """CPU time allowed per unit of wall time, or `None` without a quota."""
    quotas = []
    for group in _cgroups(root, "cpu"):
        quota, _, period = (sysfs.text(group / "cpu.max") or "").partition(" ")
        quota = quota or sysfs.text(group / "cpu.cfs_quota_us") or ""
        period = period or sysfs.text(group / "cpu.cfs_period_us") or ""
        if quota.isdecimal() and period.isdecimal() and int(period):
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def usable_threads(root: Path = ROOT, allowed: frozenset[int] | None = None) -> int:
    """Compute threads worth running: one a physical core, within affinity and quota."""
    allowed = allowed or allowed_cpus()
    folder = root / "sys/devices/system/cpu"
    cores = {sysfs.cpu_list(folder / f"cpu{n}/topology/thread_siblings_list") for n in allowed}
    count = len(cores) if all(cores) else min(len(allowed), psutil.cpu_count(False) or len(allowed))
    quota = cpu_quota(root)
    # Rounded down: threads that wait for each other stall together once the quota is spent.
    return max(1, count if quota is None else min(count, int(quota)))


def host_memory(root: Path = ROOT) -> tuple[int, int]:
    """The whole machine's total and available bytes, whatever the cgroup allows."""
    info = sysfs.counters(root / "proc/meminfo")
    if "MemTotal" in info and "MemAvailable" in info:
        return info["MemTotal"], info["MemAvailable"]
    memory = psutil.virtual_memory()
    return memory.total, memory.available


def memory_limit(root: Path = ROOT) -> int:
    """Bytes of host RAM that this process can ever have."""
    limits = (
        sysfs.integer(group / name)
        for group in _cgroups(root, "memory")
        for name, _, _ in _MEMORY_FILES
    )
    return min([host_memory(root)[0], *(limit for limit in limits if limit is not None)])


def available_memory(root: Path = ROOT) -> int:
    """Bytes of host RAM that can be taken now. Page cache is reclaimable, so it counts as free."""
    total, available = host_memory(root)
    for group in _cgroups(root, "memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            limit = sysfs.integer(group / limit_file)
            if limit is None or limit >= total:
                continue
            stat = sysfs.counters(group / "memory.stat")
            cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
            taken = max(0, (sysfs.integer(group / use_file) or 0) - cache)
            available = min(available, limit - taken)
    return max(0, available)
