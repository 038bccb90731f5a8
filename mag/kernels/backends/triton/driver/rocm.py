"""Memory and kernels on AMD GPUs, through the HIP runtime that torch has loaded."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_ulonglong, c_void_p
from functools import cache, cached_property, partial
from typing import Any

import psutil

from mag.errors import MagError, OutOfMemoryError
from mag.kernels.backends.triton.core.launch import Launch
from mag.kernels.backends.triton.driver.binary import Binary

_OUT_OF_MEMORY, _PINNED, _ON_DEVICE, _READ_WRITE, _PORTABLE_AND_MAPPED = 2, 1, 1, 3, 3
_LEAST_GRANULE = 2 << 20  # HIP offers 4 KiB, at a call for each
ADVICE = ": update ROCm, or use --device cpu"


class _Properties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("place", c_int),
        ("device", c_int),
        ("windows", c_void_p),
        ("flags", c_ulonglong),
    )


@cache
def runtime() -> Any:
    paths = (mapping.path for mapping in psutil.Process().memory_maps())
    return ctypes.CDLL(next((p for p in paths if "libamdhip64" in p), "libamdhip64.so"))


class HipMemory:
    """HIP's virtual memory calls for one device."""

    def __init__(self, library: Any, index: int) -> None:
        self._call = partial(_call, library)
        self._properties = _Properties(_PINNED, 0, _ON_DEVICE, index)
        self._access = (c_int * 3)(_ON_DEVICE, index, _READ_WRITE)

    @cached_property
    def granule(self) -> int:
        least = c_size_t()
        self._call("MemGetAllocationGranularity", byref(least), byref(self._properties), 0)
        return max(least.value, _LEAST_GRANULE)

    def reserve(self, size: int) -> int:
        address, flags = c_void_p(), c_ulonglong()
        alignment = c_size_t(self.granule)
        self._call("MemAddressReserve", byref(address), c_size_t(size), alignment, None, flags)
        return address.value or 0

    def free(self, address: int, size: int) -> None:
        self._call("MemAddressFree", c_void_p(address), c_size_t(size))

    def map(self, address: int) -> None:
        handle, at, size, flags = (
            c_void_p(),
            c_void_p(address),
            c_size_t(self.granule),
            c_ulonglong(),
        )
        self._call("MemCreate", byref(handle), size, byref(self._properties), flags)
        try:
            self._call("MemMap", at, size, c_size_t(), handle, flags)
        finally:
            self._call("MemRelease", handle)

    def allow(self, address: int) -> None:
        at, size = c_void_p(address), c_size_t(self.granule)
        self._call("MemSetAccess", at, size, self._access, c_size_t(1))

    def unmap(self, address: int) -> None:
        self._call("MemUnmap", c_void_p(address), c_size_t(self.granule))

    def pin(self, size: int) -> int:
        address = c_void_p()
        self._call("HostMalloc", byref(address), c_size_t(size), _PORTABLE_AND_MAPPED)
        return address.value or 0

    def unpin(self, address: int) -> None:
        self._call("HostFree", c_void_p(address))


class HipKernel:
    """A compiled kernel on the current device."""

    def __init__(self, library: Any, name: str, binary: Binary) -> None:
        self._call, self._binary = partial(_call, library), binary  # HIP may read its code later
        module, self._function = c_void_p(), c_void_p()
        self._call("ModuleLoadData", byref(module), binary.code)
        self._call("ModuleGetFunction", byref(self._function), module, name.encode())

    def launch(self, launch: Launch, stream: int) -> None:
        if not all(launch.grid):
            return
        values = launch.parameters
        pointers = (c_char_p * len(values))(*values)
        sizes = (*launch.grid, self._binary.threads, 1, 1, self._binary.shared_bytes)
        self._call("ModuleLaunchKernel", self._function, *sizes, c_void_p(stream), pointers, None)


def _call(library: Any, name: str, *arguments: Any) -> None:
    function = getattr(library, f"hip{name}", None)
    status = function(*arguments) if function else "missing"
    if status and (forget := getattr(library, "hipGetLastError", None)):
        forget()  # or torch would blame its next kernel
    if status == _OUT_OF_MEMORY:
        raise OutOfMemoryError("the GPU is out of memory")
    if status:
        raise MagError(f"hip{name} failed ({status}){ADVICE}")
