"""The loaded kernels and their thread pool."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Sequence

from mag.errors import MagError, OutOfMemoryError
from mag.kernels.backends.cpu.build import InstructionSet, build
from mag.kernels.backends.cpu.records import Record, array, record
from mag.kernels.runtime.step import Program


class Native:
    """Threads start with the first program that runs, and again after `stop`."""

    def __init__(self, isa: InstructionSet, threads: int) -> None:
        self.isa, self.threads = isa, threads
        self.path = build(isa)
        try:
            library = ctypes.CDLL(str(self.path))
        except OSError:  # damaged, or left by another system that shares this cache
            try:
                library = ctypes.CDLL(str(build(isa, afresh=True)))
            except OSError as error:
                raise MagError(f"cannot load the compiled CPU kernels: {error}") from error
        library.mag_kernels.restype = ctypes.c_char_p
        library.mag_open.argtypes, library.mag_open.restype = [ctypes.c_int], ctypes.c_void_p
        library.mag_close.argtypes = [ctypes.c_void_p]
        library.mag_run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
        self.library = library
        self._kernels = {name: i for i, name in enumerate(library.mag_kernels().decode().split())}
        self._lock = threading.Lock()  # a pool has one caller at a time
        self._pool: int | None = None

    def program(self, launches: Sequence[Record]) -> Program:
        """One call, made without the GIL, runs them all."""
        kept = tuple(launches)
        if not kept:
            return lambda: None
        table = array([self._entry(launch) for launch in kept])

        def run() -> None:
            with self._lock:
                self.library.mag_run(self._pool or self._start(), table, len(kept))

        return run

    def stop(self) -> None:
        with self._lock:
            if self._pool:
                self._close()
                self._pool = None

    def _entry(self, launch: Record) -> Record:
        kernel = self._kernels[type(launch).__name__]
        return record("Launch", kernel=kernel, record=ctypes.addressof(launch))

    def _start(self) -> int:
        pool: int | None = self.library.mag_open(self.threads)
        if not pool:
            raise OutOfMemoryError("no memory is left for the CPU kernels' threads")
        self._pool, self._close = pool, weakref.finalize(self, self.library.mag_close, pool)
        self._close.atexit = False  # another thread may be in the middle of a step
        return pool
