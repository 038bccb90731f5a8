"""Compiles the kernels in `cuda/` with NVRTC, which comes with torch, and launches them."""

from __future__ import annotations

import ctypes
import hashlib
from pathlib import Path
from typing import Any

from cuda.bindings import driver, nvrtc

from mag.errors import MagError
from mag.kernels.backends.triton.core.cuda_source import CudaLaunch, CudaVariant
from mag.kernels.backends.triton.driver.file_cache import CheckedCacheManager
from mag.kernels.backends.triton.driver.memory import checked

SOURCES = Path(__file__).parents[1] / "cuda"
_OPTIONS = [b"--std=c++20", b"--gpu-architecture=sm_90a", b"--device-as-default-execution-space"]
_SMALL_BYTES, _CARVEOUT = 16 << 10, 28  # per cent, which is 64 KiB


def cubin_of(variant: CudaVariant) -> bytes:
    """From the cache if it is there."""
    files = {path.name.encode(): path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))}
    key = hashlib.sha256(repr((variant.source, files, _OPTIONS)).encode()).hexdigest()
    cache = CheckedCacheManager("mag-cuda")
    if cached := cache.get_file(key):
        return Path(cached).read_bytes()
    cubin, _ = compiled(variant, files, _OPTIONS)
    cache.put(cubin, key)
    return cubin


def compiled(
    variant: CudaVariant, files: dict[bytes, bytes], options: list[bytes]
) -> tuple[bytes, str]:
    """The machine code, and the compiler's log."""
    _, program = nvrtc.nvrtcCreateProgram(
        variant.source.encode(), b"kernel.cu", len(files), list(files.values()), list(files)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise MagError(log.decode())
        cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin, log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def share_carveout(function: Any, shared_bytes: int) -> None:
    """Kernels overlap on a processor only if they divide its L1 and shared memory alike."""
    if shared_bytes <= _SMALL_BYTES:
        name = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        checked(driver.cuFuncSetAttribute(driver.CUfunction(int(function)), name, _CARVEOUT))


class CudaKernel:
    """A compiled kernel, loaded on the current device for the life of the process."""

    def __init__(self, variant: CudaVariant) -> None:
        module = checked(driver.cuModuleLoadData(cubin_of(variant)))
        self._function = checked(driver.cuModuleGetFunction(module, variant.name.encode()))
        most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, most, variant.shared_bytes))
        share_carveout(self._function, variant.shared_bytes)

    def launch(self, launch: CudaLaunch, stream: int) -> None:
        early: Any = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = launch.early
        config: Any = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.variant.threads, 1, 1
        config.sharedMemBytes, config.hStream = launch.variant.shared_bytes, driver.CUstream(stream)
        config.attrs, config.numAttrs = [early], 1
        values = ctypes.create_string_buffer(launch.arguments)
        pointers = ctypes.c_void_p(ctypes.addressof(values))
        checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointers), 0))
