"""Buffers with addresses, each in an allocation of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from mag.errors import OutOfMemoryError
from mag.kernels.backends.vulkan.driver.adapters import BUDGET, heaps
from mag.kernels.backends.vulkan.driver.api import NULL, check, created, ffi, lib, ref, vk
from mag.kernels.backends.vulkan.driver.device import Device

Where = Literal["device", "host"]
_LOCAL = lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_MAPPED = lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_USAGE = (
    lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)


@dataclass(frozen=True, eq=False)
class Buffer:
    """One allocation."""

    handle: Any
    memory: Any
    address: int
    size: int
    heap: int


class BufferAllocator:
    """Takes and frees a device's buffers. Its caller knows when the queue has done with one."""

    def __init__(self, device: Device) -> None:
        self._device, self._adapter = device, device.adapter
        self._layout = layout = heaps(self._adapter.handle)
        kinds = list(enumerate(layout.memoryTypes[0 : layout.memoryTypeCount]))
        flags = {n: kind.propertyFlags for n, kind in kinds}
        usual = [n for n in flags if not flags[n] & ~(_LOCAL | _MAPPED | _CACHED)]
        local = [n for n in usual if flags[n] & _LOCAL]
        if self._adapter.unified:  # what firmware set aside first, and then RAM
            local += [n for n in usual if n not in local]
        else:
            largest = max(map(self._heap_of, local), key=lambda heap: layout.memoryHeaps[heap].size)
            local = [n for n in local if self._heap_of(n) == largest]
        mapped = [n for n in usual if flags[n] & _MAPPED == _MAPPED]
        mapped.sort(key=lambda n: (not flags[n] & _CACHED, flags[n] & _LOCAL))
        self._types: dict[Where, list[int]] = {"device": local, "host": mapped}
        self._heaps = set(map(self._heap_of, local))
        self._held = [0] * layout.memoryHeapCount

    @property
    def held_bytes(self) -> int:
        return sum(self._held[heap] for heap in self._heaps)

    def free_bytes(self) -> int:
        free = self._free()
        return sum(free[heap] for heap in self._heaps)

    def take(self, size: int, where: Where = "device") -> Buffer:
        """A driver may give more than a heap has, and then page. That counts as running out."""
        if size > (most := self._adapter.buffer_bytes):
            raise OutOfMemoryError(f"the GPU's buffers hold {most} bytes, and {size} are needed")
        device = self._device.handle
        handle = created("Buffer", device, vk.VkBufferCreateInfo(size=size, usage=_USAGE))
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(device, handle, needs)
        try:
            memory, heap = self._allocated(needs, where)
        except BaseException:
            lib.vkDestroyBuffer(device, handle, NULL)
            raise
        check(lib.vkBindBufferMemory(device, handle, memory, 0))
        info = vk.VkBufferDeviceAddressInfo(buffer=handle)
        self._held[heap] += size
        return Buffer(handle, memory, lib.vkGetBufferDeviceAddress(device, ref(info)), size, heap)

    def mapped(self, buffer: Buffer) -> npt.NDArray[np.uint8]:
        """The bytes of one in the host's memory, until it is freed."""
        pointer = ffi.new("void**")
        check(lib.vkMapMemory(self._device.handle, buffer.memory, 0, buffer.size, 0, pointer))
        return np.frombuffer(ffi.buffer(pointer[0], buffer.size), np.uint8)

    def free(self, buffer: Buffer) -> None:
        lib.vkDestroyBuffer(self._device.handle, buffer.handle, NULL)
        lib.vkFreeMemory(self._device.handle, buffer.memory, NULL)
        self._held[buffer.heap] -= buffer.size

    def _allocated(self, needs: Any, where: Where) -> tuple[Any, int]:
        addressed = vk.VkMemoryAllocateFlagsInfo(flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        free, memory = self._free(), ffi.new("VkDeviceMemory*")
        for number in self._types[where]:
            heap = self._heap_of(number)
            if needs.memoryTypeBits >> number & 1 and needs.size <= free[heap]:
                info = vk.VkMemoryAllocateInfo(
                    pNext=addressed, allocationSize=needs.size, memoryTypeIndex=number
                )
                result = lib.vkAllocateMemory(self._device.handle, ref(info), NULL, memory)
                if result != lib.VK_ERROR_OUT_OF_DEVICE_MEMORY:
                    check(result)
                    return memory[0], heap
        if where == "host":
            raise OutOfMemoryError("the GPU's driver gives no more of the host's memory")
        raise OutOfMemoryError("the GPU is out of memory")

    def _free(self) -> list[int]:
        """By heap. Without the driver's budget, other programs' use is not known."""
        layout, numbers = self._layout, range(len(self._held))
        if BUDGET not in self._adapter.extensions:
            return [layout.memoryHeaps[n].size - self._held[n] for n in numbers]
        budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
        heaps(self._adapter.handle, budget)
        return [max(budget.heapBudget[n] - budget.heapUsage[n], 0) for n in numbers]

    def _heap_of(self, number: int) -> int:
        return int(self._layout.memoryTypes[number].heapIndex)
