"""Counts each request that ends, logs it, and hands its record to whoever keeps them."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from mag.engine.pooling.queue import PoolingRequest
from mag.engine.reporting.energy import EnergyShares
from mag.engine.scheduling.sequence import Sequence
from mag.engine.scheduling.timings import Timings
from mag.engine.status.governor import EnergyReading
from mag.engine.status.snapshot import Totals
from mag.history.record import RequestRecord, is_refusal

log = logging.getLogger("mag.requests")

NAME_LENGTH = 200

Observer = Callable[[RequestRecord], None]  # called on the engine's thread, and must not block


class Accounting:
    """The totals since the start, and the stream of records."""

    def __init__(self) -> None:
        self.totals = Totals()
        self.observers: list[Observer] = []
        self._energy = EnergyShares()
        self._lock = threading.Lock()

    def count_error(self, status: int) -> None:
        """From any thread: a request got this HTTP status, and the engine had no part in that."""
        self._add(refused=is_refusal(status), errors=not is_refusal(status))

    def begin(self, timings: Timings) -> None:
        self._energy.open(timings)

    def end(self, seq: Sequence) -> None:
        request, miss = seq.request, seq.miss
        record = RequestRecord(
            time.time(),
            request.person.id,
            request.person.name,
            request.agent[:NAME_LENGTH],
            request.model,
            outcome=seq.output.finish_reason or "error",
            prompt_tokens=seq.prompt_tokens,
            cached_tokens=seq.output.cached_tokens or 0,
            output_tokens=seq.output_tokens,
            drafted_tokens=seq.draft_stats.drafted,
            accepted_tokens=seq.draft_stats.accepted,
            miss_cause=miss.cause if miss else "",
            miss=miss.words if miss else "",
        )
        self._end(seq.timings, record)

    def end_pooled(self, request: PoolingRequest) -> None:
        request.timings.enter(None)
        person = request.client.person
        whole = len(request.results) == len(request.inputs)
        record = RequestRecord(
            time.time(),
            person.id,
            person.name,
            request.client.agent[:NAME_LENGTH],
            request.model.id,
            request.model.task,
            outcome="error" if request.error else "stop" if whole else "cancelled",
            prompt_tokens=request.tokens,
        )
        self._end(request.timings, record)

    def settle(self, reading: EnergyReading | None) -> None:
        """Pass on the records whose energy is known by now."""
        for record in self._energy.settle(reading):
            for observer in list(self.observers):
                try:
                    observer(record)
                except Exception:
                    log.exception("a request could not be recorded")

    def _end(self, timings: Timings, record: RequestRecord) -> None:
        split = timings.split()
        record = replace(
            record,
            queue_seconds=split.queue,
            load_seconds=split.load,
            prefill_seconds=split.prefill,
            decode_seconds=split.decode,
            first_token_seconds=timings.time_to_first_token,
        )
        self._add(
            requests=1,
            errors=record.outcome == "error",
            prompt_tokens=record.prompt_tokens,
            cached_tokens=record.cached_tokens,
            output_tokens=record.output_tokens,
            drafted_tokens=record.drafted_tokens,
            accepted_tokens=record.accepted_tokens,
        )
        log.info("%s", record.line)
        self._energy.close(timings, record)

    def _add(self, **counts: int) -> None:
        with self._lock:
            sums = {name: getattr(self.totals, name) + count for name, count in counts.items()}
            self.totals = replace(self.totals, **sums)
