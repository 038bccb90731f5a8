"""All replicas as one engine, for the routes that show and steer it."""

import contextlib
import logging
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import astuple, replace
from pathlib import Path

from mag import paths
from mag.cluster.messages import Failure, LogLine, ReplicaReport, Replicas
from mag.engine import Command, InvalidRequestError, Snapshot
from mag.engine.commands import Cancel, Limit, Load, Pause, Resume, Unload
from mag.engine.reporting.accounting import Accounting
from mag.engine.status.merge import merged, on_box, unlabelled
from mag.engine.status.snapshot import ModelStatus, Totals
from mag.errors import cause_of, quoted
from mag.server.errors import ApiError

log = logging.getLogger(__name__)

NONE_READY = "no replica is ready: try again shortly"

_POLL_SECONDS = 1.0
_REPORT_SECONDS = 1.5  # a status may wait for two rounds, and its clients give up after 5 s
_OBEY_SECONDS = 3.0


class Overview:
    """What the replicas last reported. Any thread may use it, and its methods block."""

    def __init__(self, replicas: Replicas) -> None:
        self.accounting = Accounting()  # the front's own refusals, and the stream of all records
        self.wanted = 0  # replicas
        self._replicas, self._lock = replicas, threading.Lock()
        self._reports: dict[str, ReplicaReport] = {}
        self._counts: dict[str, int] = {}  # these two keep the dead, so that no total falls
        self._totals: dict[str, Totals] = {}
        self._limits: dict[Limit, None] = {}  # in the order given, for replicas yet to come
        self._started, self._asked = time.time(), 0.0
        self._merged = Snapshot(self._started, self._started)

    @property
    def ready(self) -> int:
        """Replicas that take requests."""
        return len(self._reports)

    @property
    def boxes(self) -> list[str]:
        return sorted({report.box for report in self._reports.values()})

    @property
    def snapshot(self) -> Snapshot:
        """It does not block. `refresh` brings it up to date."""
        snapshot, own = self._merged, self.accounting.totals
        snapshot = replace(snapshot, totals=_sum([snapshot.totals, own]))
        if self.ready < self.wanted:
            short = f"{self.ready} of {self.wanted} replicas are ready"
            snapshot = replace(snapshot, error=short)
        return snapshot

    def models_folder(self) -> Path:
        return paths.models_dir()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Keeps history and the log flowing while nobody asks, and collects the rest at the end."""
        stopped = threading.Event()

        def follow() -> None:
            while not stopped.wait(_POLL_SECONDS):
                self.refresh()
            self.refresh()

        thread = threading.Thread(target=follow, name="mag-overview", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def refresh(self) -> None:
        """Callers that arrive during one round share the next."""
        arrived = time.monotonic()
        with self._lock:
            if self._asked > arrived:
                return
            self._asked = time.monotonic()
            answers = self._replicas.broadcast(_REPORT_SECONDS, "report", dict(self._counts))
            reports = {each.label: each for each in answers if isinstance(each, ReplicaReport)}
            for report in reports.values():
                self._take(report)
            if len(reports) < len(answers):  # some are slow, and it is for Ray to call them dead
                reports = self._reports | reports
            for label in self._reports.keys() - reports.keys():
                log.warning("a replica on %s has gone", self._reports[label].box)
            self._reports = dict(sorted(reports.items(), key=lambda each: _place(each[1])))
            self._merged = self._merge()

    def command(self, command: Command) -> None:
        """As `Engine.command`."""
        self.refresh()
        if not (reports := self._reports):
            raise ApiError(503, NONE_READY)
        if isinstance(command, Pause | Resume | Cancel):
            label, own = unlabelled(command.session)
            if label not in reports:
                raise InvalidRequestError(f"there is no session {quoted(command.session)}")
            self._order(replace(command, session=own), [label])
        elif isinstance(command, Limit):
            self._limit(command)
        elif isinstance(command, Unload) and command.forget:
            raise InvalidRequestError("a cluster keeps its models: start it again without this one")
        else:
            self._order(command, reports)
        self.refresh()

    def fetch_and_load(self, command: Load) -> ModelStatus:
        """Waits until every replica has the model loaded."""
        self.command(command)
        _check(answers := self._replicas.broadcast(None, "load", command.model))
        self.refresh()
        if not (model := answers and self.snapshot.model(answers[0])):
            raise ApiError(503, NONE_READY)
        return model

    def _limit(self, limit: Limit) -> None:
        limit.changes()  # a wrong value is refused here, once
        with self._lock:
            there = [each for each in self._reports.values() if limit.box in (None, each.box)]
            if not there:
                boxes = ", ".join(self.boxes)
                raise InvalidRequestError(f"there is no box {quoted(limit.box)}: use {boxes}")
            holders = [report for report in there if _is_for(limit, report)] or there
            self._order(replace(limit, box=None), [report.label for report in holders])
            self._limits.pop(limit, None)
            self._limits[limit] = None

    def _order(self, command: Command, labels: Collection[str]) -> None:
        _check(self._replicas.broadcast(_OBEY_SECONDS, "obey", command, set(labels)))

    def _take(self, report: ReplicaReport) -> None:
        if report.label not in self._counts:
            self._welcome(report)
        self._counts[report.label] = report.count
        self._totals[report.label] = report.snapshot.totals
        for item in report.news:
            if isinstance(item, LogLine):
                logging.getLogger(item.logger).log(item.level, "%s: %s", report.box, item.text)
            else:
                for observer in list(self.accounting.observers):
                    observer(item)

    def _welcome(self, report: ReplicaReport) -> None:
        log.info("a replica on %s is ready", report.box)
        for limit in (each for each in self._limits if _is_for(each, report)):
            try:
                self._order(replace(limit, box=None), [report.label])
            except ApiError as error:
                log.warning("a limit may not hold on %s: %s", report.box, error)

    def _merge(self) -> Snapshot:
        each = {label: on_box(one.snapshot, one.box) for label, one in self._reports.items()}
        whole = merged(each) if each else Snapshot()
        well = any(snapshot.health == "ok" for snapshot in each.values())
        return replace(
            whole,
            time=time.time(),
            started=self._started,
            health="ok" if well else "starting",
            totals=_sum(self._totals.values()),
        )


def _check(answers: list[object]) -> None:
    for answer in answers:
        if isinstance(answer, Failure):
            raise answer.error()
        if isinstance(answer, Exception):
            log.warning("a replica has not answered a command: %s", cause_of(answer))
            raise ApiError(503, "a replica has not answered, and may have missed this command")


def _place(report: ReplicaReport) -> tuple[str, list[str]]:
    return report.box, [device.name for device in report.snapshot.devices]


def _is_for(limit: Limit, report: ReplicaReport) -> bool:
    box, devices = _place(report)
    return limit.box in (None, box) and limit.device in (None, *devices)


def _sum(totals: Collection[Totals]) -> Totals:
    return Totals(*map(sum, zip(*map(astuple, totals), strict=True)))
