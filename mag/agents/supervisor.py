"""Waits for an agent that runs on a view, and then writes back what it saved.

`mag launch` replaces itself with this program, since other accounts can read a command line, and
its own may have `--api-key`. The arguments are AGENT VIEW LOCK and then the agent's command.
"""

import logging
import os
import sys
from pathlib import Path

from mag import paths
from mag.agents.catalog import find
from mag.agents.views import FolderView
from mag.system.processes import supervise

log = logging.getLogger(__name__)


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
        status = supervise(command, os.environ)  # and no signal cuts the write-back short
        view.close()
    except OSError as error:
        log.error("%s: %s", error.filename or folder, paths.trouble(error))
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
