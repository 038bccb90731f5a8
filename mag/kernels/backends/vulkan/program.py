"""Dispatches as recorded command buffers, and the pipelines that they bind."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np

from mag.hardware import usable_threads
from mag.kernels.backends.vulkan.driver.api import ffi, lib
from mag.kernels.backends.vulkan.driver.compiler import spirv_of
from mag.kernels.backends.vulkan.driver.gpu import GpuContext
from mag.kernels.backends.vulkan.driver.queue import after_kernels
from mag.kernels.backends.vulkan.driver.spirv import with_shared_accesses
from mag.kernels.backends.vulkan.kernel import Dispatch, Kernel
from mag.kernels.runtime.compiling import submit_once

# In one submission. Drivers reset a GPU after as little as 2 s, and a small one does 1e12 a second.
_MOST_FLOPS = 2e11


class Pipelines:
    """Compiles each kernel once, off the caller's thread. They last as long as the device."""

    def __init__(self, gpu: GpuContext) -> None:
        self._gpu = gpu
        self._threads = ThreadPoolExecutor(min(usable_threads(), 16), "mag-compile")
        self._futures: dict[Kernel, Future[Any]] = {}

    def submit(self, kernel: Kernel) -> Future[Any]:
        return submit_once(self._threads, self._futures, self._compile, kernel)

    def _compile(self, kernel: Kernel) -> Any:
        code = spirv_of(kernel.name, kernel.source(self._gpu.adapter))
        return self._gpu.device.pipeline(with_shared_accesses(code), kernel.subgroup)


pipelines_of = cache(Pipelines)


class Recording:
    """A `Program`. It is one command buffer, unless that would run for too long."""

    def __init__(self, gpu: GpuContext, dispatches: Sequence[Dispatch]) -> None:
        self._gpu, submit = gpu, pipelines_of(gpu).submit
        futures = {kernel: submit(kernel) for kernel in dict.fromkeys(d.kernel for d in dispatches)}
        self._pipelines = {kernel: future.result() for kernel, future in futures.items()}
        self._arguments: list[object] = []  # in the device's memory
        runs: list[list[tuple[Dispatch, bytes]]] = [[]]
        flops = 0.0
        for dispatch in dispatches:
            if flops >= _MOST_FLOPS and not dispatch.beside:
                runs, flops = [*runs, []], 0.0
            runs[-1].append((dispatch, self._pushed(dispatch.arguments)))
            flops += dispatch.flops
        self._buffers = [gpu.queue.record(partial(self._record, run)) for run in runs]
        for buffer in self._buffers:
            weakref.finalize(self, gpu.queue.discard, buffer).atexit = False

    def __call__(self) -> None:
        for buffer in self._buffers:
            self._gpu.queue.submit(buffer)

    def _pushed(self, arguments: bytes) -> bytes:
        if len(arguments) <= self._gpu.adapter.push_bytes:
            return arguments
        self._arguments.append(place := self._gpu.take(len(arguments)))
        self._gpu.write(place, np.frombuffer(arguments, np.uint8))
        return place.address.to_bytes(8, "little")

    def _record(self, run: Sequence[tuple[Dispatch, bytes]], commands: Any) -> None:
        layout, stage = self._gpu.device.layout, lib.VK_SHADER_STAGE_COMPUTE_BIT
        for number, (dispatch, pushed) in enumerate(run):
            if number and not dispatch.beside:
                after_kernels(commands)
            pipeline = self._pipelines[dispatch.kernel]
            lib.vkCmdBindPipeline(commands, lib.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline)
            lib.vkCmdPushConstants(commands, layout, stage, 0, len(pushed), ffi.from_buffer(pushed))
            lib.vkCmdDispatch(commands, *dispatch.grid)
