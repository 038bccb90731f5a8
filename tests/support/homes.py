"""Folders for `MAG_HOME` that are empty but for the compiled kernels, which all tests share."""

import shutil
from pathlib import Path

from mag import kernels, paths
from mag.kernels.backends.sources import source_digest
from mag.system.folders import HAS_SYMLINKS

COMPILED = "kernels", "triton", "spirv"  # mag locks or atomically replaces what it writes in these


def lasting_kernels():
    """A folder that later runs use too, until any source of `mag.kernels` changes."""
    sources, root = Path(kernels.__file__).parent, Path(__file__).parents[2] / ".pytest_cache"
    root = root if HAS_SYMLINKS else root / "windows"  # Wine shares this tree with Linux
    folder = root / f"compiled-{source_digest(sources, '.py', '.c', '.h')[:16]}"
    for outdated in set(root.glob("compiled-*")) - {folder}:
        shutil.rmtree(outdated, ignore_errors=True)
    return folder


def make_home(folder, compiled=None):
    """By default it shares the kernels of the home that is in use."""
    (folder / "cache").mkdir(parents=True)
    for name in COMPILED:
        shared = ((compiled or paths.cache_dir()) / name).resolve()
        shared.mkdir(parents=True, exist_ok=True)
        if HAS_SYMLINKS:
            (folder / "cache" / name).symlink_to(shared)
        else:
            shutil.copytree(shared, folder / "cache" / name)
    return folder


def keep_kernels(home, lasting):
    """Without links, what a home has compiled is only in that home."""
    for name in () if HAS_SYMLINKS else COMPILED:
        shutil.copytree(home / "cache" / name, lasting / name, dirs_exist_ok=True)
