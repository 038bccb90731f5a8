"""Takes the record of each request and error, for history and for Prometheus."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from starlette.requests import HTTPConnection

from mag.engine.reporting.accounting import Accounting
from mag.history.record import ErrorRecord, RequestRecord
from mag.history.store import HistoryStore, history_file
from mag.history.writer import HistoryWriter
from mag.server.usage.names import AgentNames
from mag.server.usage.series import Series

Record = TypeVar("Record", RequestRecord, ErrorRecord)


class Recorder:
    """Any thread may use it, and only `store` blocks."""

    def __init__(self, accounting: Accounting, days: int) -> None:
        """With no `days`, nothing is written."""
        self.series = Series()
        self._accounting, self._store = accounting, HistoryStore(history_file())
        self._writer = HistoryWriter(self._store, days) if days else None
        self._day, self._agents = 0, AgentNames()
        self._lock = threading.Lock()

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._writer:
            self._writer.start()
        self._accounting.observers.append(self._add)
        try:
            yield
        finally:
            self._accounting.observers.remove(self._add)
            if self._writer:
                self._writer.stop()

    def store(self) -> HistoryStore:
        """With all that has been recorded so far."""
        if self._writer:
            self._writer.flush()
        return self._store

    def add_error(self, record: ErrorRecord, *, counted: bool) -> None:
        """`counted`: the engine has a record of the request, so the totals have it already."""
        with self._lock:
            self.series.add_error(record.person_id, record.person, record.status)
            if not counted:
                self._accounting.count_error(record.status)
                if self._writer:
                    self._writer.add_error(self._named(record))

    def _add(self, record: RequestRecord) -> None:
        with self._lock:
            self.series.add(record)
            if self._writer:
                self._writer.add(self._named(record))

    def _named(self, record: Record) -> Record:
        """History begins afresh each day, so a burst of odd names shuts out no later agent."""
        if (day := int(record.time // 86400)) > self._day:
            self._day, self._agents = day, AgentNames()
        return replace(record, agent=self._agents.of(record.person_id, record.agent))


def recorder_of(connection: HTTPConnection) -> Recorder:
    recorder: Recorder = connection.app.state.recorder
    return recorder
