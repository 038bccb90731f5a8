"""The machine's Vulkan devices, and what each can do. It needs no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple

from mag.kernels.backends.vulkan.driver.api import (
    NULL,
    VERSION,
    chained,
    ffi,
    instance,
    lib,
    listed,
    text,
    vk,
)

Kind = Literal["discrete", "integrated", "software"]
_KINDS: tuple[Kind, ...] = ("discrete", "integrated", "software")  # in the order of their numbers

NEEDED: Mapping[str, tuple[str, ...]] = {  # features, by the version that has them
    "": ("shaderInt16", "shaderInt64"),
    "11": ("storageBuffer16BitAccess",),
    "12": (
        "bufferDeviceAddress",
        "scalarBlockLayout",
        "shaderFloat16",
        "timelineSemaphore",
        "vulkanMemoryModel",
        "vulkanMemoryModelDeviceScope",
    ),
    "13": ("computeFullSubgroups", "shaderIntegerDotProduct", "subgroupSizeControl"),
}
MATRICES, BUDGET = "VK_KHR_cooperative_matrix", "VK_EXT_memory_budget"
_SUBGROUPS = (32, 16, 64, 8)  # that the kernels are written for, the preferred first
_LEAST_SHARED, _LEAST_THREADS = 32 << 10, 256
_WIDEST = 1 << 32  # bytes in a buffer, so that kernels may count elements in 32 bits


class Fragment(NamedTuple):
    """The size of a cooperative product of float16 into float32: [m, k] times [k, n]."""

    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Adapter:
    """A physical device."""

    name: str
    kind: Kind
    driver: str = ""
    obstacle: str = ""  # why mag cannot use it
    pci_address: str | None = None
    memory_bytes: int = 0
    subgroups: tuple[int, ...] = ()  # the sizes that a kernel may ask for, the preferred first
    sized: bool = False  # whether a kernel has to ask
    fragment: Fragment | None = None  # at the preferred size
    shared_bytes: int = 0
    push_bytes: int = 0
    buffer_bytes: int = 0  # of the largest one
    float_modes: tuple[str, ...] = ()  # the SPIR-V execution modes that it honours
    tick_seconds: float = 0.0
    extensions: frozenset[str] = frozenset()
    handle: Any = field(default=None, repr=False, compare=False)

    @property
    def unified(self) -> bool:
        return self.kind != "discrete"


@cache
def adapters() -> tuple[Adapter, ...]:
    """Numbered as `--device` does: discrete GPUs, integrated ones, and then software."""
    found = map(_describe, listed("VkPhysicalDevice", lib.vkEnumeratePhysicalDevices, instance()))
    once: dict[object, Adapter] = {}  # a card may have two drivers
    for adapter in sorted(found, key=lambda each: bool(each.obstacle)):
        once.setdefault(adapter.pci_address or object(), adapter)
    return tuple(sorted(once.values(), key=lambda a: (_KINDS.index(a.kind), a.pci_address or "")))


def heaps(handle: Any, *more: Any) -> Any:
    """Its memory types and heaps. `more` are filled in too."""
    properties = vk.VkPhysicalDeviceMemoryProperties2()
    lib.vkGetPhysicalDeviceMemoryProperties2(handle, chained(properties, *more))
    return ffi.new("VkPhysicalDeviceMemoryProperties*", properties.memoryProperties)


def _describe(handle: Any) -> Adapter:
    plain = ffi.new("VkPhysicalDeviceProperties*")
    lib.vkGetPhysicalDeviceProperties(handle, plain)
    kinds: dict[int, Kind] = {
        lib.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
        lib.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
    }
    name, kind = text(plain.deviceName), kinds.get(plain.deviceType, "integrated")
    if plain.apiVersion < VERSION:
        found = f"{plain.apiVersion >> 22}.{plain.apiVersion >> 12 & 0x3FF}"
        return Adapter(name, kind, obstacle=f"its driver has Vulkan {found}, and mag needs 1.3")

    offered = listed(
        "VkExtensionProperties", lib.vkEnumerateDeviceExtensionProperties, handle, NULL
    )
    extensions = frozenset(text(each.extensionName) for each in offered)
    of_11, of_12, of_13 = (
        getattr(vk, f"VkPhysicalDeviceVulkan{version}Properties")() for version in (11, 12, 13)
    )
    whole, bus = vk.VkPhysicalDeviceProperties2(), vk.VkPhysicalDevicePCIBusInfoPropertiesEXT()
    on_bus = "VK_EXT_pci_bus_info" in extensions
    lib.vkGetPhysicalDeviceProperties2(handle, chained(whole, of_11, of_12, of_13, *[bus] * on_bus))
    address = f"{bus.pciDomain:04x}:{bus.pciBus:02x}:{bus.pciDevice:02x}.{bus.pciFunction:x}"

    sizes = range(of_13.minSubgroupSize, of_13.maxSubgroupSize + 1)
    asked = of_13.requiredSubgroupSizeStages & lib.VK_SHADER_STAGE_COMPUTE_BIT
    chosen = asked or len(sizes) == 1
    subgroups = tuple(
        size
        for size in _SUBGROUPS
        if chosen and size in sizes and size * of_13.maxComputeWorkgroupSubgroups >= _LEAST_THREADS
    )
    if plain.vendorID == 0x8086:  # at 32, each of Intel's threads has half the registers
        subgroups = tuple(sorted(subgroups, key=lambda size: size != 16))
    fragment = _fragment(handle) if MATRICES in extensions else None
    limits = plain.limits
    modes = {
        "DenormPreserve 16": of_12.shaderDenormPreserveFloat16,
        "RoundingModeRTE 16": of_12.shaderRoundingModeRTEFloat16,
        "SignedZeroInfNanPreserve 16": of_12.shaderSignedZeroInfNanPreserveFloat16,
        "SignedZeroInfNanPreserve 32": of_12.shaderSignedZeroInfNanPreserveFloat32,
    }
    return Adapter(
        name,
        kind,
        f"{text(of_12.driverName)} {text(of_12.driverInfo)}",
        _obstacle(handle, limits, of_11, subgroups),
        address if on_bus else None,
        _memory_bytes(handle, kind),
        subgroups,
        bool(asked),
        fragment,
        limits.maxComputeSharedMemorySize,
        min(limits.maxPushConstantsSize, 256),
        min(of_11.maxMemoryAllocationSize, of_13.maxBufferSize, _WIDEST),
        tuple(mode for mode, honoured in modes.items() if honoured),
        limits.timestampPeriod * 1e-9,
        extensions,
        handle,
    )


def _obstacle(handle: Any, limits: Any, of_11: Any, subgroups: tuple[int, ...]) -> str:
    whole = vk.VkPhysicalDeviceFeatures2()
    later = {v: getattr(vk, f"VkPhysicalDeviceVulkan{v}Features")() for v in NEEDED if v}
    lib.vkGetPhysicalDeviceFeatures2(handle, chained(whole, *later.values()))
    offered = {"": whole.features, **later}
    lacking = [
        name for v, names in NEEDED.items() for name in names if not getattr(offered[v], name)
    ]
    operations = lib.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | lib.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
    others = {
        "subgroups of 8 to 64": subgroups,
        "subgroup arithmetic": of_11.subgroupSupportedOperations & operations == operations,
        "32 KiB of shared memory": limits.maxComputeSharedMemorySize >= _LEAST_SHARED,
        "workgroups of 256": limits.maxComputeWorkGroupInvocations >= _LEAST_THREADS,
        "timestamps": limits.timestampComputeAndGraphics,
    }
    lacking += [name for name, present in others.items() if not present]
    return f"its driver lacks {', '.join(lacking)}" if lacking else ""


def _fragment(handle: Any) -> Fragment | None:
    """The largest that divides the kernels' tiles."""
    whole, features = (
        vk.VkPhysicalDeviceFeatures2(),
        vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(),
    )
    lib.vkGetPhysicalDeviceFeatures2(handle, chained(whole, features))
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    address = lib.vkGetInstanceProcAddr(instance(), name.encode())
    if not (features.cooperativeMatrix and address):
        return None
    half, full = lib.VK_COMPONENT_TYPE_FLOAT16_KHR, lib.VK_COMPONENT_TYPE_FLOAT32_KHR
    offered = listed(
        "VkCooperativeMatrixPropertiesKHR",
        ffi.cast(f"PFN_{name}", address),
        handle,
        sType=lib.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,
    )
    sizes = (
        Fragment(each.MSize, each.NSize, each.KSize)
        for each in offered
        if (each.AType, each.BType, each.CType, each.ResultType) == (half, half, full, full)
        and each.scope == lib.VK_SCOPE_SUBGROUP_KHR
        and not each.saturatingAccumulation
    )
    return max((size for size in sizes if set(size) <= {8, 16}), default=None)


def _memory_bytes(handle: Any, kind: Kind) -> int:
    """An integrated GPU reaches every heap as quickly."""
    memory = heaps(handle)
    every = list(memory.memoryHeaps[0 : memory.memoryHeapCount])
    own = [heap.size for heap in every if heap.flags & lib.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT]
    return int(max(own) if kind == "discrete" else sum(heap.size for heap in every))
