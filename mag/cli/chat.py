"""`mag chat`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mag.cli.console import note
from mag.cli.meter import Meter
from mag.cli.options import CLIENT, ENGINE, Url, as_options, model_argument, with_settings
from mag.errors import MagError
from mag.settings import Settings, flag

if TYPE_CHECKING:
    from mag.cli.chat_loop import Answer
    from mag.tui.chat.conversation import Chat, ChatTurn
    from mag.tui.client import ControlClient

MaxTokens = Annotated[int | None, typer.Option(min=1, metavar="N", help="The longest reply.")]
Temperature = Annotated[
    float | None, typer.Option(min=0, metavar="T", help="Default: the model's own.")
]


@with_settings(*ENGINE, *CLIENT)
def chat(
    settings: Settings,
    context_: typer.Context,
    model: Annotated[
        str | None, model_argument("Default: the server's default, or else the last served.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    url: Url = None,
) -> None:
    """Talk with a model, through the running server if there is one."""
    fields = {"max_tokens": max_tokens, "temperature": temperature}
    open_chat(settings, context_.params, model, fields, system, url)


def check_temperature(temperature: float | None) -> None:
    if temperature is not None and not math.isfinite(temperature):
        raise MagError(f"--temperature must be a number from 0, not {temperature}")


def open_chat(
    settings: Settings,
    typed: Mapping[str, Any],
    model: str | None,
    fields: Mapping[str, Any],
    system: str | None = None,
    url: str | None = None,
) -> None:
    """`typed` has the command's flags, and `fields` are those of Chat Completions."""
    from mag.cli import running
    from mag.cli.chat_loop import converse
    from mag.tui.chat.conversation import Chat

    check_temperature(fields["temperature"])
    flags = {name: typed[name] for name in ENGINE if typed[name] is not None}
    chat = Chat(system=system, fields={k: v for k, v in fields.items() if v is not None})
    if url is None and not running.listening(settings):
        with _in_this_process(settings, flags, chat, model) as answer:
            converse(chat, answer)
        return
    client = running.connect(settings, url)
    if flags:
        raise MagError(
            f"{flag(next(iter(flags)))} cannot change the server that is running at "
            f"{client.url}: leave it out, or end the server with `mag stop`"
        )
    converse(chat, _on_server(client, chat, model, settings, url))


def _on_server(
    client: ControlClient, chat: Chat, model: str | None, settings: Settings, url: str | None
) -> Answer:
    """A model that the server lacks is loaded beside its default, which other clients rely on."""
    import asyncio

    from mag.cli.loading import for_server, load_on
    from mag.tui.chat.remote import NotServedError, RemoteModel
    from mag.tui.client import ForbiddenError

    remote = RemoteModel(client.url, client.api_key)
    try:
        found = asyncio.run(remote.find(model and for_server(model, settings, url)))
    except NotServedError as absence:
        if model is None:
            raise
        try:
            found = asyncio.run(remote.find(load_on(client, model, settings, url)))
        except ForbiddenError:
            raise absence from None
    chat.model, chat.context = found
    return lambda chat, turn: asyncio.run(remote.answer(chat, turn))


@contextlib.contextmanager
def _in_this_process(
    settings: Settings, flags: Mapping[str, Any], chat: Chat, model: str | None
) -> Iterator[Answer]:
    from mag.cli import choice
    from mag.engine import Engine, EngineOptions, PromptTooLongError
    from mag.llm import LLM, Completion, Reasoning, Text
    from mag.tui import wording

    def answer(chat: Chat, turn: ChatTurn) -> None:
        try:
            for event in llm.stream(chat.messages(turn), **chat.fields):
                if isinstance(event, Reasoning):
                    turn.add(event.text, "")
                elif isinstance(event, Text):
                    turn.add("", event.text)
                elif isinstance(event, Completion):
                    turn.ending = "length" if event.finish_reason == "length" else "stop"
                    turn.prompt_tokens = event.usage.prompt_tokens
                    turn.output_tokens = event.usage.output_tokens
        except MagError as error:
            too_long = isinstance(error, PromptTooLongError) or getattr(error, "overflow", None)
            turn.fail(chat.overflow() if too_long else str(error))

    # An engine that is never started: with it a download shows its progress.
    scout = Engine(as_options(EngineOptions, settings))
    served = choice.add(scout, model)
    with Meter() as meter:
        meter.show(f"loading {served.id}")
        llm = LLM(
            model or (served.id if served.tables else served.path), **flags, tune=False, idle=0
        )
    with llm:
        chat.model, chat.context = served.id, llm.context
        if limits := wording.pacing(scout.snapshot):  # remembered, perhaps from long ago
            note(f"limited to {limits}; `mag limit` changes that")
        yield answer
