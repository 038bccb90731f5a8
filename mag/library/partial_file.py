"""A file on its way into the cache, which outlives a killed download and is checked when whole."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from mag.errors import MagError

if TYPE_CHECKING:
    from huggingface_hub.utils._xet import XetFileData

_READ_BYTES = 1 << 20
_HEADER_BYTES = 32 << 20  # the largest vocabularies make headers of about 11 MB


@dataclass(frozen=True, eq=False)
class RemoteFile:
    """A file to download, with its size and hash."""

    name: str
    url: str
    size: int
    hash: str  # SHA-256 of a large file, or Git's SHA-1 of a small one
    xet: XetFileData | None = None


class WriteError(Exception):
    """Ends a transfer for a cause on this side, which another try would not mend."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


class OverlongError(Exception):
    """The server sent more than the file holds."""


def resumable_bytes(remote: RemoteFile, path: Path) -> int:
    size = path.stat().st_size if path.exists() else 0
    return size if size <= remote.size else 0


class PartialFile:
    """As much of a binary file as the hub's client needs. It hashes what is written to it.

    One thread writes. Another may close it, and from then on nothing reaches the disk.
    """

    def __init__(self, remote: RemoteFile, path: Path, vet: Callable[[Path], None]) -> None:
        """`vet` sees the file once its header is in, and may raise to refuse it."""
        self.remote, self.path, self.done = remote, path, resumable_bytes(remote, path)
        self.closed = threading.Event()
        self._vet, self._vetted, self._lock = vet, False, threading.Lock()
        self._file: BinaryIO = io.BytesIO()
        self._digest = self._new_digest()

    def open(self) -> None:
        """Keeps what an earlier attempt left."""
        with self._lock:
            if self.closed.is_set():
                raise ValueError("the download was given up")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b")
            self._file.truncate(self.done)
            self._file.seek(0)
        while True:
            with self._lock:
                if not (chunk := self._file.read(_READ_BYTES)):
                    return self._vet_header()
            self._digest.update(chunk)

    def write(self, chunk: bytes) -> None:
        if self.done + len(chunk) > self.remote.size:
            raise OverlongError
        try:
            with self._lock:
                self._file.write(chunk)
                self._file.flush()
                self.done += len(chunk)
                self._vet_header()
        except (OSError, ValueError, MagError) as error:  # a closed file raises ValueError
            raise WriteError(error) from error
        self._digest.update(chunk)

    def tell(self) -> int:
        return self.done

    def seek(self, offset: int) -> None:
        """The client goes back only to the start, when a server sends whole files only."""
        self.done = offset

    def truncate(self) -> None:
        with self._lock:
            self._file.truncate(0)
            self.done, self._digest, self._vetted = 0, self._new_digest(), False

    def is_intact(self) -> bool:
        """Whether it has the hub's hash. If so, it is on the disk."""
        with self._lock:
            os.fsync(self._file.fileno())
        return self._digest.hexdigest() == self.remote.hash

    def close(self) -> None:
        self.closed.set()
        with self._lock, contextlib.suppress(OSError):  # a full disk has failed a write already
            self._file.close()

    def _vet_header(self) -> None:
        if not self._vetted and self.done >= min(_HEADER_BYTES, self.remote.size):
            self._vetted = True
            self._vet(self.path)

    def _new_digest(self) -> hashlib._Hash:
        git = len(self.remote.hash) == 40
        return hashlib.sha1(b"blob %d\0" % self.remote.size) if git else hashlib.sha256()
