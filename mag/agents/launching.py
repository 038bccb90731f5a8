"""Runs an agent against mag once, and keeps mag's entries out of its own configuration."""

import hashlib
import os
import sys
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import NoReturn

from mag.agents.description import Agent, Launch, Target
from mag.agents.views import FolderView, launch_dir
from mag.errors import MagError
from mag.system import folders, processes


@dataclass(frozen=True, kw_only=True)
class ViewLaunch(Launch):
    """The launch of an agent that runs on a view of its folder."""

    view: FolderView


def executable(agent: Agent) -> str:
    if not (agent.launch or folders.HAS_SYMLINKS):
        raise MagError(
            f"launching {agent.name} takes symbolic links, which Windows restricts: "
            f"use `mag connect {agent.name}`"
        )
    if (path := processes.find_program(agent.command)) is None:
        raise MagError(f"{agent.command} is not on PATH: install it with `{agent.install}`")
    return path


def prepare(agent: Agent, target: Target) -> Launch:
    """Launches that run at once do not see each other's settings."""
    if agent.launch:
        digest = hashlib.sha256(repr(astuple(target)).encode()).hexdigest()[:8]
        return agent.launch(target, launch_dir() / f"{agent.name}-{digest}")
    view = FolderView.open(agent, target)
    return ViewLaunch(environment={agent.variable: str(view.folder)}, view=view)


def run(agent: Agent, program: str, plan: Launch, arguments: Sequence[str]) -> NoReturn:
    """Replace this process with the agent, or with the supervisor that waits for it."""
    command = [program, *plan.arguments, *arguments]
    if isinstance(plan, ViewLaunch):
        os.set_inheritable(plan.view.lock, True)  # the agent holds it too, in case mag is killed
        supervisor = [sys.executable, "-P", "-m", "mag.agents.supervisor"]
        command = [*supervisor, agent.name, str(plan.view.folder), str(plan.view.lock), *command]
    processes.become(command, {**os.environ, **plan.environment})
