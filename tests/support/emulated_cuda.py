"""Runs the CUDA C kernels on this CPU, built as C++ with `emulated_ptx.cuh`."""

import ctypes
import hashlib
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from mag import paths
from mag.kernels.backends.triton.driver.binary import SOURCES

_HEADER = Path(__file__).with_name("emulated_ptx.cuh")
_FLAGS = ["-std=c++20", "-O1", "-march=native", "-fno-strict-aliasing", "-w", "-shared", "-fPIC"]


def run_emulated(launch):
    variant, (x, y, _) = launch.variant, launch.grid
    sizes = x, y, variant.cluster, variant.shared_bytes
    assert _built(variant.source)(launch.arguments, *sizes), "a barrier was not reached"


@cache
def _built(source):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    files = [path.read_text() for path in (_HEADER, *sorted(SOURCES.glob("*.cu*")))]
    name = hashlib.sha256(repr((source, files)).encode()).hexdigest()
    library = paths.cache_dir() / "triton" / f"emulated-{name}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
            shutil.copy(_HEADER, Path(folder, "ptx.cuh"))
            command = ["c++", *_FLAGS, "-D_FORTIFY_SOURCE=0", "-xc++", "-", "-o", "built.so"]
            subprocess.run(command, input=source, text=True, cwd=folder, check=True)
            Path(folder, "built.so").replace(library)
    launch = ctypes.CDLL(str(library)).launch
    launch.restype = ctypes.c_bool
    return launch
