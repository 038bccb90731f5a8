"""Writes history on a thread of its own, so that no request waits for the disk."""

import logging
import math
import threading
import time
from collections import deque

from mag.database import StorageError
from mag.history.record import ErrorRecord, RequestRecord
from mag.history.store import ErrorGroup, HistoryStore

log = logging.getLogger(__name__)

MOST_WAITING = 10_000  # records of each kind that wait in memory while the file cannot be written
_WRITE_SECONDS, _SWEEP_SECONDS = 1.0, 3600.0


class HistoryWriter:
    """Takes records from any thread, and writes them about once a second."""

    def __init__(self, store: HistoryStore, days: int) -> None:
        self._store, self._days = store, days
        self._requests: deque[RequestRecord] = deque(maxlen=MOST_WAITING)
        self._errors: dict[ErrorGroup, tuple[float, int]] = {}
        self._taking, self._writing = threading.Lock(), threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mag-history", daemon=True)
        self._swept = -math.inf
        self._trouble: str | None = None  # that the log has had

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Write what is left."""
        self._stopped.set()
        self._thread.join()
        self.flush()

    def add(self, record: RequestRecord) -> None:
        with self._taking:
            self._requests.append(record)

    def add_error(self, record: ErrorRecord) -> None:
        with self._taking:
            self._count(ErrorGroup.of(record), record.time, 1)

    def flush(self) -> None:
        """Blocks. What cannot be written waits for the next try."""
        with self._writing:
            with self._taking:
                requests, self._requests = self._requests, deque(maxlen=MOST_WAITING)
                errors, self._errors = self._errors, {}
            if not (requests or errors):
                return
            try:
                self._store.add(requests, errors)
            except StorageError as error:
                self._warn(error)
                with self._taking:
                    requests.extend(self._requests)
                    self._requests = requests
                    for group, tally in errors.items():
                        self._count(group, *tally)
            else:
                self._trouble = None

    def _count(self, group: ErrorGroup, when: float, count: int) -> None:
        if group in self._errors or len(self._errors) < MOST_WAITING:
            latest, before = self._errors.get(group, (when, 0))
            self._errors[group] = max(latest, when), before + count

    def _run(self) -> None:
        while True:
            if time.monotonic() - self._swept >= _SWEEP_SECONDS:
                self._swept = time.monotonic()
                try:
                    self._store.sweep(self._days)
                except StorageError as error:
                    self._warn(error)
            if self._stopped.wait(_WRITE_SECONDS):
                return
            self.flush()

    def _warn(self, error: StorageError) -> None:
        if self._trouble != str(error):
            self._trouble = str(error)
            log.warning("history cannot be written to %s: %s", self._store.database.path, error)
