"""Messages from the keyboard, with line editing, or else from a pipe."""

import contextlib
import select
import sys
import termios
from collections.abc import Iterator

from mag.cli.console import note

_FIRST, _FURTHER = ">>> ", "... "
_FENCE = '"""'  # around a message of several lines, as in Ollama
_PASTE_SECONDS = 0.02  # within which the next line of a paste follows
_GNU_KEYS = (
    "set enable-bracketed-paste on",  # which Python turns off
    r'"\e\C-m": "\C-v\C-j"',  # alt+enter breaks the line
)


def messages() -> Iterator[str]:
    """Until the end of the input. From a pipe, each line is one."""
    if sys.stdin.isatty():
        _edit_lines()
    while True:
        try:
            message = _read()
        except EOFError:
            print(end="\n" * sys.stdin.isatty(), file=sys.stderr)
            return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print(file=sys.stderr)
            note("^D or /bye leaves the chat")
        else:
            if message.strip():
                yield message


@contextlib.contextmanager
def keys_unechoed() -> Iterator[None]:
    """What is typed meanwhile waits for the next prompt, and does not land in a reply."""
    if not sys.stdin.isatty():
        yield
        return
    usual = termios.tcgetattr(sys.stdin)
    termios.tcsetattr(
        sys.stdin, termios.TCSANOW, [*usual[:3], usual[3] & ~termios.ECHO, *usual[4:]]
    )
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


def _edit_lines() -> None:
    with contextlib.suppress(ImportError):  # some builds of Python have no line editor
        import readline

        for binding in () if "libedit" in (readline.__doc__ or "") else _GNU_KEYS:
            readline.parse_and_bind(binding)


def _read() -> str:
    """A terminal that does not bracket a paste shows one by the speed of its lines."""
    could_be_paste = sys.stdin.isatty() and not _pending(0)
    message = _line(_FIRST)
    while _open_fence(message) or (could_be_paste and _pending(_PASTE_SECONDS)):
        try:
            message += "\n" + _line(_FURTHER)
        except EOFError:
            break
    if (bare := message.strip()).startswith(_FENCE) and bare.count(_FENCE) > 1:
        return bare[3:-3].strip("\n") if bare.endswith(_FENCE) else message
    return message


def _open_fence(message: str) -> bool:
    return message.startswith(_FENCE) and message.count(_FENCE) % 2 == 1


def _line(prompt: str) -> str:
    if sys.stdin.isatty() and sys.stdout.isatty():
        return input(prompt).encode(errors="surrogateescape").decode(errors="replace")
    print(end=prompt * sys.stdin.isatty(), file=sys.stderr, flush=True)
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return line.decode("utf-8-sig", "replace").rstrip("\r\n")


def _pending(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])
