"""A request inside the engine: its tokens, how far it has come, and the events that it owes."""

from __future__ import annotations

import itertools
import time
from collections import abc
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from mag.engine.cache.radix_tree import Node, Tokens
from mag.engine.detokenizer import Detokenizer
from mag.engine.request import Event, Finished, FinishReason, Request, Sink, Started, Token, Usage
from mag.engine.scheduling import validation
from mag.engine.spec import ModelSpec
from mag.engine.status.preview import OutputPreview
from mag.errors import MagError

if TYPE_CHECKING:
    from mag.engine.cache.prefix_cache import Lease

Phase = Literal["queued", "restoring", "prefill", "decode", "done"]
tickets = itertools.count()  # orders sequences and commands by arrival


@dataclass
class DraftStats:
    """What drafting has done for a reply."""

    drafter: str = ""  # the latest
    drafted: int = 0
    accepted: int = 0
    tokens: int = 0  # decoded, with or without drafts
    steps: float = 0.0  # the time that they took, in plain steps

    @property
    def gain(self) -> float | None:
        return self.tokens / self.steps if self.drafted and self.steps else None

    def add(self, drafter: str, drafted: int, accepted: int) -> None:
        self.drafter = drafter
        self.drafted += drafted
        self.accepted += accepted


class Sequence:
    """Made on the caller's thread, and from then on touched only by the engine's."""

    def __init__(self, request: Request, model: ModelSpec, sink: Sink | None) -> None:
        """Without a sink it is a prewarm: it reads the prompt and draws nothing."""
        prompt = validation.checked_prompt(request, model)
        validation.check_limits(request)
        defaults, suppressed = model.checkpoint.sampling_defaults, model.tokenizer.suppressed_ids
        self.sampling = validation.resolved_sampling(
            request.sampling, defaults, model.vocabulary, suppressed
        )
        self.request, self.model, self.sink = request, model, sink
        self.prewarm = sink is None
        self.number = next(tickets)
        self.owner = request.session and f"{request.cache_salt}\0{request.agent}\0{request.session}"
        self.group: abc.Sequence[
            Sequence
        ] = ()  # it decodes only once these have read their prompts

        room = model.context - len(prompt)
        reply = 0 if self.prewarm else min(request.max_tokens or room, room)
        self.tokens: Tokens = np.empty(len(prompt) + reply, np.int32)
        self.tokens[: len(prompt)] = prompt
        self.forced = request.feed_seed is not None  # the reply's tokens are filled in already
        if request.feed_seed is not None:
            random = np.random.default_rng(request.feed_seed % 2**64)
            self.tokens[len(prompt) :] = random.integers(model.vocabulary, size=reply)
        self.prompt_tokens = len(prompt)
        self.known = len(prompt)  # the tokens that the host has seen
        self.fed = 0  # those in KV once all queued steps have run, unless it halts before
        self.read = 0  # those in KV for certain
        self.limit = len(self.tokens) - 1  # the last token drawn is never fed
        self.goal = 0  # where prefill ends
        self.marks: list[int] = []  # ascending positions at which to publish and state snapshot
        self.overlap = 0  # up to here the tree has KV that prefill must compute again for the state
        self.common: dict[
            int, int
        ] = {}  # by sequence number: the opening shared with that sequence

        self.phase: Phase = "queued"
        self.shown: Phase | None = None  # in the last snapshot
        self.lease: Lease | None = None
        self.node: Node | None = None  # the end of what it left in the cache
        self.paused = False  # by the user
        self.starved_since: float | None = None  # paused for want of memory
        self.compacted = False  # the device has been emptied for it once
        self.cached_tokens: int | None = None
        self.finish_reason: FinishReason | None = None
        self.submitted = time.monotonic()
        self.admitted: float | None = None
        self.first_token: float | None = None
        self.last_token = 0.0
        self.draft_stats = DraftStats()

        self.events: list[Event] = []
        self.tail = OutputPreview(request.markers)
        self._tokenizer = model.tokenizer
        self.stops = frozenset() if self.forced else self._tokenizer.stop_ids
        self._text = (
            Detokenizer() if self.forced else Detokenizer(request.stop_strings, request.stop_finder)
        )

    @property
    def output_tokens(self) -> int:
        return self.known - self.prompt_tokens

    @property
    def prompt(self) -> Tokens:
        return self.tokens[: self.prompt_tokens]

    def start(self, cached: int) -> None:
        """A sequence that was paused starts only once."""
        if self.cached_tokens is None:
            self.cached_tokens = cached
            self.events.append(Started(cached))

    def take(
        self,
        token: int,
        now: float,
        logprob: float | None = None,
        alternatives: tuple[tuple[int, float], ...] = (),
    ) -> FinishReason | None:
        """Add a drawn token to the reply, and say why the reply ends, if it does."""
        if not self.forced:
            self.tokens[self.known] = token
        self.known += 1
        self.first_token, self.last_token = self.first_token or now, now
        if token in self.stops:
            self.events.append(Token(token, "", logprob, alternatives))
            return "stop"
        padding = token >= self._tokenizer.vocab_size
        text = self._text.push(b"" if padding else self._tokenizer.token_bytes(token))
        self.events.append(Token(token, text, logprob, alternatives))
        self.tail.add(text)
        if self._text.stopped_by is not None:
            return "stop_string"
        return "length" if self.known >= min(len(self.tokens), self.model.context) else None

    def forget_caller(self) -> None:
        """A finished sequence stays in the sessions table, and should not keep a client's objects."""
        self.sink = None
        self.request = replace(self.request, prompt=(), constraint=None, stop_finder=None)
        self.tokens = self.tokens[: self.known].copy()

    def finish(self, reason: FinishReason, error: MagError | str | None = None) -> None:
        """An error that is given as such reaches the caller as `Finished.refusal`."""
        self.phase, self.finish_reason, self.group = "done", reason, ()
        text = self._text.flush()
        self.tail.add(text)
        now = time.monotonic()
        first = self.first_token or now
        self.events.append(
            Finished(
                reason,
                Usage(self.prompt_tokens, self.cached_tokens or 0, self.output_tokens),
                text,
                self._text.stopped_by,
                None if error is None else str(error),
                error if isinstance(error, MagError) else None,
                prefill_seconds=first - (self.admitted or first),
                decode_seconds=max(0.0, self.last_token - first),
            )
        )
