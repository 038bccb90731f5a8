"""Results go to stdout, and notes and failures to stderr."""

import contextlib
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Literal

from mag.tui import text


def note(message: str) -> None:
    with contextlib.suppress(OSError):  # a server outlives its terminal
        print(text.one_line(message), file=sys.stderr, flush=True)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(
    titles: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1, *, fold: bool = True
) -> None:
    """The first `left` columns are words, and the others figures.

    On a narrow terminal the first column folds. Without `fold` it stays whole, to be copied.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(titles):
        justify: Literal["left", "right"] = "left" if index < left else "right"
        table.add_column(
            Text(text.one_line(title)), justify=justify, no_wrap=index > 0, overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(text.one_line(cell)) for cell in row))
    Console(width=None if fold and sys.stdout.isatty() else 10_000).print(table)
