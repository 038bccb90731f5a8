"""Messages from the keyboard, with line editing, or else from a pipe."""

import sys
from collections.abc import Iterator

from mag.cli.console import note
from mag.errors import MagError
from mag.system.terminal import END_OF_INPUT, bind_keys, key_pending

_FIRST, _FURTHER = ">>> ", "... "
_FENCE = '"""'  # around a message of several lines, as in Ollama
_PASTE_SECONDS = 0.02  # within which the next line of a paste follows
_RECODE = "save it as UTF-8, or use iconv"
_GNU_KEYS = (
    "set enable-bracketed-paste on",  # which Python turns off
    r'"\e\C-m": "\C-v\C-j"',  # alt+enter breaks the line
)


def messages() -> Iterator[str]:
    """Until the end of the input. From a pipe, each line is one."""
    if sys.stdin.isatty():
        bind_keys(_GNU_KEYS)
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
            note(f"{END_OF_INPUT} or /bye leaves the chat")
        else:
            if message.strip():
                yield message


def as_text(content: bytes) -> str:
    """UTF-8, with or without its mark and with LF or CRLF. Other encodings are refused."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise MagError(f"the prompt is not UTF-8, at byte {error.start}: {_RECODE}") from None
    if "\0" in text:
        raise MagError(f"the prompt has zero bytes, as UTF-16 does: {_RECODE}")
    return text.replace("\r\n", "\n")


def _read() -> str:
    """A terminal that does not bracket a paste shows one by the speed of its lines."""
    could_be_paste = sys.stdin.isatty() and not key_pending(0)
    message = _line(_FIRST)
    while _open_fence(message) or (could_be_paste and key_pending(_PASTE_SECONDS)):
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
    return as_text(line).rstrip("\r\n")
