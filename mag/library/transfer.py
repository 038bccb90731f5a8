"""One file's bytes, carried on from where the last attempt ended, and checked against its hash.

The hub's client starts a killed download again, so mag asks for the ranges itself.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mag.errors import MagError, cause_of

_CHUNK_BYTES = 1 << 20
_RANGE_BYTES = 8 << 30  # the hub refuses to send more than 50 GB in one reply
_PAUSES = (0.2, 1.0, 3.0)  # seconds before each further try, while none brings a byte
_SILENT_SECONDS = 30


@dataclass(frozen=True)
class RemoteFile:
    """A file to download, with its size and hash."""

    name: str
    url: str
    size: int
    hash: str  # SHA-256 of a large file, or Git's SHA-1 of a small one


class _InterruptedError(Exception):
    """The connection failed in a way that another try may fix."""


class _StartAgainError(Exception):
    """The server sends whole files only."""


def resumable_bytes(remote: RemoteFile, partial: Path) -> int:
    size = partial.stat().st_size if partial.exists() else 0
    return size if size <= remote.size else 0


def transfer(remote: RemoteFile, partial: Path, report: Callable[[int], None]) -> None:
    """On return `partial` is whole, checked and on the disk. `report` may raise to give up."""
    if start := resumable_bytes(remote, partial):
        try:
            if _complete(remote, partial, start, report):
                return
        except _StartAgainError:
            pass
    try:
        if _complete(remote, partial, 0, report):
            return
    except _StartAgainError:
        raise MagError(f"the download of {remote.name} broke off: try again") from None
    partial.unlink()
    raise MagError(f"{remote.name} arrived damaged, with the wrong size or hash: try again")


def _complete(remote: RemoteFile, partial: Path, done: int, report: Callable[[int], None]) -> bool:
    """Keeps the first `done` bytes, fetches the rest, and says whether the whole is right."""
    git = len(remote.hash) == 40
    digest = hashlib.sha1(b"blob %d\0" % remote.size) if git else hashlib.sha256()
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("a+b") as file:
        file.truncate(done)
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
            report(done)
        pauses = list(_PAUSES)
        while done < remote.size:
            try:
                for chunk in _chunks(remote, done):
                    if (done := done + len(chunk)) > remote.size:
                        return False
                    file.write(chunk)
                    file.flush()
                    digest.update(chunk)
                    pauses = list(_PAUSES)
                    report(done)
            except _InterruptedError as error:
                if not pauses:
                    fix = "try again, and it carries on from there"
                    problem = f"the download of {remote.name} broke off ({error})"
                    raise MagError(f"{problem}: {fix}") from error
                time.sleep(pauses.pop(0))
        os.fsync(file.fileno())
    return digest.hexdigest() == remote.hash


def _chunks(remote: RemoteFile, start: int) -> Iterator[bytes]:
    """The client's session keeps the token from the host that it is redirected to."""
    from huggingface_hub import constants, errors, get_session, utils

    headers = utils.build_hf_headers() | {"Accept-Encoding": "identity"}  # type: ignore[attr-defined]
    if start or remote.size > _RANGE_BYTES:
        headers["Range"] = f"bytes={start}-{min(start + _RANGE_BYTES, remote.size) - 1}"
    timeout = max(_SILENT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    try:
        with get_session().stream(
            "GET", remote.url, headers=headers, timeout=timeout, follow_redirects=True
        ) as reply:
            if reply.status_code in (408, 429) or reply.status_code >= 500:
                raise _InterruptedError(f"HTTP {reply.status_code}")
            utils.hf_raise_for_status(reply)  # type: ignore[attr-defined]
            if start and reply.status_code != 206:
                raise _StartAgainError
            yield from reply.iter_bytes()
            if not reply.num_bytes_downloaded:
                raise _InterruptedError("an empty reply")
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise MagError(f"the hub refused to send {remote.name}: HTTP {status}") from error
    except (_InterruptedError, _StartAgainError):
        raise
    except Exception as error:  # which HTTP library raises it depends on the client's version
        raise _InterruptedError(cause_of(error)) from error
