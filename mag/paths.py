"""Where mag keeps its files. `MAG_HOME` moves them all."""

import errno
import glob
import os
from collections.abc import Callable
from pathlib import Path

from mag.system import files, private
from mag.system.folders import Kind, usual_folder

_DRAFT = ".mag-draft"
_FIXES = {
    errno.ENOSPC: "free some of that disk",
    errno.EDQUOT: "free some of that disk",
    errno.EROFS: "make it writable",
    errno.EACCES: "check its owner and permissions",
    errno.EISDIR: "move that folder away",
}


def _folder(kind: Kind) -> Path:
    home = os.environ.get("MAG_HOME")
    return Path(home).expanduser() / kind if home else usual_folder(kind)


def config_dir() -> Path:
    """Settings that the user may edit."""
    return _folder("config")


def data_dir() -> Path:
    """What mag cannot make again at once: tuning and benchmark results, and stored responses."""
    return _folder("data")


def bench_dir() -> Path:
    """Earlier runs of benchmarks."""
    return data_dir() / "bench"


def cache_dir() -> Path:
    """What mag can make again: compiled kernels and saved prefixes."""
    return _folder("cache")


def state_dir() -> Path:
    """Logs and the record of a running server."""
    return _folder("state")


def models_dir() -> Path:
    """The Hugging Face cache, which other programs share and `MAG_HOME` does not move."""
    from huggingface_hub import constants  # slow to import

    return Path(constants.HF_HUB_CACHE)


def write_atomically(
    path: Path, content: bytes, finish: Callable[[Path], None] | None = None, *, secret: bool = True
) -> None:
    """Replace `path` so that a crash leaves the old file or the new one, private to the user.

    `finish` is given the new file just before that takes the old one's place. Only what
    is not `secret` may go to a disk that Windows cannot keep private.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        handle, draft = private.draft(path.parent, f".{path.name}.", _DRAFT, secret=secret)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if finish:
                finish(draft)
            files.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:  # which names the draft, or no file at all
        raise OSError(error.errno, error.strerror, str(path)) from error


def drop_drafts(path: Path) -> None:
    """Delete what killed writes of `path` left beside it. No other write may be under way."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*{_DRAFT}"):
        draft.unlink(missing_ok=True)


def trouble(error: OSError) -> str:
    """The cause of a failed read or write, and the fix where there is a usual one."""
    cause, fix = error.strerror or str(error), _FIXES.get(error.errno or 0)
    return f"{cause}; {fix}" if fix else cause
