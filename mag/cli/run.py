"""`mag run`."""

import queue
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from mag.cli.chat import MaxTokens, Temperature, check_temperature, open_chat
from mag.cli.console import note
from mag.cli.options import ENGINE, Model, as_options, with_settings
from mag.cli.prompting import as_text
from mag.errors import MagError
from mag.settings import Settings
from mag.tui import text

if TYPE_CHECKING:
    from mag.chat.events import Delta
    from mag.engine import Engine, Event, Finished, Request


@with_settings(*ENGINE)
def run(
    settings: Settings,
    context_: typer.Context,
    model: Model,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="[PROMPT]",
            help="The message; - reads stdin. Default: what is piped in, or else a chat.",
            show_default=False,
        ),
    ] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
) -> None:
    """Print one reply. Reasoning and figures go to stderr."""
    if prompt is None and sys.stdin.isatty():
        fields = {"max_tokens": max_tokens, "temperature": temperature}
        return open_chat(settings, context_.params, model, fields)
    check_temperature(temperature)
    prompt = "-" if prompt is None else prompt
    content = sys.stdin.buffer.read() if prompt == "-" else prompt.encode(errors="surrogateescape")
    message = as_text(content)
    if not message.strip():
        raise MagError("the prompt is empty")

    from mag.chat import ChatFormat, Conversation, Message
    from mag.cli import choice
    from mag.engine import Engine, EngineOptions, Finished, Request, SamplingOptions, Token
    from mag.tui import wording

    engine = Engine(as_options(EngineOptions, settings, tune=False))
    served = choice.add(engine, model)
    chat, conversation = ChatFormat(served.tokenizer), Conversation((Message("user", message),))
    rendered = chat.prompt(conversation, served.context - 1)
    parser, printer = chat.parser(conversation, rendered), _Printer()
    sampling = SamplingOptions(temperature=temperature)
    # A reply that nobody will follow up is not worth a place in the disk cache.
    request = Request(served.id, rendered.tokens, max_tokens, sampling, reuse_prefix=False)
    with engine:
        choice.load(engine, served)
        if limits := wording.pacing(engine.snapshot):  # remembered, perhaps from long ago
            note(f"limited to {limits}; `mag limit` changes that")
        for event in _events(engine, request):
            if isinstance(event, Token):
                printer.write(parser.feed(event.text))
            elif isinstance(event, Finished):
                printer.write(parser.finish(event.text, whole=event.reason == "stop"))
                printer.end_line()
                _conclude(event)


def _events(engine: "Engine", request: "Request") -> Iterator["Event"]:
    """Ends with `Finished`."""
    from mag.engine import Finished

    batches: queue.SimpleQueue[Sequence[Event]] = queue.SimpleQueue()
    engine.submit(request, batches.put)
    while True:
        for event in batches.get():
            yield event
            if isinstance(event, Finished):
                return


class _Printer:
    """Text to stdout and reasoning to stderr, each ending its line before the other begins."""

    def __init__(self) -> None:
        self._stream: TextIO | None = None

    def write(self, deltas: Iterable["Delta"]) -> None:
        from mag.chat.events import Reasoning, Text

        for delta in deltas:
            if isinstance(delta, Text | Reasoning):
                stream = sys.stdout if isinstance(delta, Text) else sys.stderr
                if stream is not self._stream:
                    self.end_line()
                self._stream = stream
                part = text.plain(delta.text) if stream.isatty() else delta.text
                stream.buffer.write(part.encode(stream.encoding, "replace"))
                stream.flush()

    def end_line(self) -> None:
        if self._stream is not None:
            print(file=self._stream, flush=True)


def _conclude(end: "Finished") -> None:
    if end.reason in ("error", "cancelled"):
        raise MagError(end.error or "the reply was cancelled")
    usage = end.usage
    decoded = usage.output_tokens - 1  # the first token comes from the prefill
    note(
        text.joined(
            f"{usage.prompt_tokens:,} tokens in, {usage.output_tokens:,} out",
            f"{text.rate(decoded / end.decode_seconds)} tok/s" if end.decode_seconds else None,
            "cut off at the token limit" if end.reason == "length" else None,
        )
    )
