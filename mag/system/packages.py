"""The command that adds a package to the environment that mag runs in."""

import shlex
import subprocess
import sys
from importlib.util import find_spec


def install_command(*arguments: str) -> str:
    """As the user's shell takes it. An environment without pip is taken for one of uv's."""
    if find_spec("pip"):
        words = [sys.executable, "-m", "pip", "install", *arguments]
    else:
        words = ["uv", "pip", "install", "--python", sys.executable, *arguments]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
