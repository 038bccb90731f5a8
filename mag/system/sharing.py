"""How processes of one machine share it: each on its own cores, and with memory in common."""

import contextlib
import os
import sys
from pathlib import Path

import psutil

# A folder whose files never leave RAM, but for swap. Only Linux has one.
SHARED_MEMORY = Path("/dev/shm") if sys.platform == "linux" else None


def pin_process(cpus: frozenset[int]) -> None:
    """Keep all of its threads, and its later children, on these CPUs. macOS has no way to."""
    if sys.platform == "linux":
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cpus)
    elif sys.platform == "win32":
        psutil.Process().cpu_affinity(sorted(cpus))
