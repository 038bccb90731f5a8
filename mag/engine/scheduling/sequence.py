"""A request inside the engine: its tokens, and how far it has come."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from mag.engine.cache.radix_tree import Node
from mag.engine.cache.units import Tokens
from mag.engine.request import FinishReason, Request, Sink, Usage
from mag.engine.scheduling import validation
from mag.engine.scheduling.fair_share import Client, client_of
from mag.engine.scheduling.image_spans import ImageSpans
from mag.engine.scheduling.output import Alternatives, OutputProcessor
from mag.engine.scheduling.scheduler import PrefillPlan
from mag.engine.scheduling.timings import Timings
from mag.engine.spec import ModelSpec
from mag.errors import MagError

if TYPE_CHECKING:  # it imports torch
    from mag.engine.cache.paging import Lease

Phase = Literal["queued", "restoring", "prefill", "decode", "done"]

tickets = itertools.count()  # orders sequences and commands by arrival


class CacheMiss(NamedTuple):
    """Why the cache gave less of a prompt than it could have."""

    cause: str  # a word, for the one that cost the most
    words: str  # such as "differs at token 41, in the system message"
    token: int | None = None  # where the prompt left an earlier one


@dataclass
class MemoryWait:
    """A sequence's wait for room in the KV cache."""

    since: float | None = None
    compacted: bool = False  # the device has been emptied for it once


@dataclass
class DraftStats:
    """What speculative decoding has done for a reply."""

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
    """One request's prompt and reply. Made on the caller's thread, and then the engine's alone."""

    def __init__(self, request: Request, model: ModelSpec, sink: Sink | None) -> None:
        """Without a sink it is a prewarm: it prefills the prompt and samples nothing."""
        prompt = validation.checked_prompt(request, model)
        validation.check_limits(request)
        defaults, suppressed = model.sampling_defaults, model.tokenizer.suppressed_ids
        self.sampling = validation.resolved_sampling(
            request.sampling, defaults, model.vocabulary, suppressed
        )
        self.request, self.model, self.prewarm = request, model, sink is None
        self.arrival = next(tickets)
        self.branch = self.arrival  # that of its conversation's first turn, once that is known
        self.group: list[Sequence] = []  # it decodes only once these have been prefilled

        room = model.context - len(prompt)
        reply = 0 if self.prewarm else min(request.max_tokens or room, room)
        self.tokens: Tokens = np.empty(len(prompt) + reply, np.int32)
        self.tokens[: len(prompt)] = prompt
        if request.feed_seed is not None:
            random = np.random.default_rng(request.feed_seed % 2**64)
            self.tokens[len(prompt) :] = random.integers(model.vocabulary, size=reply)
        self.images = request.images and ImageSpans(request.images, len(prompt), model.graph)
        # What the prefix cache knows it by.
        self.keys = self.images.keyed(self.tokens) if self.images else self.tokens
        self.prompt_tokens = len(prompt)
        self.num_tokens = len(prompt)  # that the host has seen
        self.num_scheduled = 0  # in the KV cache once all queued steps have run, unless it halts
        self.num_computed = 0  # in the KV cache for certain

        self._phase: Phase = "queued"
        self.paused = False  # by the user
        self.lease: Lease | None = None
        self.node: Node | None = None  # the end of what it left in the prefix cache
        self.prefill, self.memory_wait = PrefillPlan(), MemoryWait()
        if request.prompt_logprobs is not None:
            self.prefill.unscored = range(len(prompt) - 1)
        self.timings, self.draft_stats = Timings(), DraftStats()
        self.output = OutputProcessor(request, model, sink)
        self.miss: CacheMiss | None = None  # known once it has been admitted

    @property
    def phase(self) -> Phase:
        return self._phase

    @phase.setter
    def phase(self, phase: Phase) -> None:
        """`decode` is set as the last chunk is queued, so its time begins only with a token."""
        self._phase = phase
        if phase in ("queued", "restoring"):
            self.timings.enter("queue" if phase == "queued" else "prefill")

    @property
    def client(self) -> Client:
        return client_of(self.request)

    @property
    def forced(self) -> bool:
        """Whether the reply's tokens are filled in already, as for a benchmark."""
        return self.request.feed_seed is not None

    @property
    def limit(self) -> int:
        """The most tokens that are ever scheduled: the last one sampled is not."""
        return len(self.tokens) - 1

    @property
    def output_tokens(self) -> int:
        return self.num_tokens - self.prompt_tokens

    @property
    def prompt(self) -> Tokens:
        return self.tokens[: self.prompt_tokens]

    @property
    def prompt_keys(self) -> Tokens:
        return self.keys[: self.prompt_tokens]

    @property
    def scoring(self) -> bool:
        """Whether its next chunk is to give log-probabilities of the prompt."""
        return self.num_scheduled in self.prefill.unscored

    @property
    def reusable(self) -> int:
        """The most tokens that the cache can spare it: it has no logits, as the last one needs."""
        if not self.request.reuse_prefix:
            return 0
        unscored = self.prefill.unscored
        return unscored.start if unscored else self.num_tokens - (not self.prewarm)

    def may_pause(self, position: int) -> bool:
        """Whether a chunk may end there."""
        return not self.images or self.images.may_pause(position)

    def append(
        self, token: int, now: float, logprob: float | None = None, alternatives: Alternatives = ()
    ) -> FinishReason | None:
        """Add a sampled token to the reply, and say why the reply ends, if it does."""
        if not self.forced:
            self.tokens[self.num_tokens] = self.keys[self.num_tokens] = token
        self.num_tokens += 1
        self.timings.sampled(now)
        full = self.num_tokens >= min(len(self.tokens), self.model.context)
        return self.output.add(token, logprob, alternatives) or ("length" if full else None)

    def finish(self, reason: FinishReason, error: MagError | str | None = None) -> None:
        """An error that is given as such reaches the caller as `Finished.refusal`."""
        self.phase, self.group = "done", []
        at_token = self.timings.activity == "decode" and reason not in ("cancelled", "error")
        self.timings.enter(None, self.timings.last_token if at_token else None)
        usage = Usage(self.prompt_tokens, self.output.cached_tokens or 0, self.output_tokens)
        self.output.finish(reason, error, usage, self.timings.split())

    def forget_caller(self) -> None:
        """A finished sequence stays in the sessions table, but need not keep a client's objects."""
        self.output.sink = None
        self.request = replace(
            self.request, prompt=(), constraint=None, stop_finder=None, rules=None, images=None
        )
        self.tokens = self.tokens[: self.num_tokens].copy()
        self.keys = self.keys[: self.num_tokens].copy() if self.images else self.tokens
        self.images = None
