"""The table of commands, and the one place where failures become a line and an exit status."""

import errno
import logging
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from mag import paths
from mag.cli import (
    agents,
    bench,
    chat,
    doctor,
    downloads,
    hardware,
    helping,
    keys,
    limit,
    listing,
    loading,
    logs,
    models,
    run,
    serve,
    status,
    suggestions,
    tune,
    usage,
)
from mag.cli.console import note
from mag.cli.log import log_file, start_log
from mag.errors import MagError, cause_of
from mag.hardware import number_gpus_by_bus
from mag.system.terminal import prepare_streams
from mag.version import __version__

_DEFAULT = "workbench"
_OWN_OPTIONS = ("--help", "-h", "--version", "-v", "--install-completion", "--show-completion")


class _Commands(TyperGroup):
    """A command line that starts with no command belongs to the workbench."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            suggestions.refuse_mistakes(args, self.commands)
        known = args[0] in (*self.commands, *_OWN_OPTIONS) if args else ctx.resilient_parsing
        if not known:  # with no word yet, a shell's completion lists the commands
            args = [_DEFAULT, *args]
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        found, default = super().shell_complete(ctx, incomplete), self.commands[_DEFAULT]
        if incomplete.startswith("-"):
            return found + default.shell_complete(ctx, incomplete)
        return found or default.params[0].shell_complete(ctx, incomplete)


app = typer.Typer(
    cls=_Commands,
    add_completion=True,
    rich_markup_mode=None,
    subcommand_metavar="[MODEL | COMMAND] [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(_DEFAULT)(serve.workbench)
app.command()(serve.serve)
app.command()(chat.chat)
app.command()(run.run)
app.command()(models.models)
app.command("list")(listing.list_models)
app.command("ls", hidden=True)(listing.list_models)
app.command()(downloads.pull)
app.command()(downloads.rm)
app.command()(status.status)
app.command()(listing.ps)
app.command()(loading.load)
app.command()(loading.unload)
app.command()(logs.logs)
app.command()(usage.usage)
app.command()(status.stop)
app.command()(limit.limit)
app.add_typer(keys.app, name="keys")
app.command()(hardware.hardware)
app.command()(doctor.doctor)
app.command()(tune.tune)
app.command()(bench.bench)
app.command(context_settings={"ignore_unknown_options": True})(agents.launch)
app.command()(agents.connect)
app.command()(agents.disconnect)


@app.command("help")
def _help(
    context: typer.Context,
    command: Annotated[
        str | None,
        typer.Argument(metavar="[COMMAND]", help="Such as serve, or keys add.", show_default=False),
    ] = None,
    more: Annotated[list[str] | None, typer.Argument(metavar="", hidden=True)] = None,
) -> None:
    """Show this list, or the help of a command."""
    commands = getattr(context.find_root().command, "commands", ())
    if command is not None and command not in commands:
        meant = suggestions.advice(command, commands) or "`mag help` lists them"
        raise MagError(f"there is no command {command!r}: {meant}")
    app([*filter(None, (command, *(more or ()))), "--help"], "mag", standalone_mode=False)


for _command in (*app.registered_commands, *keys.app.registered_commands):
    _command.cls = helping.PlainCommand


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"mag {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", "-v", callback=_print_version, help="Show the version and exit."),
    ] = False,
) -> None:
    """A local inference engine for coding agents.

    `mag [MODEL]` opens the workbench. MODEL is a Hugging Face id (repo or repo:quant), a GGUF
    file or a folder; without one, mag takes the last that it served, or one that is installed.
    """


def _explain(error: BaseException) -> str:
    if isinstance(error, typer.TyperException):
        return helping.complaint(error)
    if isinstance(error, MagError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {paths.trouble(error)}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"cannot write: {paths.trouble(error)}"
    logging.getLogger("mag").error("unexpected failure", exc_info=error)
    return f"internal error ({cause_of(error)}); the details are in {log_file()}"


def main() -> None:
    prepare_streams()
    start_log()
    number_gpus_by_bus()
    try:
        sys.exit(app(prog_name="mag", standalone_mode=False))
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        note(f"mag: {_explain(error)}")
        sys.exit(getattr(error, "exit_code", 1))
