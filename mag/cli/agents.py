"""`mag launch`, `mag connect` and `mag disconnect`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mag.cli.console import note
from mag.cli.options import CLIENT, ENGINE, Url, as_options, with_settings
from mag.errors import MagError
from mag.settings import Settings, flag

if TYPE_CHECKING:
    from mag.agents import Agent, Target


def _agent_names() -> list[str]:
    from mag.agents import AGENTS

    return [agent.name for agent in AGENTS]


_AGENT_HELP = "claude-code, codex, opencode, pi, oh-my-pi, cline, hermes or openclaw."
AgentName = Annotated[
    str,
    typer.Argument(
        metavar="AGENT", help=_AGENT_HELP, show_default=False, autocompletion=_agent_names
    ),
]
Model = Annotated[
    str | None, typer.Option("--model", metavar="MODEL", help="Default: the server's default.")
]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- ARGS]", help="Passed on to the agent.", show_default=False),
]
Print = Annotated[
    bool, typer.Option("--print", help="Change nothing; show the settings and an ssh tunnel.")
]


@with_settings(*CLIENT, *ENGINE)
def launch(
    settings: Settings,
    context_: typer.Context,
    agent: AgentName,
    arguments: Arguments = None,
    model: Model = None,
    url: Url = None,
) -> None:
    """Run a coding agent against mag, leaving its settings alone."""
    from mag.agents import find, launching
    from mag.cli import background, running

    chosen = find(agent)
    program = launching.executable(chosen)
    given = {name: value for name in ENGINE if (value := context_.params[name]) is not None}
    if url is None and not running.listening(settings):
        background.start_server(settings, model, given)
        model = None  # it is the default now, under an id of the server's choosing
    elif given:
        raise MagError(f"{flag(next(iter(given)))} cannot change a server that is running already")
    target = _target(settings, model, url)
    _warn_of_small_context(chosen, target)
    launching.run(chosen, program, launching.prepare(chosen, target), arguments or ())


@with_settings(*CLIENT, "context")
def connect(
    settings: Settings, agent: AgentName, model: Model = None, url: Url = None, show: Print = False
) -> None:
    """Add mag to a coding agent's settings, and make it the default."""
    from mag.agents import connection, find, views

    chosen = find(agent)
    target = _target(settings, model, url)
    if show:
        _print_settings(chosen, target, tunnel=url is None)
    else:
        views.recover(chosen)
        for change in connection.connect(chosen, target):
            note(
                f"edited {change.path} (backup: {change.backup})"
                if change.backup
                else f"wrote {change.path}"
            )
        note(f"{chosen.name} now uses {target.model} ({target.context} tokens) at {target.url}")
        note(f"run it with `{chosen.command}`; undo with `mag disconnect {chosen.name}`")
    _warn_of_small_context(chosen, target)


def disconnect(agent: AgentName) -> None:
    """Undo `mag connect`."""
    from mag.agents import connection, find, views

    chosen = find(agent)
    views.recover(chosen)
    changes = connection.disconnect(chosen)
    for change in changes:
        note(f"took mag's entries out of {change.path}")
    if not changes:
        note(f"{chosen.name} is not connected")


def _target(settings: Settings, model: str | None, url: str | None) -> Target:
    """From the server if one is running, or else from the model that it would serve."""
    from mag.agents import Target, discovery
    from mag.cli import running

    if found := discovery.base_url(url) if url is not None else running.listening(settings):
        if url is None and model and os.path.exists(model):  # noqa: PTH110
            model = str(Path(model).absolute())  # the server has a working directory of its own
        return discovery.ask_server(found, settings.api_key, model)
    from mag.cli import choice
    from mag.engine import Engine, EngineOptions
    from mag.server.options import local_url

    engine = Engine(as_options(EngineOptions, settings))
    served = choice.add(engine, model)
    note(f"no server is running on port {settings.port} yet: start one with `mag` or `mag serve`")
    address = local_url(settings.host, settings.port)
    return Target(address, served.id, engine.advertised_context(served), settings.api_key)


def _print_settings(agent: Agent, target: Target, *, tunnel: bool) -> None:
    import getpass
    import shlex
    import socket
    from dataclasses import replace
    from urllib.parse import urlsplit

    from mag.agents.editing import with_entries

    if tunnel:
        here = urlsplit(target.url)
        login = f"{getpass.getuser()}@{socket.gethostname()}"
        print("# On the agent's machine, keep this tunnel open:")
        print(shlex.join(["ssh", "-N", "-L", f"{here.port}:{here.netloc}", login]), end="\n\n")
        target = replace(target, url=f"http://127.0.0.1:{here.port}")
    for file in agent.files(target):
        path = Path("~", agent.home, file.names[-1])
        print(f"# Add to {path}:\n{with_entries(path, b'', file).decode()}")


def _warn_of_small_context(agent: Agent, target: Target) -> None:
    if target.context < agent.least_context:
        note(
            f"warning: {agent.name} needs a context of about {agent.least_context} tokens, "
            f"and {target.model} is served with {target.context}"
        )
