"""Divides the cores that this process may use between several."""

from pathlib import Path

from mag.hardware import sysfs
from mag.hardware.limits import usable_threads
from mag.hardware.sysfs import ROOT
from mag.system.host import allowed_cpus


def core_shares(
    count: int, root: Path = ROOT, allowed: frozenset[int] | None = None
) -> list[frozenset[int]]:
    """The CPUs of `count` equal shares, or none if there are fewer cores.

    A core's hardware threads stay together, and so do neighbouring cores, which share caches.
    """
    allowed = allowed or allowed_cpus()
    folder, usable = root / "sys/devices/system/cpu", usable_threads(root, allowed)
    siblings = (sysfs.cpu_list(folder / f"cpu{n}/topology/thread_siblings_list") for n in allowed)
    cores = sorted({allowed.intersection(each) for each in siblings}, key=sorted)
    if not all(cores):  # the topology is unknown, and Windows numbers siblings in a row
        cpus, width = sorted(allowed), max(1, len(allowed) // usable)
        cores = [frozenset(cpus[at : at + width]) for at in range(0, len(cpus), width)]
    size = usable // count
    starts = range(0, size * count, size) if size else ()
    return [frozenset[int]().union(*cores[at : at + size]) for at in starts]
