"""One timed request, the same whether it goes to an engine or to a server."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from mag.bench.targets import Local, Target
from mag.chat import Message
from mag.engine import Snapshot
from mag.errors import MagError

AGENT = "bench"


@dataclass(frozen=True)
class TimedReply:
    """A reply and its times, by `time.perf_counter`."""

    text: str
    prompt_tokens: int
    cached_tokens: int | None  # None: the server does not say
    output_tokens: int
    sent: float
    first: float  # when the first token came
    last: float

    @property
    def wait(self) -> float:
        return self.first - self.sent


class BenchClient(Protocol):
    """A client that sends a benchmark's requests and times them."""

    async def prepare(self) -> None:
        """Load the model, and run a short request so that no measured one is the first."""

    async def count(self, messages: Sequence[Message]) -> int:
        """The tokens of the prompt that these make."""

    async def chat(
        self, messages: Sequence[Message], tokens: int, session: str = "1", *, keep: bool = False
    ) -> TimedReply:
        """Greedy, with thinking off. `keep`: later prompts will go on from this one."""

    async def complete(self, prompt: list[int], tokens: int) -> TimedReply:
        """Exactly so many tokens after a raw prompt, at temperature 1, in a nameless session."""

    async def snapshot(self) -> Snapshot | None:
        """`None` from a server that is not mag."""


def check_room(
    target: Target, depths: Sequence[int], tokens: int, *, least: int = 1, sessions: int = 1
) -> None:
    """Refuse, before anything loads, what is known not to fit."""
    if min(depths) < least:
        raise MagError(f"depth {min(depths)} is too small: this needs at least {least}")
    if not isinstance(target, Local):
        return
    model, together = target.served, target.engine.options.sessions
    if sessions > together:
        raise MagError(f"--sessions must be between 1 and {together}")
    if max(depths) + tokens >= model.context:
        raise MagError(
            f"depth {max(depths)} and {tokens} tokens after it do not fit in the context of "
            f"{model.id}, which is {model.context}"
        )


def cached_share(replies: Sequence[TimedReply]) -> float | None:
    """Of their prompts. `None` from a server that does not say."""
    if all(reply.cached_tokens is None for reply in replies):
        return None
    cached = sum(reply.cached_tokens or 0 for reply in replies)
    return cached / sum(reply.prompt_tokens for reply in replies)


def prefill_rate(replies: Sequence[TimedReply]) -> float:
    """Of requests that were sent together. Tokens that the server says it had do not count."""
    seconds = max(reply.first for reply in replies) - min(reply.sent for reply in replies)
    return sum(reply.prompt_tokens - (reply.cached_tokens or 0) for reply in replies) / seconds


def decode_rate(replies: Iterable[TimedReply]) -> float | None:
    """All their tokens, over the time in which at least one of them was decoding."""
    tokens, seconds, reached = 0, 0.0, -math.inf
    for reply in sorted(replies, key=lambda reply: reply.first):
        if reply.output_tokens > 1 and reply.last > reply.first:
            tokens += reply.output_tokens - 1  # the first comes from the prefill
            seconds += max(0.0, reply.last - max(reply.first, reached))
            reached = max(reached, reply.last)
    return tokens / seconds if tokens else None
