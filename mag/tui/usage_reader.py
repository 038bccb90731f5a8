"""Fetches the Usage screen's reports, less often than frames are drawn."""

from __future__ import annotations

import math
import time
from datetime import date, datetime, timedelta
from typing import TYPE_CHECKING

from mag.history.report import Report

if TYPE_CHECKING:  # the first frame does not wait for httpx
    from mag.tui.client import ControlClient

PERIODS = {"today": 1, "7 days": 7, "30 days": 30}
PATIENCE = 60.0  # seconds for an answer: a full history takes several to sum

_FRESH_SECONDS = 2.0
_SERVER_SHARE = 0.02  # of a core, that summing a long history may take there


class UsageReader:
    """A report for each of `PERIODS`."""

    def __init__(self) -> None:
        self._reports: tuple[Report, ...] = ()
        self._due = -math.inf

    def read(self, client: ControlClient) -> tuple[Report, ...]:
        if (began := time.monotonic()) >= self._due:
            self._reports = tuple(_fetch(client, days) for days in PERIODS.values())
            self._due = began + max(_FRESH_SECONDS, (time.monotonic() - began) / _SERVER_SHARE)
        return self._reports


def _fetch(client: ControlClient, days: int) -> Report:
    first = date.today() - timedelta(days - 1)
    since = datetime(first.year, first.month, first.day).timestamp()
    answer = client.request("GET", f"/mag/usage?since={since:.0f}", seconds=PATIENCE)
    return client.parse(Report, answer)
