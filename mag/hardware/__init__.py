"""Devices, topology and sensors. Nothing here imports torch or changes a setting of a device."""

from mag.hardware.cpu import Cpu, vector_units
from mag.hardware.disk import Disk, describe_disk
from mag.hardware.gpu import Gpu, number_gpus_by_bus, usable_gpus
from mag.hardware.limits import available_memory, memory_limit, usable_threads
from mag.hardware.machine import Machine, describe
from mag.hardware.monitor import Monitor
from mag.hardware.offered import OfferedCard, with_cards
from mag.hardware.passed_over import PassedOver
from mag.hardware.pci import PciGpu
from mag.hardware.sensors import Reading, Readings, Sensors
from mag.hardware.usable import Obstacle
from mag.system.host import apple_silicon

__all__ = [
    "Cpu",
    "Disk",
    "Gpu",
    "Machine",
    "Monitor",
    "Obstacle",
    "OfferedCard",
    "PassedOver",
    "PciGpu",
    "Reading",
    "Readings",
    "Sensors",
    "apple_silicon",
    "available_memory",
    "describe",
    "describe_disk",
    "memory_limit",
    "number_gpus_by_bus",
    "usable_gpus",
    "usable_threads",
    "vector_units",
    "with_cards",
]
