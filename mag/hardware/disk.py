"""The disk that holds a folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from mag.hardware import sysfs
from mag.hardware.sysfs import ROOT
from mag.system import host


@dataclass(frozen=True)
class Disk:
    """The disk that holds a folder, and its free space."""

    folder: str
    total_bytes: int
    free_bytes: int
    filesystem: str | None = None
    device: str | None = None  # as it is mounted: /dev/nvme0n1p2, or a server's share
    model: str | None = None
    rotational: bool | None = None


def describe_disk(folder: Path, root: Path = ROOT) -> Disk | None:
    """A folder that does not exist yet counts as on its nearest parent's disk."""
    try:
        present = next(p for p in (folder, *folder.absolute().parents) if p.exists()).resolve()
        usage, numbers = shutil.disk_usage(present), host.device_numbers(present)
    except OSError:
        return None
    mounts = [line.split() for line in (sysfs.text(root / "proc/self/mounts") or "").splitlines()]
    above = [m for m in mounts if len(m) > 2 and present.is_relative_to(m[1].replace(r"\040", " "))]
    mount = max(reversed(above), key=lambda m: len(m[1]), default=None)  # the last one covers
    block = (root / "sys/dev/block" / numbers).resolve()
    if (block / "partition").exists():
        block = block.parent
    spins = sysfs.integer(block / "queue/rotational")
    return Disk(
        str(folder),
        usage.total,
        usage.free,
        filesystem=mount[2] if mount else None,
        device=mount[0] if mount else None,
        model=sysfs.text(block / "device/model"),
        rotational=None if spins is None else bool(spins),
    )
