"""Folders for `MAG_HOME` that are empty but for the compiled kernels, which a whole run shares."""

from mag import paths

COMPILED = ("kernels", "triton")  # mag locks or atomically replaces what it writes in these


def make_home(folder, compiled=None):
    """By default it shares the kernels of the home that is in use."""
    (folder / "cache").mkdir(parents=True)
    for name in COMPILED:
        shared = ((compiled or paths.cache_dir()) / name).resolve()
        shared.mkdir(parents=True, exist_ok=True)
        (folder / "cache" / name).symlink_to(shared)
    return folder
