"""Bytes a second that RAM and a disk deliver, measured."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mag.hardware.limits import available_memory, usable_threads
from mag.system.files import open_uncached

_RAM_BYTES = 512 << 20  # beyond the caches of most processors
_BLOCK_BYTES, _DISK_SECONDS = 8 << 20, 0.5


def of_ram(most_bytes: int = _RAM_BYTES) -> float:
    """Reading, with as many threads as mag computes with."""
    data = np.ones(max(1 << 20, min(most_bytes, available_memory() // 4)) // 8, np.uint64)
    parts = np.array_split(data, usable_threads())
    with ThreadPoolExecutor(len(parts)) as threads:

        def seconds() -> float:
            start = time.perf_counter()
            list(threads.map(np.ndarray.max, parts))
            return time.perf_counter() - start

        return data.nbytes / min(seconds() for _ in range(3))


def of_disk(model: Path) -> float | None:
    """Reading a model's largest file in order. `None` where the page cache cannot be bypassed."""
    try:
        files = [path for path in model.iterdir() if path.is_file()] if model.is_dir() else [model]
        largest = max(files, key=lambda path: path.stat().st_size)
        descriptor = open_uncached(largest)
        # Such reads need an aligned buffer, which a mapping is.
        with os.fdopen(descriptor, "rb", buffering=0) as file, mmap.mmap(-1, _BLOCK_BYTES) as block:
            start, total = time.perf_counter(), 0
            while time.perf_counter() - start < _DISK_SECONDS:
                total += (count := file.readinto(block) or 0)
                if count < _BLOCK_BYTES:
                    break
            return total / (time.perf_counter() - start) or None
    except (OSError, ValueError):
        return None
