"""Facts about the machine, for where Linux's /proc and /sys do not give them."""

import importlib
import os
import platform
import sys
from pathlib import Path

LINUX, MACOS = sys.platform == "linux", sys.platform == "darwin"
# Of /proc, /sys and /etc. On Windows any account may make folders of those names, so it has none.
ROOT = Path(os.devnull if sys.platform == "win32" else "/")

_AS_IN_CPUINFO = {"FMA3": "fma", "AVX512VNNI": "avx512_vnni", "AVX512BF16": "avx512_bf16"}


def apple_silicon() -> bool:
    return (platform.system(), platform.machine()) == ("Darwin", "arm64")


def cpu_flags() -> set[str]:
    """As /proc/cpuinfo would name them."""
    if sys.platform == "win32":  # which tells of few, while NumPy has asked the processor itself
        features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
        return {_AS_IN_CPUINFO.get(name, name.lower()) for name, has in features.items() if has}
    return {"asimd", "asimddp"} if apple_silicon() else set()


def cpu_name() -> str:
    if sys.platform == "win32":
        import contextlib
        import winreg

        place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
    return platform.machine()


def allowed_cpus() -> frozenset[int]:
    """The process's mask: the calling thread may have been pinned to one CPU."""
    if sys.platform == "linux":
        return frozenset(os.sched_getaffinity(os.getpid()))
    if sys.platform == "win32":
        import psutil

        if mask := psutil.Process().cpu_affinity():  # empty if it spans processor groups
            return frozenset(mask)
    return frozenset(range(os.cpu_count() or 1))


def device_numbers(path: Path) -> str:
    """Of the disk that holds `path`, as `major:minor`. Windows has none."""
    if sys.platform == "win32":
        return ""
    number = path.stat().st_dev
    return f"{os.major(number)}:{os.minor(number)}"
