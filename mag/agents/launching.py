"""Runs an agent against mag once, and keeps mag's entries out of its own configuration."""

import contextlib
import hashlib
import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from mag.agents.description import Agent, Launch, Target
from mag.agents.views import View, launch_dir
from mag.errors import MagError

_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED = (*_FROM_KEYS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True, kw_only=True)
class ViewLaunch(Launch):
    """The launch of an agent that runs on a view of its folder."""

    view: View


def executable(agent: Agent) -> str:
    if (path := shutil.which(agent.command)) is None:
        raise MagError(f"{agent.command} is not on PATH: install it with `{agent.install}`")
    return path


def prepare(agent: Agent, target: Target) -> Launch:
    """Launches that run at once do not see each other's settings."""
    if agent.launch:
        digest = hashlib.sha256(repr(astuple(target)).encode()).hexdigest()[:8]
        return agent.launch(target, launch_dir() / f"{agent.name}-{digest}")
    view = View.open(agent, target)
    return ViewLaunch(environment={agent.variable: str(view.folder)}, view=view)


def run(program: str, plan: Launch, arguments: Sequence[str]) -> int:
    """The agent's exit status. Where nothing is left to do after it, it takes this process over."""
    command = [program, *plan.arguments, *arguments]
    environment = {**os.environ, **plan.environment}
    if not isinstance(plan, ViewLaunch):
        os.execve(program, command, environment)
    os.set_inheritable(plan.view.lock, True)  # the view stays taken even if mag alone is killed
    status = _supervise(command, environment)
    plan.view.close()
    return status


def _supervise(command: list[str], environment: Mapping[str, str]) -> int:
    """Signals go to the agent, and from here on none of them cuts the write-back short."""
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    child = os.posix_spawn(command[0], command, environment, setsigdef=ignored_by_python)
    running = True

    def forward(number: int, _: object) -> None:
        if running and not (number in _FROM_KEYS and _in_foreground()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, number)

    for number in _FORWARDED:
        signal.signal(number, forward)
    while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
        if os.WSTOPSIG(status) == signal.SIGTSTP:  # it suspended itself, and the shell waits for us
            os.kill(os.getpid(), signal.SIGTSTP)
            os.kill(child, signal.SIGCONT)
    running, code = False, os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _in_foreground() -> bool:
    """Then the terminal sends its keys' signals to the agent as well."""
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
