"""Compiled kernels on a device, and their launches. A kernel stays for the life of the process.

They go straight to the driver. Triton's launcher would need a C compiler, and `Python.h`.
"""

from __future__ import annotations

import ctypes
import threading
from typing import Any

import torch
from cuda.bindings import driver

from mag.kernels.backends.triton.core.cuda_source import CudaVariant
from mag.kernels.backends.triton.core.launch import Launch
from mag.kernels.backends.triton.driver.binary import Binary, Variant
from mag.kernels.backends.triton.driver.memory import checked, use_context
from mag.kernels.backends.triton.driver.rocm import HipKernel, runtime

_SMALL_BYTES, _CARVEOUT = 16 << 10, 28  # per cent, which is 64 KiB
_LOADING = threading.Lock()
_LOADED: dict[tuple[Variant, torch.device], CudaKernel | HipKernel] = {}


class CudaKernel:
    """A compiled kernel in the current context."""

    def __init__(self, variant: Variant, binary: Binary) -> None:
        module = checked(driver.cuModuleLoadData(binary.code))
        self._function = checked(driver.cuModuleGetFunction(module, variant.name.encode()))
        self._threads, self._shared_bytes = binary.threads, binary.shared_bytes
        names = driver.CUfunction_attribute
        self._set(names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
        # Kernels overlap on a processor only if they divide its L1 and shared memory alike.
        overlaps = isinstance(variant, CudaVariant) or "launch_pdl" in dict(variant.options)
        if overlaps and binary.shared_bytes <= _SMALL_BYTES:
            self._set(names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, _CARVEOUT)

    def launch(self, launch: Launch, stream: int) -> None:
        if not all(launch.grid):
            return
        early: Any = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config: Any = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes, config.hStream = self._shared_bytes, driver.CUstream(stream)
        config.attrs, config.numAttrs = [early], int(launch.early)
        values = launch.parameters
        pointers = (ctypes.c_char_p * len(values))(*values)
        checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointers), 0))

    def outgrows_stack(self) -> bool:
        """The driver would then enlarge that of every thread that the GPU can hold, for good."""
        local = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        needed = checked(driver.cuFuncGetAttribute(local, self._function))
        return bool(needed > checked(driver.cuCtxGetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE)))

    def _set(self, attribute: Any, value: int) -> None:
        checked(driver.cuFuncSetAttribute(self._function, attribute, value))


def loaded(
    variant: Variant, binary: Binary, target: str, device: torch.device
) -> CudaKernel | HipKernel:
    """For any thread."""
    with _LOADING:
        if (variant, device) not in _LOADED:
            torch.cuda.set_device(device)
            if target.startswith("sm_"):
                use_context(device.index)
                _LOADED[variant, device] = CudaKernel(variant, binary)
            else:
                _LOADED[variant, device] = HipKernel(runtime(), variant.name, binary)
        return _LOADED[variant, device]
