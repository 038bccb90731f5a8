"""`mag logs`."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mag.cli.console import note
from mag.cli.log import log_file
from mag.cli.options import CLIENT, Url, with_settings
from mag.errors import MagError
from mag.settings import Settings
from mag.tui import text

if TYPE_CHECKING:
    from mag.tui.client import ControlClient

_POLL_SECONDS = 0.5

Batches = Iterator[Iterable[str]]  # the lines so far, and then at each step the new ones


@with_settings(*CLIENT)
def logs(
    settings: Settings,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing, until ^C.")
    ] = False,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, metavar="N", help="Only the last N lines.")
    ] = None,
    file: Annotated[
        bool, typer.Option("--file", help="Print mag.log: warnings and tracebacks of all runs.")
    ] = False,
    url: Url = None,
) -> None:
    """Print the server's requests, loads and faults. With no server, print the log file."""
    from mag.cli import running

    if file and url is not None:
        raise MagError("--file is this machine's log: leave out --file or --url")
    if not file and (url is not None or running.listening(settings)):
        batches = _events(running.connect(settings, url))
    else:
        absent = "" if file else f"no server is running on port {settings.port}, so "
        note(f"{absent}this is {log_file()}{'' if log_file().exists() else ', which is empty'}")
        batches = _file_lines(log_file())
    _print(deque(next(batches), tail))
    while follow:
        time.sleep(_POLL_SECONDS)
        _print(next(batches))


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(text.plain(line), flush=True)


def _events(client: "ControlClient") -> Batches:
    from mag.tui.frame import LogEntry, Page

    seen: set[LogEntry] = set()
    while True:
        entries = client.parse(Page, client.request("GET", "/mag/workbench/log")).log or ()
        yield [
            time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(entry.time))
            + f"{entry.level.upper()} {text.one_line(entry.message)}"
            for entry in entries
            if entry not in seen
        ]
        seen = set(entries)


def _file_lines(path: Path) -> Batches:
    """Whole lines only. A file that takes the place of the old one is read from its start."""
    inode, position = None, 0
    while True:
        try:
            with path.open("rb") as file:
                facts = os.fstat(file.fileno())
                if facts.st_ino != inode or facts.st_size < position:
                    inode, position = facts.st_ino, 0
                file.seek(position)
                *lines, unfinished = file.read().split(b"\n")
                position = file.tell() - len(unfinished)
        except (FileNotFoundError, NotADirectoryError):
            lines = []
        yield [line.decode(errors="replace") for line in lines]
