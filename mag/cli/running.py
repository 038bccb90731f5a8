"""The record of a running server, by which other `mag` commands find it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from mag import paths
from mag.errors import MagError
from mag.settings import Settings
from mag.system.signals import KILL

if TYPE_CHECKING:
    from mag.tui.client import ControlClient

log = logging.getLogger(__name__)

_VERSION = 1


@dataclass(frozen=True)
class Record:
    """A running server's process and address, as its file holds them."""

    pid: int
    born: float  # seconds after boot; with `pid` it names one process, though ids are reused
    url: str
    port: int
    version: int = _VERSION

    def process(self) -> psutil.Process | None:
        """`None` once the server has gone, cleanly or not."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(_birth(process) - self.born) < 1.5 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def _birth(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # steady when the clock is set


def _folder() -> Path:
    return paths.state_dir() / "servers" / socket.gethostname()  # machines may share a home


@contextlib.contextmanager
def recorded(url: str) -> Iterator[None]:
    record = Record(os.getpid(), _birth(psutil.Process()), url, int(url.rpartition(":")[2]))
    path = _folder() / f"{record.pid}.json"
    try:
        paths.write_atomically(path, json.dumps(asdict(record)).encode())
    except OSError as error:
        cause = f"cannot write to {path.parent} ({error.strerror})"
        log.warning("%s, so end this server with `%s %d`, not `mag stop`", cause, KILL, record.pid)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def records() -> list[Record]:
    found = []
    for path in sorted(_folder().glob("*.json")):
        with contextlib.suppress(OSError, ValueError, TypeError):
            record = Record(**json.loads(path.read_bytes()))
            if record.version == _VERSION and record.process():
                found.append(record)
    return found


def find(port: int) -> Record | None:
    return next((record for record in records() if record.port == port), None)


def listening(settings: Settings) -> str | None:
    """The URL of whatever has the settings' port, which need not be mag."""
    if record := find(settings.port):
        return record.url
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    try:
        socket.create_connection((host, settings.port), timeout=1).close()
    except (OSError, UnicodeError):
        return None
    return f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"


def absent(port: int) -> MagError:
    others = ", ".join(f"--port {record.port}" for record in records())
    fix = f"try {others}" if others else "start one with `mag` or `mag serve`"
    return MagError(f"no server is running on port {port}: {fix}")


def connect(settings: Settings, url: str | None = None) -> ControlClient:
    """To `url` if one is given, or else to the server on the settings' port."""
    if url is not None:
        from mag.agents.discovery import base_url

        url = base_url(url)
    elif (url := listening(settings)) is None:
        raise absent(settings.port)
    from mag.tui.client import ControlClient

    return ControlClient(url, settings.api_key)
