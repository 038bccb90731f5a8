"""Continuous batching with chunked prefill: what the next step holds. Policy over integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from mag.engine.scheduling.chunk_times import ChunkTimes
from mag.engine.scheduling.fair_share import Client, FairShare, Queued
from mag.kernels.ir.control import MIXED_CHUNKS

DECODER_WAIT = 0.08  # seconds that a prefill chunk may keep decoding sessions waiting
DECODE_SHARE = 0.2  # of the time, for steps that only decode while one prompt is read
QUEUED_SECONDS = 0.025  # of decoding on the device, which rides out a frame of the workbench
FEWEST_AHEAD, MOST_AHEAD = 3, 16
MOST_SCORED = 256  # tokens of a chunk that is scored, since each takes a row of logits


@dataclass
class PrefillPlan:
    """Where a sequence's prefill ends, and where its chunks must."""

    end: int = 0
    marks: list[int] = field(default_factory=list)  # ascending; a state snapshot is taken at each
    overlap: int = 0  # up to here the cache has KV, which is computed again for the state's sake
    common: dict[int, int] = field(default_factory=dict)  # with other prompts, by their arrival
    unscored: range = range(0)  # the positions whose logits are still wanted, to score the prompt

    def chunk_end(self, start: int) -> int:
        """The furthest that a chunk from `start` may go. It is scored whole, or not at all."""
        end = self.marks[0] if self.marks else self.end
        if start in self.unscored:
            return min(end, self.unscored.stop, start + MOST_SCORED)
        return min(end, self.unscored.start) if self.unscored else end


class Prefilling(Queued, Protocol):
    """As much of a sequence in prefill as the scheduler sees."""

    num_scheduled: int
    prefill: PrefillPlan


R = TypeVar("R", bound=Prefilling)


class Scheduler:
    """A step is a token for every decoding sequence, and some sequences' prefill chunks."""

    def __init__(self, buckets: Sequence[int], doubling_depth: float) -> None:
        self._buckets, self._times = buckets, ChunkTimes(buckets, doubling_depth)
        self._decode_seconds = 0.0
        self._owed = 0.0  # seconds of decoding due before the next chunk; below 0 if overpaid
        self._had_oldest: set[Client] = set()  # those whose last chunk went to their oldest
        self.fair_share = FairShare()
        self._prefilling = False

    @property
    def steps_ahead(self) -> int:
        """How many steps may be queued. Beside a prefill, more would lengthen decoders' waits."""
        if self._prefilling or not self._decode_seconds:
            return FEWEST_AHEAD
        return min(max(int(QUEUED_SECONDS / self._decode_seconds), FEWEST_AHEAD), MOST_AHEAD)

    def plan(self, prefilling: Sequence[R], *, decoding: int, brief: bool) -> list[tuple[R, int]]:
        """The next step's chunks, beside so many decoding sequences. `brief` asks for a short one.

        Further chunks join the first only as far as the step stays short. One that is scored
        has the step to itself.
        """
        self._prefilling = bool(prefilling)
        if not (prefilling and decoding):
            self._owed = 0.0
        if not prefilling or self._owed > 0:
            self._owed -= self._decode_seconds or self._owed
            return []
        chunks: list[tuple[R, int]] = []
        waiting, used, deepest, seconds = list(prefilling), decoding, 0, 0.0
        while waiting and len(chunks) < MIXED_CHUNKS:
            client = self.fair_share.next_client(waiting)
            own = [seq for seq in waiting if seq.client == client]
            seq = self._next_of(own)
            done, scored = seq.num_scheduled, seq.num_scheduled in seq.prefill.unscored
            deepest, alone = max(deepest, done), not (decoding or brief or chunks)
            room = (self._buckets[-1] if alone else self._brief_chunk(deepest, decoding)) - used
            if chunks and (room <= 0 or scored):
                break
            count = min(max(room, 1), seq.prefill.chunk_end(done) - done)
            took = self._times.of(count, done) if self._times.known else 0
            self.fair_share.charge(client, round(took * 1e6) or count)
            if client in self._had_oldest or len(own) > 1:
                self._had_oldest ^= {client}
            chunks.append((seq, count))
            waiting.remove(seq)
            used, seconds = used + count, seconds + took
            if scored:
                break
        # A step that only decodes holds up every waiting prompt, and the batch is smaller for that.
        share = DECODE_SHARE / len(prefilling)
        self._owed += min(seconds, self._wait()) * share / (1 - share)
        return chunks

    def ran_alone(self) -> None:
        """The first chunk of the last plan ran without the decoding sequences, so they are next."""
        self._owed = max(self._owed, 1e-9)

    def prefilled(self, count: int, depth: int, seconds: float) -> None:
        self._times.record(count, depth, seconds)

    def decoded(self, seconds: float) -> None:
        self._decode_seconds = _blend(self._decode_seconds, seconds)

    def _next_of(self, own: Sequence[R]) -> R:
        """A client's oldest and shortest in turn, so a warm turn passes a cold one that goes on."""
        if own[0].client in self._had_oldest:
            return min(own, key=lambda seq: (seq.prefill.end - seq.num_scheduled, seq.arrival))
        return min(own, key=lambda seq: seq.arrival)

    def _wait(self) -> float:
        """Where decoding itself is slow, shorter chunks would only waste passes over weights."""
        return max(DECODER_WAIT, 2 * self._decode_seconds)

    def _brief_chunk(self, depth: int, decoding: int) -> int:
        """The rows of a short step. At least half of them are left for chunks."""
        sizes = [n for n in self._buckets if n >= 2 * decoding] or self._buckets[-1:]
        fitting = (
            n for n in sizes if self._times.known and self._times.of(n, depth) <= self._wait()
        )
        return max(fitting, default=sizes[0])


def _blend(old: float | None, new: float) -> float:
    return (old + new) / 2 if old else new
