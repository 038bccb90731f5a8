"""The keyboard and the standard streams."""

import contextlib
import sys
from collections.abc import Iterable, Iterator

if sys.platform == "win32":
    import io
    import msvcrt
    import os
    import time

    END_OF_INPUT = "^Z"

    def prepare_streams() -> None:
        """A pipe or a file would get a legacy code page, which lacks most characters, and CRLF."""
        encoding = None if os.environ.get("PYTHONIOENCODING") else "utf-8"
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding=encoding, errors="replace", newline="\n")

    @contextlib.contextmanager
    def keys_unechoed() -> Iterator[None]:
        """A console echoes keys only while they are read."""
        yield

    def bind_keys(bindings: Iterable[str]) -> None:
        """The console edits lines itself."""

    def key_pending(seconds: float) -> bool:
        if not msvcrt.kbhit():
            time.sleep(seconds)
        return bool(msvcrt.kbhit())

else:
    import select
    import termios

    END_OF_INPUT = "^D"  # the key

    def prepare_streams() -> None:
        """The locale says what they take."""

    @contextlib.contextmanager
    def keys_unechoed() -> Iterator[None]:
        """What is typed meanwhile waits for the next prompt, and does not land in a reply."""
        if not sys.stdin.isatty():
            yield
            return
        usual = termios.tcgetattr(sys.stdin)
        quiet = [*usual[:3], usual[3] & ~termios.ECHO, *usual[4:]]
        termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
        try:
            yield
        finally:
            with contextlib.suppress(termios.error):  # the terminal may be gone
                termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)

    def bind_keys(bindings: Iterable[str]) -> None:
        """Turn on line editing for `input`. The bindings are for GNU Readline."""
        with contextlib.suppress(ImportError):  # some builds of Python have no line editor
            import readline

            for binding in () if "libedit" in (readline.__doc__ or "") else bindings:
                readline.parse_and_bind(binding)

    def key_pending(seconds: float) -> bool:
        """Whether input is there to be read, or comes within that time."""
        return bool(select.select([sys.stdin], [], [], seconds)[0])
