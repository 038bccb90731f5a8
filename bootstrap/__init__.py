"""Installs mag into the clone's .venv, with the build of torch that fits the machine.

It needs no root, and nothing but the standard library of Python 3.8. mag itself needs 3.11.
"""

from __future__ import annotations

import sys
from pathlib import Path

CLONE = Path(__file__).resolve().parents[1]
COMMAND = f"{'py' if sys.platform == 'win32' else 'python3'} -m bootstrap"


class InstallError(Exception):
    """Its message names the cause, and ends with the one command that mends it."""

    def __init__(self, cause: str, command: str) -> None:
        super().__init__(f"{cause}. Run:\n\n    {command}\n")
