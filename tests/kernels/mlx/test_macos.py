"""As much of macOS as Linux can pretend to be."""

import subprocess
import sys

PRETENDING = """
import importlib, mmap, os, pathlib, platform, sys
for name in ("triton", "cuda", "pynvml", "vulkan"):
    sys.modules[name] = None
import mag

root = pathlib.Path(mag.__file__).parent
paths = [path.relative_to(root.parent).with_suffix("") for path in root.rglob("*.py")]
names = [".".join(path.parts).removesuffix(".__init__") for path in paths]
elsewhere = ("backends.triton", "backends.vulkan", "__main__", "system.win32", "cluster.on_ray")
names = [name for name in names if not any(part in name for part in elsewhere)]
for name in names:  # other packages, which have builds for each system, are imported as they are
    importlib.import_module(name)
for name in names:
    del sys.modules[name]
sys.platform, platform.system, platform.machine = "darwin", lambda: "Darwin", lambda: "arm64"
for name in ("sched_getaffinity", "O_DIRECT", "posix_fadvise", "posix_fallocate", "fdatasync"):
    vars(os).pop(name, None)
for name in ("MAP_POPULATE", "MADV_HUGEPAGE"):
    vars(mmap).pop(name, None)
for name in names:
    importlib.import_module(name)

from mag.hardware import usable_threads
from mag.kernels.backends.select import open_backend
print(open_backend().name, usable_threads() > 0)
"""


def test_every_module_imports_without_what_only_linux_has_and_mlx_is_chosen():
    result = subprocess.run([sys.executable, "-c", PRETENDING], capture_output=True, text=True)
    assert result.stdout.split() == ["mlx", "True"], result.stderr
