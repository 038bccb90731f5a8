"""`mag` as a real process, with or without a terminal."""

import contextlib
import os
import re
import select
import subprocess
import sys
import time

import psutil
import pytest

from mag.cli import running

MAG = (sys.executable, "-m", "mag")
PATIENCE = 120  # seconds before a test gives up; nothing is timed


def mag(*arguments, **options):
    command = [*MAG, *map(str, arguments)]
    options = {"capture_output": True, "encoding": "utf-8", "timeout": PATIENCE} | options
    return subprocess.run(command, **options)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


def record_of(process):
    def look():
        assert process.poll() is None, "mag ended early"
        return next((record for record in running.records() if record.pid == process.pid), None)

    return wait_for(look)


@contextlib.contextmanager
def started(*arguments, **options):
    with subprocess.Popen([*MAG, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Terminal:
    """The user's end of an 80x24 terminal on which `mag` runs."""

    def __init__(self, *arguments):
        self._arguments, self._seen, self._stack = arguments, b"", contextlib.ExitStack()
        self._servers = set()

    def __enter__(self):
        fcntl, termios = map(pytest.importorskip, ("fcntl", "termios"))
        master, slave = os.openpty()
        self._master = self._stack.enter_context(os.fdopen(master, "r+b", buffering=0))
        self._name = os.ttyname(slave)
        termios.tcsetwinsize(slave, (24, 80))
        options = {
            "env": os.environ | {"TERM": "xterm-256color", "COLUMNS": "80", "LINES": "24"},
            "start_new_session": True,
            "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        } | dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        self.process = self._stack.enter_context(started(*self._arguments, **options))
        os.close(slave)
        return self

    def __exit__(self, *exception):
        with self._stack:
            for server in {*self._servers, *self._children()}:
                with contextlib.suppress(psutil.Error):
                    server.kill()

    def _children(self):
        with contextlib.suppress(psutil.Error):
            if self.process.poll() is None:
                return psutil.Process(self.process.pid).children()
        return []

    def server(self):
        """The record of the server that this workbench starts. It is killed with the terminal."""

        def look():
            assert self.process.poll() is None, self._read()[-2000:]
            self._servers.update(self._children())
            own = {child.pid for child in self._servers}
            return next((record for record in running.records() if record.pid in own), None)

        return wait_for(look)

    def _read(self):
        with contextlib.suppress(OSError):
            while select.select([self._master], [], [], 0)[0] and (
                data := self._master.read(65536)
            ):
                self._seen += data
        return re.sub(r"\x1b\[[0-9;?<>$]*[a-zA-Z]", "", self._seen.decode(errors="replace"))

    @property
    def raw(self):
        """All that has been read, with its escape codes."""
        return self._seen

    def expect(self, words):
        def look():
            ended = self.process.poll() is not None
            shown = self._read()
            assert words in shown or not ended, shown[-2000:]
            return words in shown

        wait_for(look)

    def press(self, keys):
        self._servers.update(self._children())
        self._master.write(keys.encode())

    def wait(self):
        wait_for(lambda: self._read() is not None and self.process.poll() is not None)
        return self.process.returncode

    def stall(self):
        """As a link does that has stopped carrying data: the next write blocks."""
        import termios

        peer = os.open(self._name, os.O_RDWR | os.O_NOCTTY)
        termios.tcflow(peer, termios.TCOOFF)
        os.close(peer)

    def hang_up(self):
        self._master.close()
