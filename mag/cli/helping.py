"""Help and complaints about a command line, in mag's words and not in Python's."""

import difflib
import re
from typing import Any

import typer
from typer.core import TyperCommand

from mag.validation import first_problem

_TYPE = re.compile(r" <(str|list\[str\])>$")
_RANGE = re.compile(r"(?:(\d+)<=)?x([<>])=(\d+)")
_CHOICES = re.compile(r"(.*) is not one of ('.*')\.")


class PlainCommand(TyperCommand):
    """A command whose help shows no types and no inequalities."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        pieces = super().collect_usage_pieces(ctx)
        shown = (piece.strip("{}").replace("...]...", "...]") for piece in pieces)
        return [re.sub(r"^\[(\[.*\])\]", r"\1", piece) for piece in shown if piece != "[]..."]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind in ("argument", "option"):
            own = (each for each in self.get_params(ctx) if each.param_type_name == kind)
            records = filter(None, (each.get_help_record(ctx) for each in own))
            rows = [(_TYPE.sub("", name), _RANGE.sub(_range, about)) for name, about in records]
            if rows:
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl(rows)


def _range(match: re.Match[str]) -> str:
    least, sign, bound = match.groups()
    return f"{least} to {bound}" if least else f"at {'least' if sign == '>' else 'most'} {bound}"


def complaint(error: typer.TyperException) -> str:
    """What is wrong with a command line, and the way on."""
    if isinstance(error, typer.BadParameter) and (wrong := _wrong_value(error)):
        return wrong
    context = getattr(error, "ctx", None)
    command = context.command_path.partition(" ")[2] if context else ""
    where = f"`mag help {command}`" if command else "`mag help`"
    if like := getattr(error, "possibilities", None):
        typed = getattr(error, "option_name", "")
        [meant] = difflib.get_close_matches(typed, like, 1, 0)
        return f"{error.message}; did you mean {meant}?"
    return f"{error.format_message().rstrip('.')}; see {where}"


def _wrong_value(error: typer.BadParameter) -> str | None:
    """Typer checks values with pydantic, and would pass on its words."""
    from pydantic import ValidationError

    if not (error.param and isinstance(error.__cause__, ValidationError)):
        return None
    words = first_problem(error.__cause__, None).words
    if match := _CHOICES.fullmatch(words):
        *others, last = match[2].replace("'", "").split(", ")
        words = f"must be {', '.join(others)} or {last}, not {match[1]}"
    return f"{error.param.opts[0]} {words}"
