"""Memory that torch does not offer: address ranges that are backed on demand, and pinned RAM."""

from __future__ import annotations

import ctypes
import platform
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver

from mag.errors import MagError, OutOfMemoryError, cause_of
from mag.kernels.backends.triton.driver.rocm import ADVICE, HipMemory

_PINNED_BESIDES = 256 << 20


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("the GPU is out of memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise MagError(f"the CUDA driver failed: {status.name}")
    return values[0] if values else None


def use_context(index: int) -> None:
    """Make torch's context for a GPU this thread's, as calls to the driver need."""
    checked(
        driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(driver.CUdevice(index))))
    )


class CudaMemory:
    """The driver's calls for one GPU. `map`, `allow` and `unmap` act on one granule."""

    def __init__(self, index: int) -> None:
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for place in (self._properties.location, self._access.location):
            place.type, place.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index

    @cached_property
    def granule(self) -> int:
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        return int(checked(driver.cuMemGetAllocationGranularity(self._properties, least)))

    def reserve(self, size: int) -> int:
        return int(checked(driver.cuMemAddressReserve(size, 0, 0, 0)))

    def free(self, address: int, size: int) -> None:
        checked(driver.cuMemAddressFree(address, size))

    def map(self, address: int) -> None:
        handle = checked(driver.cuMemCreate(self.granule, self._properties, 0))
        try:
            checked(driver.cuMemMap(address, self.granule, 0, handle, 0))
        finally:
            driver.cuMemRelease(handle)  # the memory now lasts as long as the mapping

    def allow(self, address: int) -> None:
        checked(driver.cuMemSetAccess(address, self.granule, [self._access], 1))

    def unmap(self, address: int) -> None:
        checked(driver.cuMemUnmap(address, self.granule))

    def pin(self, size: int) -> int:
        flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
        return int(checked(driver.cuMemHostAlloc(size, flags)))

    def unpin(self, address: int) -> None:
        driver.cuMemFreeHost(address)


Memory = CudaMemory | HipMemory


def pinned(calls: Memory, size: int) -> torch.Tensor:
    """Every GPU reads it at the host's own address. torch's would round up to a power of two."""
    try:
        address = calls.pin(size)
    except OutOfMemoryError:
        raise OutOfMemoryError(
            "no more RAM can be pinned for experts: run them on the CPU, with --device cuda,cpu"
        ) from None
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, calls.unpin, address).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8)


def pinning_cap() -> str:
    """The system, if it lets less be pinned than is free. Under Windows, no call tells how much."""
    if platform.system() == "Windows":
        return "Windows"
    return "WSL2" if "microsoft" in platform.release().lower() else ""


def can_pin(calls: Memory, sizes: Iterable[int]) -> bool:
    """Whether all of these can be pinned at once, with room left for the buffers of copies."""
    with ExitStack() as held:
        try:
            for size in (*sizes, _PINNED_BESIDES):
                held.callback(calls.unpin, calls.pin(size))
        except MagError:
            return False
    return True


class DeviceArena:
    """An `Arena` in the GPU's address space."""

    def __init__(self, calls: Memory, device: torch.device, size: int) -> None:
        self._calls, self._device, self.granule = calls, device, calls.granule
        size = -(-size // self.granule) * self.granule
        self._address = calls.reserve(size)
        self._backed: set[int] = set()
        weakref.finalize(self, _free, calls, self._address, size, self._backed).atexit = False

        self.back(0)  # torch asks the driver which device an address is on
        layout = {"shape": (size,), "typestr": "|u1", "data": (self._address, False), "version": 2}
        self.data = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=device)
        self.release([0])

    @property
    def backed_bytes(self) -> int:
        return len(self._backed) * self.granule

    def back(self, index: int) -> None:
        address = self._address + index * self.granule
        self._calls.map(address)
        self._backed.add(index)
        try:
            self._calls.allow(address)
        except MagError:
            self.release([index])
            raise

    def release(self, indexes: list[int]) -> None:
        torch.cuda.synchronize(self._device)
        for index in indexes:
            self._calls.unmap(self._address + index * self.granule)
            self._backed.remove(index)


def arena_fault(calls: Memory, device: torch.device) -> str:
    """Why a `DeviceArena` cannot be had, if it cannot. Making one tries every call."""
    try:
        DeviceArena(calls, device, 1)
    except OutOfMemoryError:
        pass  # the calls are there
    except (MagError, RuntimeError) as error:  # the latter for a symbol that the driver lacks
        return cause_of(error).removesuffix(ADVICE)
    return ""


def _free(calls: Memory, address: int, size: int, backed: set[int]) -> None:
    with suppress(MagError):  # a failed context has lost its memory already
        for index in backed:
            calls.unmap(address + index * calls.granule)
        calls.free(address, size)
