"""Compiles kernels in other processes, which import no torch and open no CUDA context."""

from __future__ import annotations

import hashlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import triton

from mag import paths
from mag.errors import MagError
from mag.kernels import ir
from mag.kernels.backends.sources import source_digest
from mag.kernels.backends.triton.core.cuda_source import CudaVariant
from mag.kernels.backends.triton.driver.binary import Binary, Variant, binary_of
from mag.kernels.backends.triton.driver.file_cache import CheckedCacheManager, check_cached_files
from mag.kernels.runtime.compiling import submit_once
from mag.system.processes import DETACHED

BINARIES = "mag-v3"  # a folder in Triton's cache


class Compiler:
    """A pool of processes that compile kernels, behind a cache on disk."""

    def __init__(self, target: str, workers: int, finish: Callable[[Variant, Binary], Any]) -> None:
        """`finish` gets each variant with its code, on a helper thread."""
        self._target, self._finish, self._key = target, finish, _toolchain_key()
        folder = paths.cache_dir() / "triton" / self._key
        self._cache = os.environ.setdefault("TRITON_CACHE_DIR", str(folder))
        check_cached_files()
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="mag-compile")
        self._resting: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        self._busy: set[subprocess.Popen[bytes]] = set()
        self._futures: dict[Variant, Future[Any]] = {}

    def submit(self, variant: Variant) -> Future[Any]:
        return submit_once(self._threads, self._futures, self._compile, variant)

    def rest(self) -> None:
        """Drop work that has not begun, and end the processes once they are free."""
        busy = [f for f in self._futures.values() if not f.cancel() and not f.done()]
        for future in busy:
            future.add_done_callback(lambda _: self._end_resting())
        self._end_resting()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._busy.copy():
            worker.kill()
        self._threads.shutdown()
        self._end_resting()
        self._futures.clear()

    def _end_resting(self) -> None:
        workers = []
        with suppress(Empty):
            while True:
                workers.append(self._resting.get_nowait())
                workers[-1].kill()
        for worker in workers:
            _end(worker)

    def _compile(self, variant: Variant) -> Any:
        name = hashlib.sha256(repr((self._key, self._target, variant)).encode()).hexdigest()
        binary = None
        with suppress(OSError):
            if path := CheckedCacheManager(BINARIES).get_file(name):
                binary = Binary.from_bytes(Path(path).read_bytes())
        if binary is None:
            binary = self._ask_worker(variant)
            with suppress(OSError):
                CheckedCacheManager(BINARIES).put(binary.to_bytes(), name)
        return self._finish(variant, binary)

    def _ask_worker(self, variant: Variant) -> Binary:
        try:
            worker = self._resting.get_nowait()
        except Empty:
            worker = self._start()
        assert worker.stdin and worker.stdout
        self._busy.add(worker)
        try:
            pickle.dump((variant, self._target), worker.stdin)
            worker.stdin.flush()
            result = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            result = _crash_of(worker)
        else:
            self._resting.put(worker)
        finally:
            self._busy.discard(worker)
        if not isinstance(result, Binary):
            by = "NVRTC" if isinstance(variant, CudaVariant) else f"Triton {triton.__version__}"
            raise MagError(
                f"kernel {variant.name} failed to compile for {self._target} with {by}: {result}"
            )
        return result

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
            **DETACHED,  # it ends with its input, not with the terminal
        )


@cache
def _toolchain_key() -> str:
    """Of Triton's version, and of all source that a kernel's code depends on."""
    folders = Path(__file__).parents[1], Path(ir.__file__).parent
    digests = [source_digest(folder, ".py", ".cu", ".cuh") for folder in folders]
    return hashlib.sha256(repr((triton.__version__, digests)).encode()).hexdigest()[:16]


def _end(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    worker.communicate()


def _crash_of(worker: subprocess.Popen[bytes]) -> str:
    with suppress(subprocess.TimeoutExpired):
        worker.wait(1)  # its pipes close before it has ended
    _end(worker)
    if (status := worker.returncode) < 0:
        return f"the compiler was ended by signal {-status}"
    return f"the compiler ended with status {status}"


def _serve() -> None:
    """Answer each request with the kernel's code, or with the reason that it failed."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # compilers print
    check_cached_files()
    with suppress(EOFError):
        while True:
            variant, target = pickle.load(sys.stdin.buffer)
            result: Binary | str
            try:
                result = binary_of(variant, target)
            except Exception as error:
                cause: BaseException = error
                while cause.__cause__:
                    cause = cause.__cause__
                result = " ".join(str(cause).split())[-300:]
            pickle.dump(result, replies)
            replies.flush()


if __name__ == "__main__":
    _serve()
