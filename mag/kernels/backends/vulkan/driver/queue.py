"""A device's one queue. All that is given to it runs in order, from whichever thread it comes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from mag.kernels.backends.vulkan.driver.api import NULL, check, created, ffi, lib, ref, vk
from mag.kernels.backends.vulkan.driver.device import Device

_COMPUTE, _TRANSFER = lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, lib.VK_PIPELINE_STAGE_TRANSFER_BIT
_IN_KERNELS = lib.VK_ACCESS_SHADER_READ_BIT | lib.VK_ACCESS_SHADER_WRITE_BIT
_IN_COPIES = lib.VK_ACCESS_TRANSFER_READ_BIT | lib.VK_ACCESS_TRANSFER_WRITE_BIT
_FOREVER = 2**64 - 1


def _barrier(before: int, after: int, written: int, used: int) -> Callable[[Any], None]:
    memory = ffi.new(
        "VkMemoryBarrier*", vk.VkMemoryBarrier(srcAccessMask=written, dstAccessMask=used)
    )
    return lambda into: lib.vkCmdPipelineBarrier(
        into, before, after, 0, 1, memory, 0, NULL, 0, NULL
    )


after_kernels = _barrier(_COMPUTE, _COMPUTE, lib.VK_ACCESS_SHADER_WRITE_BIT, _IN_KERNELS)
_after_all = _barrier(
    _COMPUTE | _TRANSFER,
    _COMPUTE | _TRANSFER | lib.VK_PIPELINE_STAGE_HOST_BIT,
    lib.VK_ACCESS_SHADER_WRITE_BIT | lib.VK_ACCESS_TRANSFER_WRITE_BIT,
    _IN_KERNELS | _IN_COPIES | lib.VK_ACCESS_HOST_READ_BIT,
)


class Queue:
    """Submissions are numbered by a timeline semaphore. Loose commands go with the next one."""

    def __init__(self, device: Device) -> None:
        self.device, self._handle = device, device.handle
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(device.handle, device.family, 0, queue)
        self._queue = queue[0]
        pool = vk.VkCommandPoolCreateInfo(queueFamilyIndex=device.family)
        self._pool = created("CommandPool", device.handle, pool)
        timeline = vk.VkSemaphoreTypeCreateInfo(semaphoreType=lib.VK_SEMAPHORE_TYPE_TIMELINE)
        info = vk.VkSemaphoreCreateInfo(pNext=timeline)
        self._timeline = ffi.new("VkSemaphore*", created("Semaphore", device.handle, info))
        self.lock = threading.RLock()
        self._submitted = 0
        self._latest = 0  # the submission that has all that was given so far
        self._loose: Any = None  # a command buffer that is being recorded
        self._later: deque[tuple[int, Callable[[], object]]] = deque()

    @contextmanager
    def loose(self) -> Iterator[Any]:
        """A command buffer for one command that is to run once, after all before it."""
        with self.lock:
            if not self._loose:
                self._latest = self._submitted + 1
                self._loose = self._begin(lib.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
            yield self._loose
            _after_all(self._loose)

    def record(self, commands: Callable[[Any], None]) -> Any:
        """A command buffer for `submit`, to be given to `discard` in the end."""
        with self.lock:
            buffer = self._begin(lib.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
            commands(buffer)
            _after_all(buffer)
            check(lib.vkEndCommandBuffer(buffer))
            return buffer

    def discard(self, buffer: Any) -> None:
        one = ffi.new("VkCommandBuffer*", buffer)
        self.afterwards(lambda: lib.vkFreeCommandBuffers(self._handle, self._pool, 1, one))

    def submit(self, *buffers: Any) -> int:
        """Hand over the loose commands and then these. Gives the number to wait for."""
        with self.lock:
            if loose := self._loose:
                check(lib.vkEndCommandBuffer(loose))
                self.discard(loose)
                buffers, self._loose = (loose, *buffers), None
            if buffers:
                self._hand_over(buffers)
            return self._submitted

    def afterwards(self, work: Callable[[], object]) -> None:
        """Do it once all that was given so far has run. It takes no lock, for finalisers' sake."""
        self._later.append((self._latest, work))

    def reached(self, number: int) -> bool:
        value = ffi.new("uint64_t*")
        check(lib.vkGetSemaphoreCounterValue(self._handle, self._timeline[0], value))
        with self.lock:
            while self._later and self._later[0][0] <= value[0]:
                self._later.popleft()[1]()
        return bool(value[0] >= number)

    def wait(self, number: int) -> None:
        value = ffi.new("uint64_t*", number)
        fields = lib.VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, NULL, 0, 1, self._timeline, value
        check(lib.vkWaitSemaphores(self._handle, ffi.new("VkSemaphoreWaitInfo*", fields), _FOREVER))
        self.reached(number)

    def finish(self) -> None:
        self.wait(self.submit())

    def seconds(self, work: Callable[[], None]) -> float:
        """By the device's clock."""
        info = vk.VkQueryPoolCreateInfo(queryType=lib.VK_QUERY_TYPE_TIMESTAMP, queryCount=2)
        stamps, ticks = created("QueryPool", self._handle, info), ffi.new("uint64_t[2]")
        try:
            with self.loose() as commands:
                lib.vkCmdResetQueryPool(commands, stamps, 0, 2)
                lib.vkCmdWriteTimestamp(commands, lib.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, stamps, 0)
            work()
            with self.loose() as commands:
                lib.vkCmdWriteTimestamp(commands, lib.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, stamps, 1)
            self.finish()
            flags = lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT
            check(lib.vkGetQueryPoolResults(self._handle, stamps, 0, 2, 16, ticks, 8, flags))
        finally:
            self.afterwards(lambda: lib.vkDestroyQueryPool(self._handle, stamps, NULL))
        passed = max((ticks[1] - ticks[0]) % 2**self.device.tick_bits, 1)
        return float(passed * self.device.adapter.tick_seconds)

    def _begin(self, usage: int) -> Any:
        fields = lib.VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL, self._pool, 0, 1
        info, buffer = ffi.new("VkCommandBufferAllocateInfo*", fields), ffi.new("VkCommandBuffer*")
        check(lib.vkAllocateCommandBuffers(self._handle, info, buffer))
        check(lib.vkBeginCommandBuffer(buffer[0], ref(_beginning(usage))))
        return buffer[0]

    def _hand_over(self, buffers: tuple[Any, ...]) -> None:
        """The package's constructors would take longer than the driver."""
        self._latest = self._submitted + 1
        number, listed = ffi.new("uint64_t*", self._latest), ffi.new("VkCommandBuffer[]", buffers)
        kind = lib.VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO
        signal = ffi.new("VkTimelineSemaphoreSubmitInfo*", (kind, NULL, 0, NULL, 1, number))
        kind = lib.VK_STRUCTURE_TYPE_SUBMIT_INFO
        fields = kind, signal, 0, NULL, NULL, len(buffers), listed, 1, self._timeline
        check(lib.vkQueueSubmit(self._queue, 1, ffi.new("VkSubmitInfo*", fields), NULL))
        self._submitted += 1


@cache
def _beginning(usage: int) -> Any:
    return vk.VkCommandBufferBeginInfo(flags=usage)
