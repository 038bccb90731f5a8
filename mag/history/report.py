"""Sums over past requests, by person, agent, model and day."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from mag.history.record import is_refusal
from mag.history.store import HistoryStore, Selection

By = Literal["person", "agent", "model", "day"]
GROUPINGS: tuple[By, ...] = get_args(By)

_DAY = "date(time, 'unixepoch', 'localtime') AS day"
_REQUESTS = f"""SELECT person, agent, model, {_DAY}, miss_cause,
    count(*) AS requests, sum(outcome = 'error') AS failed,
    sum(prompt_tokens) AS prompt_tokens, sum(cached_tokens) AS cached_tokens,
    sum(prompt_tokens * (task = 'generate')) AS cacheable_tokens,
    sum(output_tokens) AS output_tokens, sum(queue_seconds) AS queue_seconds,
    sum(load_seconds) AS load_seconds, sum(prefill_seconds) AS prefill_seconds,
    sum(decode_seconds) AS decode_seconds, sum(joules) AS joules,
    max(queue_seconds + load_seconds) AS longest_wait
    FROM requests {{where}} GROUP BY person, agent, model, day, miss_cause"""
_ERRORS = f"""SELECT person, agent, '' AS model, {_DAY}, status, sum(count) AS count
    FROM errors {{where}} GROUP BY person, agent, day, status"""
_COUNTS = ("requests", "failed", "refused", "prompt_tokens", "cached_tokens", "output_tokens")
_SECONDS = ("queue_seconds", "load_seconds", "prefill_seconds", "decode_seconds")

Cell = dict[str, Any]  # sums over the requests that agree in every grouping


@dataclass(frozen=True)
class Sums:
    """The requests of one person, agent, model or day. A figure that is unknown is `None`."""

    name: str = ""
    requests: int = 0  # that the engine took on
    failed: int = 0
    refused: int = 0  # these are not among `requests`
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cache_share: float | None = None  # of the prompts for replies: other models have no cache
    queue_seconds: float = 0.0
    load_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    mean_wait_seconds: float | None = None  # a wait is a request's queue and load
    longest_wait_seconds: float | None = None
    joules: float | None = None
    misses: dict[str, int] = field(default_factory=dict)  # requests, by cause

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


@dataclass(frozen=True)
class Report:
    """Days are in order, and other rows have the most tokens first."""

    total: Sums = field(default_factory=Sums)
    rows: dict[By, tuple[Sums, ...]] = field(default_factory=lambda: dict.fromkeys(GROUPINGS, ()))

    @property
    def usual_grouping(self) -> By:
        return "person" if any(row.name for row in self.rows["person"]) else "agent"


def report(store: HistoryStore, selection: Selection) -> Report:
    """Days are those of this machine's time zone. It blocks, and may raise `StorageError`."""
    cells = store.database.run(lambda db: list(_cells(db, selection))) or []
    return Report(_sums("", cells), {by: _grouped(cells, by) for by in GROUPINGS})


def _cells(db: sqlite3.Connection, selection: Selection) -> Iterator[Cell]:
    db.row_factory = sqlite3.Row
    yield from map(dict, db.execute(_REQUESTS.format(where=selection.where), selection._asdict()))
    for row in db.execute(_ERRORS.format(where=selection.where), selection._asdict()):
        yield dict(row) | {"refused" if is_refusal(row["status"]) else "failed": row["count"]}


def _grouped(cells: list[Cell], by: By) -> tuple[Sums, ...]:
    groups: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        groups[cell[by]].append(cell)
    rows = [_sums(name, groups[name]) for name in sorted(groups)]
    return tuple(rows if by == "day" else sorted(rows, key=lambda row: -row.tokens))


def _sums(name: str, cells: list[Cell]) -> Sums:
    def known(key: str) -> list[Any]:
        return [cell[key] for cell in cells if cell.get(key) is not None]

    sums = {key: sum(known(key)) for key in _COUNTS}
    sums |= {key: sum(known(key), 0.0) for key in _SECONDS}
    cacheable, waited = sum(known("cacheable_tokens")), sums["queue_seconds"] + sums["load_seconds"]
    misses = Counter[str]()
    for cell in cells:
        if cause := cell.get("miss_cause"):
            misses[cause] += cell["requests"]
    return Sums(
        name,
        **sums,
        cache_share=sums["cached_tokens"] / cacheable if cacheable else None,
        mean_wait_seconds=waited / sums["requests"] if sums["requests"] else None,
        longest_wait_seconds=max(known("longest_wait"), default=None),
        joules=sum(joules) if (joules := known("joules")) else None,
        misses=dict(misses.most_common()),
    )
