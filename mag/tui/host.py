"""The workbench's half in the serving process: its log, its models on disk and its benchmark.

A benchmark runs here wherever the screen is, so its figures are the same and it outlives a
lost terminal.
"""

import logging
import threading
import time
from collections import deque

from mag import bench
from mag.engine import Engine
from mag.engine.errors import one_line
from mag.errors import MagError
from mag.tui import text
from mag.tui.frame import Benches, CancelBench, LogEntry, Page, RunBench, Topic
from mag.tui.shelf import Shelf

log = logging.getLogger(__name__)

_LOG_ENTRIES, _LOG_LENGTH = 500, 1000
_MOST_RUNS = 12  # of each workload
_RESCAN_SECONDS = 30.0  # for what other processes have added
_CANCEL_SECONDS = 5.0


class Journal(logging.Handler):
    """The latest records of the log, for its screen."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.entries: deque[LogEntry] = deque(maxlen=_LOG_ENTRIES)

    def emit(self, record: logging.LogRecord) -> None:
        message = text.logged(record)[:_LOG_LENGTH]
        if record.levelno >= logging.ERROR:
            self.entries.append(LogEntry(record.created, "error", message))
        else:
            warning = record.levelno >= logging.WARNING
            self.entries.append(LogEntry(record.created, "warning" if warning else "info", message))


class Host:
    """The serving process's side of the workbench. Any thread may use it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._journal, self._lock = Journal(), threading.Lock()
        logging.getLogger("mag").setLevel(logging.INFO)
        logging.getLogger().addHandler(self._journal)
        self._running: tuple[bench.Benchmark, threading.Thread] | None = None
        self._error: str | None = None
        self._runs: tuple[object, tuple[bench.Run, ...]] = None, ()  # with what they are valid for
        self._shelf = Shelf(engine)
        self._ended = 0  # benchmarks

    def close(self) -> None:
        """Call it before the engine stops, so that a benchmark can store its rows."""
        if running := self._running:
            running[0].cancel()
            running[1].join(_CANCEL_SECONDS)
        logging.getLogger().removeHandler(self._journal)

    def page(self, topic: Topic) -> Page:
        if topic == "log":
            return Page(log=tuple(self._journal.entries))
        benches = self._benches()
        if topic == "bench":
            return Page(bench=benches)
        return self._shelf.page(benches.runs, quiet=bool(benches.running))

    def act(self, action: RunBench | CancelBench) -> None:
        with self._lock:
            if isinstance(action, CancelBench):
                if self._running:
                    self._running[0].cancel()
                return
            if self._running:
                raise MagError("a benchmark is running already: wait for it, or cancel it")
            workload, target = bench.find(action.workload), bench.Local(self.engine)
            benchmark = bench.Benchmark(workload, workload.parse(action.parameters), target)
            log.info("the %s benchmark begins on %s", workload.name, target.served.id)
            thread = threading.Thread(target=self._run, args=[benchmark], daemon=True)
            self._running, self._error = (benchmark, thread), None
            thread.start()

    def _run(self, benchmark: bench.Benchmark) -> None:
        try:
            log.info("the %s benchmark is %s", benchmark.workload.name, benchmark.run().state)
        except Exception as error:  # the screen is the only place where it can show
            expected = isinstance(error, MagError)
            self._error = one_line(error)
            log.error("the benchmark failed: %s", self._error, exc_info=not expected)
        finally:
            self._ended += 1
            self._running = None

    def _benches(self) -> Benches:
        running = self._running
        if self._runs[0] != (valid := (self._ended, time.monotonic() // _RESCAN_SECONDS)):
            stored = bench.history()
            kinds = ([run for run in stored if run.workload == name] for name in bench.WORKLOADS)
            self._runs = valid, tuple(run for runs in kinds for run in runs[:_MOST_RUNS])
        if running is None:
            return Benches(error=self._error, runs=self._runs[1])
        benchmark = running[0]
        return Benches(
            benchmark.workload.name, benchmark.progress, benchmark.rows, runs=self._runs[1]
        )
