"""Where replicas may run: on a GPU each, or on equal shares of the CPU's cores."""

from __future__ import annotations

from dataclasses import dataclass

from mag.errors import MagError
from mag.hardware import Sensors, sysfs
from mag.hardware.core_shares import core_shares
from mag.kernels.backends import select


@dataclass(frozen=True)
class ReplicaPlace:
    """The hardware of one replica."""

    device: str  # as `--device` has it
    label: str  # as the status and `mag limit` have it
    cpus: frozenset[int] = frozenset()  # that it is pinned to; none: it is not

    def free_bytes(self) -> int | None:
        """Of a GPU, by its driver. `None` where that does not tell, and on the CPU."""
        machine = None if select.on_host(self.device) else select.machine_for(self.device)
        if machine is None or (gpu := machine.gpu_of(self.device)) is None:
            return None
        reading = Sensors(sysfs.ROOT, gpus=machine.gpus).sample().gpus[gpu.index]
        used, total = reading.memory_used_bytes, reading.memory_total_bytes
        return None if used is None or total is None else total - used


def find_places(device: str, count: int | None) -> list[ReplicaPlace]:
    """For `--device` and `--replicas`; the server's own first. Empty for a single engine."""
    if count == 1 or (count is None and device != "auto"):
        return []
    devices = select.usable_devices() if device == "auto" else [device]
    if count is None:
        return [ReplicaPlace(each, each) for each in devices] if len(devices) > 1 else []
    if devices == [select.HOST]:
        shares = core_shares(count)
        if not shares:
            raise MagError(
                f"{count} replicas need a core each, and mag may use fewer: lower --replicas"
            )
        labels = select.labelled([select.HOST] * count)
        return [ReplicaPlace(select.HOST, *each) for each in zip(labels, shares, strict=True)]
    if device != "auto":
        raise MagError(f"--replicas {count} needs --device auto or cpu, not {device}")
    if count > len(devices):
        have = f"this machine has {len(devices)} that mag can use"
        raise MagError(f"{count} replicas need a GPU each, and {have}: lower --replicas")
    return [ReplicaPlace(each, each) for each in devices[:count]]
