"""The rows of the sessions table: one for each conversation, running or at rest."""

from __future__ import annotations

import bisect
import itertools
import time
from collections import deque
from dataclasses import dataclass, field

from mag.engine.cache.tree import Node, common_length
from mag.engine.job import Job
from mag.engine.snapshot import SessionState, SessionStatus

_MOST_RESTING, _RESTING_SECONDS = 64, 3600
_SPEEDS = 30  # seconds of history
_RATE_SECONDS = 1.0  # the window of a current speed
_NAME_LENGTH = 200


@dataclass(eq=False)
class Conversation:
    id: str
    job: Job  # its latest
    turn: int = 1
    paused: bool = False  # holds its later turns too
    state: SessionState = "queued"
    since: float = field(default_factory=time.time)
    node: Node | None = None  # the end of what it has in the cache
    diverged: int | None = None  # where the prompt left the one before
    speeds: deque[float] = field(default_factory=lambda: deque(maxlen=_SPEEDS))
    _second: int = 0  # the one that `_tally` is counting
    _tally: int = 0
    _counted: int = 0  # of the job's output
    _samples: deque[tuple[float, int]] = field(default_factory=deque)  # when, and output by then

    def follow(self, job: Job, common: int) -> None:
        before = min(self.job.prompt_tokens, job.prompt_tokens)
        self.diverged = common if common < before else None
        self.job, self.turn, self._counted = job, self.turn + 1, 0
        self._samples.clear()

    def update(self, now: float) -> None:
        job = self.job
        state: SessionState
        if self.paused or (job.phase == "queued" and job.starved_since and job.admitted):
            state = "paused"
        elif job.phase == "done":
            state = "resting"
        elif job.phase == "queued":
            state = "queued"
        else:
            state = "decode" if job.read >= job.goal else "prefill"
        if state != self.state:
            self.state, self.since = state, time.time()
            self._samples.clear()
        self.node = job.lease.node if job.lease else job.node or self.node
        job.node = None
        self._second = max(self._second or int(now), int(now) - _SPEEDS - 1)
        while self._second < int(now):
            self.speeds.append(float(self._tally))
            self._second, self._tally = self._second + 1, 0
        self._tally += job.output_tokens - self._counted
        self._counted = job.output_tokens
        samples = self._samples
        if state == "decode" and not (samples and samples[-1][1] == job.output_tokens):
            samples.append((job.last_token, job.output_tokens))
            while len(samples) > 2 and samples[1][0] < now - _RATE_SECONDS:
                samples.popleft()

    def status(self, now: float, own_bytes: int, shared_bytes: int) -> SessionStatus:
        job, cached = self.job, self.job.cached_tokens or 0
        read = min(job.read, job.prompt_tokens)
        reading = (job.first_token or now) - (job.admitted or now)
        stalled = job.first_token is None and job.phase not in ("prefill", "decode")
        missed = self.diverged if self.diverged is not None and cached <= self.diverged else None
        starts = job.request.message_starts
        output, parts = job.tail.read()
        return SessionStatus(
            id=self.id,
            agent=job.request.agent[:_NAME_LENGTH],
            name=job.request.session[:_NAME_LENGTH],
            model=job.model.id,
            state=self.state,
            since=self.since,
            turn=self.turn,
            context_tokens=job.known,
            prompt_tokens=job.prompt_tokens,
            cached_tokens=cached,
            prefilled_tokens=read,
            output_tokens=job.output_tokens,
            own_bytes=own_bytes,
            shared_bytes=shared_bytes,
            tokens_per_second=self._rate(),
            prefill_tokens_per_second=0 if stalled or reading <= 0 else (read - cached) / reading,
            time_to_first_token=job.first_token - job.submitted if job.first_token else None,
            speeds=tuple(self.speeds),
            output=output,
            parts=parts,
            finish_reason=job.finish_reason,
            diverged_token=missed,
            diverged_message=(
                max(0, bisect.bisect(starts, missed) - 1) if starts and missed is not None else None
            ),
            paused_for_memory=job.phase == "queued" and job.starved_since is not None,
            drafter=job.tally.drafter,
            drafted_tokens=job.tally.drafted,
            accepted_tokens=job.tally.accepted,
            draft_gain=job.tally.gain,
        )

    def _rate(self) -> float:
        if len(self._samples) < 2:
            return 0.0
        (start, before), (end, after) = self._samples[0], self._samples[-1]
        return (after - before) / (end - start) if end > start else 0.0


class Conversations:
    def __init__(self) -> None:
        self.by_id: dict[str, Conversation] = {}
        self._ids = itertools.count(1)

    def add(self, job: Job) -> Conversation:
        """Siblings may share a name, so a turn follows the resting one that it is most like."""
        likeness = {
            conversation: common_length(conversation.job.prompt, job.prompt)
            for conversation in self.named(job)
            if conversation.job.phase == "done"
        }
        if likeness:
            conversation = max(likeness, key=likeness.__getitem__)
            conversation.follow(job, likeness[conversation])
        else:
            conversation = Conversation(str(next(self._ids)), job)
            self.by_id[conversation.id] = conversation
        job.paused = conversation.paused
        return conversation

    def named(self, job: Job) -> list[Conversation]:
        return [
            conversation
            for conversation in self.by_id.values()
            if job.owner
            and (conversation.job.owner, conversation.job.model) == (job.owner, job.model)
        ]

    def update(self, now: float) -> None:
        for conversation in self.by_id.values():
            conversation.update(now)
        ended = [c for c in self.by_id.values() if c.job.phase == "done"]
        ended.sort(key=lambda conversation: -conversation.since)
        for i, conversation in enumerate(ended):
            if i >= _MOST_RESTING or time.time() - conversation.since > _RESTING_SECONDS:
                del self.by_id[conversation.id]
