"""A small model with the same vocabulary. It prefills a context only once it is asked to draft."""

from __future__ import annotations

import math
import time
from collections import abc
from dataclasses import dataclass, field, replace

import numpy as np

from mag.engine.cache.budget import MemoryBudget
from mag.engine.cache.units import Tokens, common_length, pages_for
from mag.engine.scheduling.sequence import Sequence
from mag.engine.speculative.drafter import LONGEST_DRAFT, Drafter
from mag.errors import OutOfMemoryError
from mag.kernels.ir.control import Sampling
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Row

DRAFT_CONTEXTS = 4  # contexts that it keeps
_PREFILL_CHUNK = 64  # tokens; more would hold up decoding, and make finding out its cost dear
_GRADES = (0, *[1] * 6)


@dataclass(eq=False)
class _Context:
    """A slot of the draft model. It outlives its sequence, for the conversation's next turn."""

    slot: int
    seq: Sequence | None = None
    tokens: Tokens = field(default_factory=lambda: np.zeros(0, np.int32))  # the last sequence's
    salt: str = ""  # its cache salt
    length: int = 0  # of those, the ones that are in KV
    guesses: list[int] = field(default_factory=list)  # in KV after them
    pages: int = 0
    used: float = 0.0


class DraftModel(Drafter):
    """A small model that drafts. It samples with the reply's seed, so like models sample alike."""

    name = "model"

    def __init__(self, executor: Executor, budget: MemoryBudget, vocabulary: int) -> None:
        """`executor` has a state snapshot for each slot. `vocabulary` is the larger model's."""
        self.executor, self._budget = executor, budget
        self._vocabulary = min(vocabulary, executor.graph.vocabulary)
        self._recurrent = executor.graph.recurrent
        self._contexts = [_Context(slot) for slot in range(executor.slots)]
        self._pages_each = pages_for(executor.context)

    def release(self, unused_since: float = math.inf) -> bool:
        """Give back every context, and say whether there was any."""
        held = any(context.pages for context in self._contexts)
        held &= all(context.used <= unused_since for context in self._contexts)
        if held:
            self.executor.pages.clear()
            self.executor.states.clear()
            self._contexts = [_Context(context.slot) for context in self._contexts]
        return held

    def grades(self, seq: Sequence) -> abc.Sequence[int]:
        fits = seq.num_tokens + LONGEST_DRAFT < self.executor.context
        return (
            _GRADES
            if fits and (context := self._context(seq)) and self._affords(context, seq)
            else ()
        )

    def passes(self, count: int) -> int:
        return count

    def backlog(self, seq: Sequence) -> int:
        context = self._context(seq)
        behind = seq.num_tokens - (self._settled(context, seq) if context else 0)
        return behind if behind > self.executor.shapes.token_buckets[0] else 0

    def catch_up(self, seq: Sequence) -> None:
        if (context := self._context(seq)) and self._open(context, seq):
            end = min(
                context.length + min(_PREFILL_CHUNK, self.executor.shapes.token_buckets[-1]),
                seq.num_tokens - 1,
            )
            self.executor.forward([Row(context.slot, self._advance(context, end), False)])
            self.executor.sample().result()

    def draft(self, seqs: abc.Sequence[Sequence], counts: abc.Sequence[int]) -> list[list[int]]:
        executor = self.executor
        contexts = {
            seq: context
            for seq in seqs
            if (context := self._context(seq)) and self._open(context, seq)
        }
        if not contexts:
            return [[] for _ in seqs]
        sampled = []
        for seq, context in contexts.items():
            executor.forward([Row(context.slot, self._advance(context, seq.num_tokens))])
            sampled.append(executor.sample())
        slots = [context.slot for context in contexts.values()]
        for slot in slots if self._recurrent else ():
            executor.states.copy(slot, executor.slots + slot)
        for _ in range(max(counts) - 1):
            executor.forward([Row(slot) for slot in slots])
            sampled.append(executor.sample())
        for slot in slots if self._recurrent else ():
            executor.states.copy(executor.slots + slot, slot)
        tokens = [token for step in sampled for token in step.result()]
        made = {seq: tokens[row :: len(contexts)] for row, seq in enumerate(contexts)}
        for seq, context in contexts.items():
            context.guesses = [] if self._recurrent else made[seq][:-1]
        return [
            [min(token, self._vocabulary - 1) for token in made.get(seq, [])[:count]]
            for seq, count in zip(seqs, counts, strict=True)
        ]

    def forget(self, seq: Sequence) -> None:
        for context in self._contexts:
            if context.seq is seq:
                context.seq, context.guesses = None, []

    def _context(self, seq: Sequence) -> _Context | None:
        """The sequence's own. At first, a free one that it continues, or else the oldest."""
        if context := next((context for context in self._contexts if context.seq is seq), None):
            return context
        shared = {
            context: self._shared(context, seq) for context in self._contexts if not context.seq
        }
        if not shared:
            return None
        context = max(
            shared, key=lambda context: (2 * shared[context] > context.length, -context.used)
        )
        context.seq, context.tokens, context.length = seq, seq.tokens, shared[context]
        context.salt = seq.request.cache_salt
        return context

    def _shared(self, context: _Context, seq: Sequence) -> int:
        if context.salt != seq.request.cache_salt:
            return 0
        length = common_length(context.tokens[: context.length], seq.tokens[: seq.num_tokens - 1])
        return 0 if self._recurrent and length < context.length else length

    def _settled(self, context: _Context, seq: Sequence) -> int:
        """The sequence's tokens that are in KV. The last is always left to compute."""
        came = seq.tokens[context.length : seq.num_tokens - 1]
        return context.length + common_length(np.array(context.guesses, np.int32), came)

    def _affords(self, context: _Context, seq: Sequence) -> bool:
        pages, states = self.executor.pages, self.executor.states
        missing = pages_for(seq.num_tokens + LONGEST_DRAFT) - context.pages
        size = missing * pages.item_bytes + (0 if context.pages else 2 * states.item_bytes)
        return missing <= 0 or self._budget.held + size <= self._budget.soft_limit

    def _open(self, context: _Context, seq: Sequence) -> bool:
        """Point the slot at what is settled, with room to draft. False for want of memory."""
        executor, first = self.executor, context.slot * self._pages_each
        new = range(first + context.pages, first + pages_for(seq.num_tokens + LONGEST_DRAFT))
        if new:
            try:
                executor.states.hold([context.slot, executor.slots + context.slot])
                executor.pages.hold(new)
            except OutOfMemoryError:
                return False
            executor.tables.map_pages(context.slot, context.pages, new)
            context.pages += len(new)
        context.length, context.guesses, context.used = (
            self._settled(context, seq),
            [],
            time.monotonic(),
        )
        executor.tables.open(context.slot, context.length, _unpenalised(seq.sampling))
        return True

    def _advance(self, context: _Context, end: int) -> list[int]:
        start, context.length = context.length, end
        return list(np.minimum(context.tokens[start:end], self._vocabulary - 1).tolist())


def _unpenalised(sampling: Sampling) -> Sampling:
    """Penalties would need the whole context counted again for each draft."""
    return replace(
        sampling, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0, logit_bias={}
    )
