"""Triton's disk cache, with a checksum for each file."""

from __future__ import annotations

import json
import logging
import zlib
from pathlib import Path

import triton
from triton.runtime.cache import FileCacheManager

log = logging.getLogger(__name__)


class CheckedCacheManager(FileCacheManager):  # type: ignore[misc]
    """A cache in which a damaged file is a miss, so that Triton makes it again.

    Triton's own loads whatever it finds: a changed kernel computes other numbers, and a launcher
    that is cut short kills the process. A file's CRC-32 is the name of an empty file beside it, so
    processes that write the same file at once need no lock.
    """

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        super().__init__(key, override, dump)
        self._hand_written = override

    def has_file(self, filename: str) -> bool:
        path = Path(self.cache_dir, filename)
        return path.exists() if self._hand_written else _is_sound(path)

    def get_group(self, filename: str) -> dict[str, str] | None:
        """All of a kernel's files or none, and from this folder, wherever they were written."""
        if (listing := self.get_file(f"__grp__{filename}")) is None:
            return None
        names = json.loads(Path(listing).read_bytes())["child_paths"]
        group = {name: str(Path(self.cache_dir, name)) for name in names}
        return group if all(map(self.has_file, group)) else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        _seal(Path(self.cache_dir, filename), content).touch()
        path: str = super().put(content, filename)
        return path


def check_cached_files() -> None:
    """Make Triton use `CheckedCacheManager` in this process."""
    triton.knobs.cache.manager_class = CheckedCacheManager


def _seal(path: Path, content: bytes) -> Path:
    return path.with_name(f"{path.name}.{len(content)}-{zlib.crc32(content):08x}")


def _is_sound(path: Path) -> bool:
    try:
        if _seal(path, path.read_bytes()).exists():
            return True
    except OSError:
        return False
    log.warning("%s is damaged or has no checksum, and is compiled again", path)
    return False
