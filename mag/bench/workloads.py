"""What can be measured, what each workload can be told, and what it reports."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mag.bench.results import ResultColumn
from mag.bench.samples import KINDS
from mag.engine.options import MAX_SESSIONS
from mag.errors import MagError
from mag.kernels.ir.weights import KV_LAYOUTS, KvType

_MOST_DEPTHS, _DEEPEST, _MOST_AGENTS = 32, 1 << 22, 256


@dataclass(frozen=True)
class Parameters:
    """The values that `Workload.parse` makes. A workload reads only those that it lists."""

    depth: tuple[int, ...]
    sessions: int = 1
    tokens: int = 1
    questions: int = 1
    kv: tuple[KvType, ...] = ()
    baseline: str | None = None
    text: tuple[str, ...] = ("prose",)
    agents: tuple[int, ...] = (1,)  # `sessions`, where that is a list

    @property
    def rows(self) -> int:
        return len(self.depth) * max(1, len(self.kv)) * len(self.text) * len(self.agents)


@dataclass(frozen=True)
class Parameter:
    """A setting of a workload, and how to parse it."""

    name: str  # a field of `Parameters`, and a flag of `mag bench`
    default: str  # as a user would type it
    help: str
    read: Callable[[str], Any]  # raises ValueError with what the text should have been
    field: str = ""  # of `Parameters`, if that is not `name`


@dataclass(frozen=True)
class Workload:
    """A kind of benchmark, with its parameters and the figures that it reports."""

    name: str  # also that of its module
    summary: str
    parameters: tuple[Parameter, ...]
    columns: tuple[ResultColumn, ...]
    remote: bool = True  # it can measure a server
    reloads: bool = False  # it unloads a local engine's models, to load them with other settings
    replicated: bool = False  # `mag bench` spreads it over replicas, as a server would

    def parse(self, given: Mapping[str, object] | None = None) -> Parameters:
        """`given` has values as typed, by name. One that is absent or `None` takes its default."""
        typed = {name: str(value) for name, value in (given or {}).items() if value is not None}
        values = {}
        for parameter in self.parameters:
            text = typed.pop(parameter.name, parameter.default).strip()
            try:
                values[parameter.field or parameter.name] = parameter.read(text)
            except ValueError as error:
                raise MagError(f"--{parameter.name} must be {error}, not {text[:80]!r}") from None
        if typed:
            raise MagError(f"the {self.name} workload takes no --{next(iter(typed))}")
        return Parameters(**values)


def _count(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (re.fullmatch(r"[0-9]{1,9}", text) and least <= int(text) <= most):
            raise ValueError(f"between {least} and {most}")
        return int(text)

    return read


def _depths(text: str) -> tuple[int, ...]:
    parts = text.replace(",", " ").split()
    if len(parts) > _MOST_DEPTHS:
        raise ValueError(f"at most {_MOST_DEPTHS} depths")
    if not parts or not all(re.fullmatch(r"[1-9][0-9]{0,9}", part) for part in parts):
        raise ValueError("token counts with commas, such as 512,4096")
    if max(map(int, parts)) > _DEEPEST:
        raise ValueError(f"at most {_DEEPEST}")
    return tuple(map(int, parts))


def _agents(text: str) -> tuple[int, ...]:
    parts = text.replace(",", " ").split() or [""]
    if len(parts) > _MOST_DEPTHS:
        raise ValueError(f"at most {_MOST_DEPTHS} numbers")
    return tuple(map(_count(1, _MOST_AGENTS), parts))


def _some_of(choices: Collection[str]) -> Callable[[str], tuple[str, ...]]:
    def read(text: str) -> tuple[str, ...]:
        names = tuple(dict.fromkeys(text.replace(",", " ").split()))
        if not names or not set(names) <= set(choices):
            raise ValueError(f"some of {', '.join(choices)}")
        return names

    return read


_DEPTH = Parameter("depth", "512", "Prompt lengths in tokens, with commas.", _depths)
_SESSIONS = Parameter("sessions", "1", "Requests at once.", _count(1, MAX_SESSIONS))
_TOKENS = Parameter("tokens", "256", "Tokens to decode.", _count(1, 1 << 20))
_KV = Parameter("kv", "f16,k8v8,k8v4", "KV types to compare, with commas.", _some_of(KV_LAYOUTS))

_AT_DEPTH = ResultColumn("depth", "Depth", "count")
_OF_SESSIONS = ResultColumn("sessions", "Sessions", "count")
_OF_KV = ResultColumn("kv", "KV", "text")
_PROMPT = ResultColumn("prompt_tokens", "Prompt", "count")
_PREFILL = ResultColumn("prefill_tok_s", "Prefill tok/s", "tok/s", plotted=True)
_DECODE = ResultColumn("decode_tok_s", "Decode tok/s", "tok/s", plotted=True)

_ALL = (
    Workload(
        "speed",
        "Prefill and decode speed by depth, with no cached prefix.",
        (_DEPTH, _SESSIONS, _TOKENS),
        (_AT_DEPTH, _OF_SESSIONS, _PREFILL, _DECODE),
    ),
    Workload(
        "prose",
        "Fills the context with a text, and has its last passage repeated.",
        (replace(_DEPTH, default="4096"), _SESSIONS, _TOKENS),
        (
            _AT_DEPTH,
            _OF_SESSIONS,
            _PROMPT,
            ResultColumn("output_tokens", "Reply", "count"),
            _PREFILL,
            _DECODE,
            ResultColumn("copied", "Copied", "share"),
        ),
    ),
    Workload(
        "agents",
        "Sessions that fork from one another and grow, with pauses for tools.",
        (
            replace(_DEPTH, default="4096", help="The context that each agent grows to."),
            replace(_SESSIONS, default="4", help="Agents."),
            replace(_TOKENS, default="64", help="The most tokens of a reply."),
        ),
        (
            _AT_DEPTH,
            replace(_OF_SESSIONS, title="Agents"),
            ResultColumn("cold_ttft_s", "Cold", "seconds", plotted=True),
            ResultColumn("fork_ttft_s", "Fork", "seconds"),
            ResultColumn("warm_ttft_s", "Warm", "seconds", plotted=True),
            ResultColumn("worst_ttft_s", "Worst", "seconds"),
            ResultColumn("cached", "Cached", "share"),
            ResultColumn("agent_tok_s", "Tok/s", "tok/s", plotted=True),
            ResultColumn("bytes_per_agent", "Each", "bytes"),
        ),
    ),
    Workload(
        "load",
        "Many agents at a long context, nine tenths of it cached, with no pauses.",
        (
            replace(_DEPTH, default="65536", help="The context of each agent."),
            Parameter("sessions", "32", "Numbers of agents, with commas.", _agents, "agents"),
            replace(_TOKENS, default="400", help="The tokens of each reply."),
        ),
        (
            _AT_DEPTH,
            replace(_OF_SESSIONS, title="Agents"),
            ResultColumn("total_tok_s", "Total tok/s", "tok/s", plotted=True),
            ResultColumn("agent_tok_s", "Each tok/s", "tok/s", plotted=True),
            ResultColumn("median_ttft_s", "First token", "seconds", plotted=True),
            ResultColumn("worst_ttft_s", "Worst", "seconds"),
            ResultColumn("cached", "Cached", "share"),
        ),
        replicated=True,
    ),
    Workload(
        "recall",
        "Finds facts hidden along a long text, for each KV type.",
        (
            replace(_DEPTH, default="1024,4096"),
            Parameter("questions", "12", "Facts to hide and ask for.", _count(3, 256)),
            _KV,
        ),
        (
            _OF_KV,
            _AT_DEPTH,
            _PROMPT,
            ResultColumn("recall", "Recall", "share", plotted=True),
            ResultColumn("early", "Early", "share"),
            ResultColumn("middle", "Middle", "share"),
            ResultColumn("late", "Late", "share"),
        ),
        reloads=True,
    ),
    Workload(
        "quality",
        "How far predictions move from those with 16-bit weights and KV.",
        (
            replace(_DEPTH, help="Tokens before those that are scored."),
            Parameter("tokens", "256", "Tokens to score.", _count(1, 4096)),
            _KV,
            Parameter("baseline", "", "The 16-bit model to compare with.", lambda s: s or None),
            Parameter("text", "prose", f"Kinds of text: {', '.join(KINDS)}.", _some_of(KINDS)),
        ),
        (
            ResultColumn("weights", "Weights", "text"),
            _OF_KV,
            ResultColumn("text", "Text", "text"),
            _AT_DEPTH,
            ResultColumn("kl", "Mean KL", "nats", plotted=True),
            ResultColumn("kl_p99", "KL p99", "nats"),
            ResultColumn("top1", "Top-1", "share", plotted=True),
            ResultColumn("perplexity_ratio", "PPL ratio", "ratio"),
        ),
        remote=False,
        reloads=True,
    ),
)
WORKLOADS: Mapping[str, Workload] = {workload.name: workload for workload in _ALL}


def find(name: str) -> Workload:
    if name not in WORKLOADS:
        raise MagError(f"--workload must be one of {', '.join(WORKLOADS)}, not {name[:80]!r}")
    return WORKLOADS[name]
