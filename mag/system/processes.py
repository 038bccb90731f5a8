"""Finding a program, starting one that outlives its terminal, and handing over to one."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

if sys.platform == "win32":
    import re
    import subprocess

    from mag.errors import MagError, quoted

    # With a hidden console, and not with none: its own children would each open a window.
    DETACHED: Mapping[str, Any] = {
        "creationflags": subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    }
    _SCRIPTS = (".cmd", ".bat")

    def find_program(name: str) -> str | None:
        """`shutil.which` would look in the working directory first, which may be a stranger's."""
        folders = filter(Path.is_absolute, map(Path, os.get_exec_path()))
        files = (folder / f"{name}{end}" for folder in folders for end in (".exe", *_SCRIPTS))
        return next((str(file) for file in files if os.path.isfile(file)), None)  # noqa: PTH113

    def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
        sys.exit(supervise(command, environment))

    def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
        """The console sends ^C to the child as well."""
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        if not command[0].lower().endswith(_SCRIPTS):
            return subprocess.call(command, env=environment)
        shell = Path(os.environ["SYSTEMROOT"], "System32", "cmd.exe")
        line = " ".join(map(_for_script, command))
        return subprocess.call(f'"{shell}" /d /v:off /s /c "{line}"', env=environment)

    def _for_script(argument: str) -> str:
        """npm installs programs as scripts. cmd.exe would run what follows an unquoted `&`."""
        if found := re.search(r"[%\r\n]", argument):
            raise MagError(
                f"cmd.exe would not pass on the {found[0]!r} in {quoted(argument)}: "
                "leave it out, or use `mag connect`"
            )
        return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", argument).replace('"', '""') + '"'

else:
    import contextlib
    import shutil

    DETACHED: Mapping[str, Any] = {"start_new_session": True}  # keywords for `Popen`
    _FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
    _FORWARDED = (*_FROM_KEYS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

    def find_program(name: str) -> str | None:
        return shutil.which(name)

    def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
        """Replace this process. On Windows, wait for the program and end with its status."""
        os.execve(command[0], list(command), environment)

    def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
        """The program's status. Signals go to it, and from here on none ends this process."""
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        child = os.posix_spawn(command[0], list(command), environment, setsigdef=ignored_by_python)
        running = True

        def forward(number: int, _: object) -> None:
            if running and not (number in _FROM_KEYS and _in_foreground()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, number)

        for number in _FORWARDED:
            signal.signal(number, forward)
        while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
            if os.WSTOPSIG(status) == signal.SIGTSTP:  # it suspended itself: the shell waits for us
                os.kill(os.getpid(), signal.SIGTSTP)
                os.kill(child, signal.SIGCONT)
        running, code = False, os.waitstatus_to_exitcode(status)
        return code if code >= 0 else 128 - code

    def _in_foreground() -> bool:
        """Then the terminal sends its keys' signals to the child as well."""
        with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
        return False
