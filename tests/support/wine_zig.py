"""Stands in for Windows' `ziglang` under tests/wine.sh, since zig locks files as Wine cannot.

Linux's zig gets the same arguments, and builds for Windows. Wine can start a Linux program but not
wait for it, so the output and the status come back in files.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = os.environ["MAG_TEST_WINE_DIR"]


def on_linux(argument):
    """Each drive is a link in the prefix."""
    if not (path := re.fullmatch(r"(-I)?([A-Za-z]):([\\/].*)", argument)):
        return argument
    option, drive, rest = path[1] or "", path[2].lower(), path[3].replace("\\", "/")
    return f"{option}{ROOT}/home/prefix/dosdevices/{drive}:{rest}"


with tempfile.TemporaryDirectory() as name:
    zig = [f"{ROOT}/zig/ziglang/zig", sys.argv[1], "-target", "x86_64-windows-gnu"]
    command = shlex.join([*zig, *map(on_linux, sys.argv[2:])])
    script, status = Path(name, "script"), Path(name, "status")
    script.write_bytes(
        f"cd {shlex.quote(on_linux(name))}; export ZIG_GLOBAL_CACHE_DIR={ROOT}/zig/cache\n"
        f"{command} >output 2>&1; echo $? >draft; mv draft status\n".encode()
    )
    subprocess.run(["start.exe", "/unix", "/bin/sh", on_linux(str(script))], check=True)
    while not status.exists():
        time.sleep(0.05)
    sys.stdout.buffer.write(Path(name, "output").read_bytes())
    sys.exit(int(status.read_bytes()))
