"""The rows of the sessions table: one for each conversation, running or at rest."""

from __future__ import annotations

import itertools
import time
from collections import deque
from dataclasses import dataclass, field

from mag.engine.cache.radix_tree import Node
from mag.engine.cache.units import common_length
from mag.engine.reporting.accounting import NAME_LENGTH
from mag.engine.reporting.divergence import message_at
from mag.engine.scheduling.sequence import Sequence
from mag.engine.status.snapshot import SessionState, SessionStatus

_MOST_RESTING, _RESTING_SECONDS = 128, 3600
_SPEEDS = 30  # seconds of history
_RATE_SECONDS = 1.0  # the window of a current speed


@dataclass(eq=False)
class SessionRow:
    """One conversation: its latest sequence, and its recent speeds."""

    id: str
    seq: Sequence  # its latest
    turn: int = 1
    paused: bool = False  # holds its later turns too
    state: SessionState = "queued"
    since: float = field(default_factory=time.time)
    node: Node | None = None  # the end of what it has in the cache
    speeds: deque[float] = field(default_factory=lambda: deque(maxlen=_SPEEDS))
    _second: int = 0  # the one that `_tally` is counting
    _tally: int = 0
    _counted: int = 0  # of the sequence's output
    _samples: deque[tuple[float, int]] = field(default_factory=deque)  # when, and output by then

    def follow(self, seq: Sequence) -> None:
        self.seq, self.turn, self._counted = seq, self.turn + 1, 0
        self._samples.clear()

    def update(self, now: float) -> None:
        seq = self.seq
        state: SessionState
        if self.paused or (
            seq.phase == "queued" and seq.memory_wait.since and seq.timings.admitted
        ):
            state = "paused"
        elif seq.phase == "done":
            state = "resting"
        elif seq.phase == "queued":
            state = "queued"
        else:
            state = "decode" if seq.num_computed >= seq.prefill.end else "prefill"
        if state != self.state:
            self.state, self.since = state, time.time()
            self._samples.clear()
        self.node = seq.lease.node if seq.lease else seq.node or self.node
        seq.node = None
        self._second = max(self._second or int(now), int(now) - _SPEEDS - 1)
        while self._second < int(now):
            self.speeds.append(float(self._tally))
            self._second, self._tally = self._second + 1, 0
        self._tally += seq.output_tokens - self._counted
        self._counted = seq.output_tokens
        samples = self._samples
        if state == "decode" and not (samples and samples[-1][1] == seq.output_tokens):
            samples.append((seq.timings.last_token, seq.output_tokens))
            while len(samples) > 2 and samples[1][0] < now - _RATE_SECONDS:
                samples.popleft()

    def status(self, now: float, device: str, own_bytes: int, shared_bytes: int) -> SessionStatus:
        seq, cached = self.seq, self.seq.output.cached_tokens or 0
        prefilled = min(seq.num_computed, seq.prompt_tokens)
        seconds = (seq.timings.first_token or now) - (seq.timings.admitted or now)
        stalled = seq.timings.first_token is None and seq.phase not in ("prefill", "decode")
        diverged, split = seq.miss.token if seq.miss else None, seq.timings.split()
        starts = seq.request.message_starts
        output, parts = seq.output.preview.read()
        return SessionStatus(
            id=self.id,
            agent=seq.request.agent[:NAME_LENGTH],
            person=seq.request.person.name,
            person_id=seq.request.person.id,
            name=seq.request.session[:NAME_LENGTH],
            model=seq.request.model,
            device=device,
            state=self.state,
            since=self.since,
            turn=self.turn,
            context_tokens=seq.num_tokens,
            prompt_tokens=seq.prompt_tokens,
            cached_tokens=cached,
            prefilled_tokens=prefilled,
            output_tokens=seq.output_tokens,
            own_bytes=own_bytes,
            shared_bytes=shared_bytes,
            tokens_per_second=self._rate(),
            prefill_tokens_per_second=0
            if stalled or seconds <= 0
            else (prefilled - cached) / seconds,
            time_to_first_token=seq.timings.time_to_first_token,
            queue_seconds=split.queue,
            load_seconds=split.load,
            prefill_seconds=split.prefill,
            decode_seconds=split.decode,
            speeds=tuple(self.speeds),
            output=output,
            parts=parts,
            finish_reason=seq.output.finish_reason,
            cache_miss=seq.miss.words if seq.miss else "",
            diverged_token=diverged,
            diverged_message=None if diverged is None else message_at(starts, diverged),
            paused_for_memory=seq.phase == "queued" and seq.memory_wait.since is not None,
            drafter=seq.draft_stats.drafter,
            drafted_tokens=seq.draft_stats.drafted,
            accepted_tokens=seq.draft_stats.accepted,
            draft_gain=seq.draft_stats.gain,
        )

    def _rate(self) -> float:
        if len(self._samples) < 2:
            return 0.0
        (start, before), (end, after) = self._samples[0], self._samples[-1]
        return (after - before) / (end - start) if end > start else 0.0


class SessionTracker:
    """The conversations that are running, or have rested for under an hour."""

    def __init__(self) -> None:
        self.by_id: dict[str, SessionRow] = {}
        self._ids = itertools.count(1)

    def add(self, seq: Sequence) -> None:
        """Give a sequence the resting row that it goes on from, or a new one for a new branch."""
        nearest, common = self.nearest(seq)
        if nearest and _goes_on(nearest.seq, seq, common):
            row, seq.branch = nearest, nearest.seq.branch
            row.follow(seq)
        else:
            row = SessionRow(str(next(self._ids)), seq)
            self.by_id[row.id] = row
        seq.paused = row.paused

    def nearest(self, seq: Sequence) -> tuple[SessionRow | None, int]:
        """The resting row of its name whose prompt is most like its own, and what they share."""
        rows = (row for row in self.by_id.values() if row.seq.phase == "done")
        alike = [
            (row, common_length(row.seq.prompt_keys, seq.prompt_keys))
            for row in rows
            if seq.request.session and _name(row.seq) == _name(seq)
        ]
        return max(alike, key=lambda pair: pair[1], default=(None, 0))

    def update(self, now: float) -> None:
        for row in self.by_id.values():
            row.update(now)
        ended = [c for c in self.by_id.values() if c.seq.phase == "done"]
        ended.sort(key=lambda row: -row.since)
        for i, row in enumerate(ended):
            if i >= _MOST_RESTING or time.time() - row.since > _RESTING_SECONDS:
                del self.by_id[row.id]


def _name(seq: Sequence) -> object:
    """People who share a cache still have rows of their own."""
    request = seq.request
    return seq.model, request.person, request.cache_salt, request.agent, request.session


def _goes_on(before: Sequence, after: Sequence, common: int) -> bool:
    """Whether a prompt is the same branch's next turn or its retry, and not a sibling's.

    One with more messages counts even where it differs early: the row then shows that miss.
    """
    starts, later_starts = before.request.message_starts, after.request.message_starts
    if not (starts and later_starts):
        return 2 * common > before.prompt_tokens
    return common >= starts[-1] or len(later_starts) > len(starts)
