"""Waits for an agent that runs on a view, and then writes back what it saved.

`mag launch` replaces itself with this program, since other accounts can read a command line, and
its own may have `--api-key`. The arguments are AGENT VIEW LOCK and then the agent's command.
"""

import contextlib
import logging
import os
import signal
import sys
from pathlib import Path

from mag import paths
from mag.agents.catalog import find
from mag.agents.views import FolderView

log = logging.getLogger(__name__)

_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED = (*_FROM_KEYS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class _Printable(logging.Formatter):
    """Messages name files whose names the agent chose."""

    def format(self, record: logging.LogRecord) -> str:
        return "mag: " + "".join(c if c.isprintable() else "?" for c in record.getMessage())


def main(agent: str, folder: str, lock: str, *command: str) -> int:
    """The agent's exit status."""
    (handler := logging.StreamHandler()).setFormatter(_Printable())
    logging.basicConfig(handlers=[handler])
    view, status = FolderView(find(agent), Path(folder), int(lock)), 1
    try:
        status = _supervise(command)
        view.close()
    except OSError as error:
        log.error("%s: %s", error.filename or folder, paths.trouble(error))
    return status


def _supervise(command: tuple[str, ...]) -> int:
    """Signals go to the agent, and from here on none of them cuts the write-back short."""
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    child = os.posix_spawn(command[0], command, os.environ, setsigdef=ignored_by_python)
    running = True

    def forward(number: int, _: object) -> None:
        if running and not (number in _FROM_KEYS and _in_foreground()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, number)

    for number in _FORWARDED:
        signal.signal(number, forward)
    while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
        if os.WSTOPSIG(status) == signal.SIGTSTP:  # it suspended itself, and the shell waits for us
            os.kill(os.getpid(), signal.SIGTSTP)
            os.kill(child, signal.SIGCONT)
    running, code = False, os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _in_foreground() -> bool:
    """Then the terminal sends its keys' signals to the agent as well."""
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
