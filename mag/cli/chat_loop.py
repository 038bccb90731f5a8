"""A chat in the terminal: messages in, and replies out as they come."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from mag.cli import prompting
from mag.cli.console import note
from mag.errors import MagError
from mag.system.terminal import END_OF_INPUT, keys_unechoed
from mag.tui import text
from mag.tui.chat.conversation import COMMANDS, Chat, ChatTurn, command_in, unknown_command
from mag.tui.chat.layout import ReplyLayout, thought_lines

Answer = Callable[[Chat, ChatTurn], None]  # fills in the turn; ^C must end its request

_FRAME_SECONDS = 0.1
_KEYS = {
    "^C": "Stop a reply, or drop what is typed",
    "alt+enter": 'Break the line. A paste, or text between """, may have several too',
}


def converse(chat: Chat, answer: Answer) -> None:
    """From a pipe, a failed turn ends the chat, since later ones would build on it."""
    if sys.stdin.isatty():
        note(f"{chat.model} · /help lists the commands · {END_OF_INPUT} leaves")
    for message in prompting.messages():
        if (command := command_in(message)) == "/bye":
            return
        if command:
            _obey(chat, command)
            continue
        chat.turns.append(turn := ChatTurn(message))
        with keys_unechoed(), _following(chat, turn):
            try:
                answer(chat, turn)
            except KeyboardInterrupt:
                turn.ending = turn.ending or "stopped"
                if not sys.stdin.isatty():
                    raise
        if turn.ending == "failed" and not sys.stdin.isatty():
            raise MagError(turn.problem)


def _obey(chat: Chat, command: str) -> None:
    match command:
        case "/clear":
            chat.turns.clear()
            note("This is a new conversation.")
        case "/undo":
            chat.undo()
            note(f"The conversation now has {text.counted(len(chat.answered), 'turn')}.")
        case "/reasoning":
            chat.unfolded, console = not chat.unfolded, Console(stderr=True)
            if chat.unfolded and chat.turns and (reasoning := chat.turns[-1].reasoning.strip()):
                _print(console, thought_lines(reasoning, console.width))
            note(f"Reasoning is {'shown' if chat.unfolded else 'folded'} from now on.")
        case "/help":
            for name, meaning in (COMMANDS | _KEYS).items():
                print(f"  {name:<12}{meaning}", file=sys.stderr)
        case _:
            note(unknown_command(command))


@contextlib.contextmanager
def _following(chat: Chat, turn: ChatTurn) -> Iterator[None]:
    """A thread draws, so that a ^C never lands in the middle of a frame."""
    ended, faults = threading.Event(), list[Exception]()

    def frames() -> Iterator[bool]:
        while not ended.wait(_FRAME_SECONDS):
            yield False
        yield True

    def follow() -> None:
        try:
            (_draw if sys.stdout.isatty() else _stream)(chat, turn, frames())
        except Exception as error:  # such as a closed pipe
            faults.append(error)

    (thread := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        while thread.is_alive():
            with contextlib.suppress(KeyboardInterrupt):  # one more, for a reply that has ended
                thread.join()
    if faults:
        raise faults[0]


def _draw(chat: Chat, turn: ChatTurn, frames: Iterator[bool]) -> None:
    """Settled lines go to the scrollback, and only the last block is redrawn."""
    console = Console()
    layout = ReplyLayout(chat, turn, console.width, "/reasoning")
    options = {"auto_refresh": False, "redirect_stdout": False, "transient": True}
    with Live(Group(), console=console, **options) as live:  # type: ignore[arg-type]
        for ended in frames:
            settled, unsettled = layout.advance(ended=ended)
            live.update(Group(*_fitted(console, unsettled[2 - console.height :])))
            _print(console, settled)
            live.refresh()
    console.print()


def _print(console: Console, lines: list[Text]) -> None:
    if lines:
        console.print(Group(*_fitted(console, lines)))


def _fitted(console: Console, lines: list[Text]) -> list[Text]:
    """With a question mark for each character that the terminal's encoding lacks."""
    for line in lines:
        line.plain = line.plain.encode(console.encoding, "replace").decode(console.encoding)
    return lines


def _stream(chat: Chat, turn: ChatTurn, frames: Iterator[bool]) -> None:
    """To a pipe or a file, only the reply's own text. The rest goes to stderr."""
    written = 0
    for ended in frames:
        new = turn.text[written:]
        written += len(new)
        new += "\n" * (ended and bool(written))
        sys.stdout.buffer.write(new.encode(sys.stdout.encoding, "replace"))
        sys.stdout.flush()
    if chat.unfolded and turn.reasoning:
        print(text.plain(turn.reasoning), file=sys.stderr)
    raised = turn.ending == "failed" and not sys.stdin.isatty()
    for words in () if raised else (chat.figures(turn), chat.warning(turn)):
        if words:
            note(words)
