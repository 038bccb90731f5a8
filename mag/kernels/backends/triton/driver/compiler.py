"""Compiles kernels in other processes, which open no CUDA context and fill Triton's disk cache."""

from __future__ import annotations

import hashlib
import importlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher

from mag import paths
from mag.errors import MagError
from mag.kernels.backends.triton.core.cuda_source import CudaVariant
from mag.kernels.backends.triton.core.launch import KernelVariant
from mag.kernels.backends.triton.driver.file_cache import CheckedCacheManager, check_cached_files
from mag.kernels.backends.triton.driver.nvrtc import cubin_of

Variant = KernelVariant | CudaVariant


def compile_variant(variant: KernelVariant, target: str) -> Any:
    kernel = getattr(importlib.import_module(variant.module), variant.name)
    hints = {path: [["tt.divisibility", 16]] for path in variant.aligned}
    source = triton.compiler.ASTSource(
        kernel, dict(variant.signature), dict(variant.constants), hints
    )
    return triton.compile(source, _described(target), dict(variant.options))


def _described(target: str) -> GPUTarget:
    """For `sm_90` or `gfx942`. Only AMD's gfx9 cards have warps of 64."""
    if target.startswith("sm_"):
        return GPUTarget("cuda", int(target[3:]), 32)
    return GPUTarget("hip", target, 64 if target.startswith("gfx9") else 32)


class Compiler:
    """A pool of processes that compile kernels."""

    def __init__(
        self, target: str, workers: int, finish: Callable[[Variant, int], Any], key: str = ""
    ) -> None:
        """Once a variant is on disk, `finish` gets it and its shared memory, on a helper thread.

        `key` names the toolchain and the kernels' source where the kernels are to be launched.
        """
        # Triton's own keys do not cover the plain Python that lays data out for the kernels.
        folder = paths.cache_dir() / "triton" / hashlib.sha256(key.encode()).hexdigest()[:16]
        self._cache = os.environ.setdefault("TRITON_CACHE_DIR", str(folder))
        check_cached_files()
        self._target, self._finish, self._key = target, finish, key
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="mag-compile")
        self._resting: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        self._futures: dict[Variant, Future[Any]] = {}

    def submit(self, variant: Variant) -> Future[Any]:
        if variant not in self._futures or self._futures[variant].cancelled():
            self._futures[variant] = self._threads.submit(self._compile, variant)
        return self._futures[variant]

    def rest(self) -> None:
        """Drop work that has not begun, and end the processes once they are free."""
        busy = [f for f in self._futures.values() if not f.cancel() and not f.done()]
        for future in busy:
            future.add_done_callback(lambda _: self._end_resting())
        self._end_resting()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._end_resting()
        self._futures.clear()

    def _end_resting(self) -> None:
        with suppress(Empty):
            while True:
                _end(self._resting.get_nowait())

    def _compile(self, variant: Variant) -> Any:
        """A note beside Triton's cache spares a warm start the processes."""
        digest = hashlib.sha256(repr((self._key, self._target, variant)).encode()).hexdigest()
        shared = None
        with suppress(OSError):
            note = CheckedCacheManager("mag-v2").get_file(digest)
            shared = int(Path(note).read_text()) if note else None
        if shared is None:
            shared = self._ask_worker(variant)
            if self._key:
                with suppress(OSError):
                    CheckedCacheManager("mag-v2").put(shared, digest)
        return self._finish(variant, shared)

    def _ask_worker(self, variant: Variant) -> int:
        try:
            worker = self._resting.get_nowait()
        except Empty:
            worker = self._start()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump((variant, self._target, bool(self._key)), worker.stdin)
            worker.stdin.flush()
            result = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError):
            result = "the compiler crashed"
            _end(worker)
        else:
            self._resting.put(worker)
        if isinstance(result, str):
            by = "NVRTC" if isinstance(variant, CudaVariant) else f"Triton {triton.__version__}"
            raise MagError(
                f"kernel {variant.name} failed to compile for {self._target} with {by}: {result}"
            )
        return int(result)

    def _start(self) -> subprocess.Popen[bytes]:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "TRITON_CACHE_DIR": self._cache,
            "TRITON_INTERPRET": "0",
        }
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # it ends with its input, not with the terminal
        )


def _end(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    worker.communicate()


def _cached(variant: Variant, target: str, to_launch: bool) -> int:
    """Put a kernel in the cache, and return its shared memory."""
    if isinstance(variant, CudaVariant):
        cubin_of(variant)
        return variant.shared_bytes
    kernel = compile_variant(variant, target)
    if to_launch and "sm_" in target and triton.__version__.startswith("3.6."):
        with suppress(Exception):  # `finish` builds it again, and says what is wrong
            CudaLauncher(kernel.src, kernel.metadata)  # compiles C for each signature
    return int(kernel.metadata.shared)


def _serve() -> None:
    """Answer each request with the kernel's shared memory, or with the reason that it failed."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # compilers print
    check_cached_files()
    with suppress(EOFError):
        while True:
            variant, target, to_launch = pickle.load(sys.stdin.buffer)
            result: int | str
            try:
                result = _cached(variant, target, to_launch)
            except Exception as error:
                cause: BaseException = error
                while cause.__cause__:
                    cause = cause.__cause__
                result = " ".join(str(cause).split())[-300:]
            pickle.dump(result, replies)
            replies.flush()


if __name__ == "__main__":
    _serve()
