"""`mag usage`."""

import csv
import math
import re
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from datetime import date, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from mag.cli.console import note, print_json, print_table
from mag.cli.options import CLIENT, Json, Url, with_settings
from mag.errors import MagError, quoted
from mag.settings import Settings
from mag.tui import text

if TYPE_CHECKING:
    from mag.history.record import RequestRecord
    from mag.history.report import By, Report
    from mag.history.store import Selection

_UNITS = {"m": 60, "h": 3600, "d": 86400, "w": 604800}
_LABEL, _SCALE = 13, 16  # columns before a plot, and after it
_LONGEST_NAME, _LONGEST_BAR = 40, 24
_BAR = "TOKENS IN"


@with_settings(*CLIENT)
def usage(
    settings: Settings,
    by: Annotated[
        Literal["person", "agent", "model", "day"] | None,
        typer.Option("--by", help="What a row is. Default: person if any has a key, else agent."),
    ] = None,
    since: Annotated[
        str, typer.Option(metavar="WHEN", help="Such as 12h, 7d, today, 2026-03-01, or all.")
    ] = "30d",
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="The same. A day is included.")
    ] = None,
    requests: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="List the latest N requests, not sums.")
    ] = None,
    json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    url: Url = None,
) -> None:
    """Show tokens, cache share, waits and energy of past requests."""
    from mag.history.record import RequestRecord
    from mag.history.report import Sums
    from mag.history.store import MOST_LISTED, Selection

    if json and as_csv:
        raise MagError("choose one of --json and --csv")
    if requests and by:
        raise MagError("--requests lists single requests, so leave out --by")
    if requests and requests > MOST_LISTED:
        raise MagError(f"--requests lists at most {MOST_LISTED:,}: take the rest with --until")
    end = math.inf if until is None else _moment("--until", until, end=True)
    selection = Selection(_moment("--since", since, end=False), end)
    if selection.since >= selection.until:
        raise MagError(f"--until {until} is not after --since {since}: give an earlier --since")
    found = _read(settings, url, selection, requests or 0)
    if isinstance(found, list):
        rows = [asdict(each) | {"time": _iso(each.time)} for each in found]
        if json:
            print_json(rows)
        elif as_csv:
            _print_csv([each.name for each in fields(RequestRecord)], rows)
        else:
            _print_requests(found)
        return
    by = by or found.usual_grouping
    figures = [each.name for each in fields(Sums) if each.name != "name"]
    rows = [{by: s.name} | {key: getattr(s, key) for key in figures} for s in found.rows[by]]
    if json:
        span = {"since": _iso(selection.since), "until": _iso(min(end, time.time()))}
        total = {key: getattr(found.total, key) for key in figures}
        print_json({"by": by, **span, "rows": rows, "total": total})
    elif as_csv:
        _print_csv([by, *(key for key in figures if key != "misses")], rows)
    elif rows:
        _print_report(found, by)
    else:
        _note_nothing()


def _moment(flag: str, typed: str, *, end: bool) -> float:
    """A day stands for its beginning, or with `end` for its end."""
    word, today = typed.strip().lower(), date.today()
    if word == "all":
        return math.inf if end else 0.0
    if match := re.fullmatch(r"(\d{1,6})\s*([mhdw])", word):
        return max(0.0, time.time() - int(match[1]) * _UNITS[match[2]])
    days = {"today": today, "yesterday": today - timedelta(1)}
    try:
        if word in days or re.fullmatch(r"\d{4}-\d\d-\d\d", word):
            day = (days.get(word) or date.fromisoformat(word)) + timedelta(end)
            return max(0.0, datetime(day.year, day.month, day.day).timestamp())
        return max(0.0, datetime.fromisoformat(typed.strip()).timestamp())
    except (ValueError, OverflowError, OSError):
        forms = "an age such as 12h or 7d, a day such as today or 2026-03-01, or all"
        raise MagError(f"{flag} must be {forms}, not {quoted(typed)}") from None


def _read(
    settings: Settings, url: str | None, selection: "Selection", count: int
) -> "Report | list[RequestRecord]":
    """From the server, which goes by the caller's key, or else from this account's own file."""
    from mag.cli import running
    from mag.database import StorageError
    from mag.history.record import RequestRecord
    from mag.history.report import Report, report
    from mag.history.store import HistoryStore, history_file
    from mag.tui.usage_reader import PATIENCE

    path = history_file()
    if url is not None or running.listening(settings):
        client = running.connect(settings, url)
        query = f"since={selection.since:.3f}&until={selection.until:.3f}&requests={count}"
        try:
            answer = client.request("GET", f"/mag/usage?{query}", seconds=PATIENCE)
        except MagError:
            if url is not None or settings.api_key or not path.exists():
                raise
        else:
            if count:
                return client.parse(list[RequestRecord], answer)
            return client.parse(Report, answer)
    store = HistoryStore(path)
    try:
        return store.latest(selection, count) if count else report(store, selection)
    except StorageError as error:
        raise MagError(f"{path} cannot be read: {error}") from None


def _iso(moment: float) -> str:
    return datetime.fromtimestamp(moment).astimezone().isoformat(timespec="milliseconds")


def _print_csv(titles: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(titles)
    writer.writerows([_csv_cell(row[title]) for title in titles] for row in rows)


def _csv_cell(value: object) -> object:
    """A spreadsheet runs text that begins like a formula. Some begin a cell after a `;` too."""
    if isinstance(value, str):
        return re.sub(
            r"""(^|;)([\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""", r"\1'\2", text.one_line(value)
        )
    return round(value, 6) if isinstance(value, float) else value


def _note_nothing() -> None:
    note("no requests in that time: a server records them, unless its `history` is off")


def _print_requests(records: "list[RequestRecord]") -> None:
    for record in records:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.time))
        print(when, text.one_line(record.line))
    if not records:
        _note_nothing()


def _print_report(report: "Report", by: "By") -> None:
    from mag.tui import usage as shown

    width, total = shutil.get_terminal_size((100, 24)).columns, report.total
    _print_sums(report, by, width)
    print()
    for label, line in (("time", shown.time_split(total)), ("cache misses", shown.misses(total))):
        if line:
            print(f"{label:<{_LABEL}}{line}")
    room = max(8, width - _LABEL - _SCALE)
    if len(days := shown.every_day(report.rows["day"], room)) > 1:
        print(f"\n{'by day':<{_LABEL}}{days[0].name} to {days[-1].name}")
        for measure in shown.plotted(total):
            [plot] = shown.chart(measure, days, room, 1)
            print(f"{measure.noun:<{_LABEL}}{plot} 0 to {measure.spell(shown.top(measure, days))}")


def _print_sums(report: "Report", by: "By", width: int) -> None:
    """With a bar for each row if there is room, for which the longest wait gives way."""
    from mag.tui import usage as shown

    rows, measures = report.rows[by], shown.columns(report.total)
    named = [(shown.name(by, row)[:_LONGEST_NAME], row) for row in rows]
    named += [("total", report.total)] * (len(rows) > 1)
    columns = {by.upper(): [name for name, _ in named]}
    columns |= {each.title: [each.cell(row) for _, row in named] for each in measures}

    def room() -> int:
        used = sum(max(map(len, [title, *cells])) + 2 for title, cells in columns.items())
        return min(_LONGEST_BAR, width - used)

    if room() < len(_BAR):
        columns.pop(shown.LONGEST.title, None)
    if len(rows) > 1 and (length := room()) >= len(_BAR):
        scale = shown.top(shown.PROMPT, rows)
        bars = (shown.bar(shown.PROMPT, row, scale, length).ljust(length, "·") for row in rows)
        columns[_BAR] = [*bars, ""]
    print_table(list(columns), zip(*columns.values(), strict=True))
