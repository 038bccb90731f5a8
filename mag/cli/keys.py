"""`mag keys`: a key for each person. It edits a file, which a running server follows."""

from __future__ import annotations

import contextlib
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from mag.cli.console import note, print_json, print_table
from mag.cli.options import Json
from mag.errors import MagError

if TYPE_CHECKING:
    from mag.server.access.keys import Entry

Name = Annotated[str, typer.Argument(metavar="NAME", help="The person.", show_default=False)]
Weight = Annotated[
    str | None, typer.Option(metavar="W", help="Their share of a busy device, against others' 1.")
]
MaxRunning = Annotated[
    str | None,
    typer.Option(metavar="N", help="Most replies that a model runs for them at once, or off."),
]
MaxRequests = Annotated[
    str | None,
    typer.Option(metavar="N", help="Most requests running or waiting, or off. More get 429."),
]

app = typer.Typer(rich_markup_mode=None, subcommand_metavar="COMMAND [ARGS]...")


@app.callback(invoke_without_command=True)
def _keys(context: typer.Context) -> None:
    """Give each person a key of their own. Changes are in force at once."""
    if context.invoked_subcommand is None:
        list_()


@app.command()
def add(
    name: Name,
    weight: Weight = None,
    max_running: MaxRunning = None,
    max_requests: MaxRequests = None,
) -> None:
    """Make a key for a new person, and print it, this once."""
    from mag.server.access import keys

    key, path = keys.new_key(), keys.keys_file()
    entry = keys.Entry.new(_normal(name), key)
    entry = _with_limits(entry, weight=weight, max_running=max_running, max_requests=max_requests)
    with keys.editing(path) as entries:
        if (index := _find(entries, name)) is not None:
            taken = entries[index].name
            raise MagError(f"{taken} has a key already: `mag keys rotate {taken}` replaces it")
        first = not path.exists()
        entries.append(entry)
    print(key)
    note(f"that is {entry.name}'s key: mag keeps only its hash, and cannot show it again")
    if first:
        note("from now on, other accounts and other machines need a key")


@app.command("list")
def list_(json: Json = False) -> None:
    """Show the people who have keys, with their weights and limits."""
    from mag.server.access import keys

    entries = keys.read_entries(keys.keys_file())
    if json:
        print_json([entry.model_dump(mode="json", exclude={"id", "sha256"}) for entry in entries])
    elif entries:
        print_table(
            ("NAME", "ADDED", "WEIGHT", "MAX RUNNING", "MAX REQUESTS"), map(_row, entries), 2
        )
    else:
        note("nobody has a key: make one with `mag keys add NAME`")


@app.command()
def remove(name: Name) -> None:
    """Take a person's key away, and end their running requests."""
    from mag.server.access import keys

    with _editing(name) as (entries, index):
        gone = entries.pop(index)
    note(f"removed {gone.name}'s key")
    if not entries:
        note(f"others still need a key: to let them in, delete {keys.keys_file()} and restart mag")


@app.command("set")
def set_(
    name: Name,
    weight: Weight = None,
    max_running: MaxRunning = None,
    max_requests: MaxRequests = None,
) -> None:
    """Change a person's weight or limits."""
    given = {"weight": weight, "max_running": max_running, "max_requests": max_requests}
    if all(value is None for value in given.values()):
        raise MagError("say what to change: --weight, --max-running or --max-requests")
    with _editing(name) as (entries, index):
        entry = entries[index] = _with_limits(entries[index], **given)
    note("{} has weight {}, max running {}, max requests {}".format(entry.name, *_row(entry)[2:]))


@app.command()
def rotate(name: Name) -> None:
    """Replace a lost key. The person keeps their cache, stored responses and limits."""
    from mag.server.access import keys

    key = keys.new_key()
    with _editing(name) as (entries, index):
        entries[index] = entries[index].model_copy(update={"sha256": keys.digest(key)})
    print(key)
    note(f"that is {entries[index].name}'s new key, and the old one no longer works")


@contextlib.contextmanager
def _editing(name: str) -> Iterator[tuple[list[Entry], int]]:
    """All entries, and the place of this person's."""
    from mag.server.access import keys

    with keys.editing(keys.keys_file()) as entries:
        if (index := _find(entries, name)) is None:
            if keys.KEY_PATTERN.search(name):
                raise MagError("give the person's name, not their key")
            raise MagError(f'nobody named "{name[:64]}" has a key: `mag keys list` shows who has')
        yield entries, index


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _find(entries: list[Entry], name: str) -> int | None:
    wanted = _normal(name).casefold()
    return next((i for i, entry in enumerate(entries) if entry.name.casefold() == wanted), None)


def _with_limits(entry: Entry, **given: str | None) -> Entry:
    from mag.server.access.keys import LEAST_WEIGHT, MOST_WEIGHT

    for name, text in given.items():
        if text is None:
            continue
        try:
            entry = entry.model_validate(dict(entry) | {name: None if text == "off" else text})
        except ValueError:
            wanted = "a whole number from 1, or off"
            if name == "weight":
                wanted = f"a number from {LEAST_WEIGHT} to {MOST_WEIGHT}"
            flag = name.replace("_", "-")
            raise MagError(f'--{flag} must be {wanted}, not "{text[:20]}"') from None
    return entry


def _row(entry: Entry) -> tuple[str, ...]:
    limits = (str(limit or "off") for limit in (entry.max_running, entry.max_requests))
    return entry.name, str(entry.added), f"{entry.weight:g}", *limits
