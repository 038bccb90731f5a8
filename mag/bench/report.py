"""Runs as JSON and as Markdown."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from mag import paths
from mag.bench.results import ResultColumn, Row, Run
from mag.errors import MagError

_MARKUP = re.compile(r"[\\`*\[\]<>|#&~]|(?<![^\W_])_|_(?![^\W_])")


def cell(column: ResultColumn, row: Row) -> str:
    value = row.get(column.key)
    if value is None or isinstance(value, str):
        return "n/a" if value is None else value
    match column.unit:
        case "tok/s":
            return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}"
        case "seconds":
            return f"{value * 1000:.0f} ms" if value < 0.9995 else f"{value:.2f} s"
        case "bytes":
            return f"{value / 2**20:,.1f} MiB"
        case "share":
            return f"{value:.1%}"
        case "nats":
            return f"{value:.5f}"
        case "ratio":
            return f"{value:.3f}"
    return f"{value:,}"


def to_json(runs: Sequence[Run]) -> str:
    return json.dumps([run.to_json() for run in runs], indent=2) + "\n"


def to_markdown(runs: Sequence[Run]) -> str:
    return "\n".join(map(_section, runs))


def check_name(path: Path) -> None:
    """So that a long run does not end in a file that cannot be written."""
    if path.suffix not in (".json", ".md"):
        raise MagError(f"cannot export to {path}: the name must end in .json or .md")
    if path.is_dir() or not path.parent.is_dir():
        raise MagError(f"cannot export to {path}: it must be a file in a folder that exists")


def export(runs: Sequence[Run], path: Path) -> None:
    """In the format that the name's ending says."""
    check_name(path)
    try:
        text = to_json(runs) if path.suffix == ".json" else to_markdown(runs)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise MagError(f"cannot export to {path}: {paths.trouble(error)}") from None


def _section(run: Run) -> str:
    setup = run.setup
    facts = {
        "Date": f"{datetime.fromtimestamp(run.started, UTC):%Y-%m-%d %H:%M} UTC",
        "State": run.caveat,
        "Server": setup.url,
        "Device": setup.device,
        "Client" if setup.url else "Host": setup.hardware.get("summary"),
        "Parameters": _listed(run.parameters),
        "Settings": _listed(setup.settings),
        "Versions": _listed(setup.versions),
    }
    lines = [
        f"## {_plain(run.workload)}: {_plain(setup.model)}",
        "",
        _line([column.title for column in run.columns]),
        _line(["---" if column.unit == "text" else "---:" for column in run.columns]),
        *(_line([cell(column, row) for column in run.columns]) for row in run.rows),
        "",
        *(f"- {name}: {_plain(str(fact))}" for name, fact in facts.items() if fact),
        *(f"- {_plain(note)}" for note in run.notes),
    ]
    return "\n".join(lines) + "\n"


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_plain, cells))} |"


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(
        f"{name} {','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in values.items()
        if value is not None
    )


def _plain(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", "".join(c if c.isprintable() else " " for c in text))
