"""Benchmark runs side by side, as bars that start at zero and share a scale."""

from collections.abc import Callable, Sequence

from textual.content import Content

from mag import bench
from mag.tui import text
from mag.tui.widgets.pane import ACCENT, MUTED, Column, Line, heading, row, spare

Series = tuple[str, Sequence[bench.Row]]  # a run's letter, and its rows

_CHANGE = 6  # columns
_SHORTEST_BAR = 4


def _case(columns: Sequence[bench.ResultColumn], figures: bench.Row) -> str:
    """What a row measures, by which it is matched with those of other runs."""
    return _aligned(columns, lambda column: text.one_line(bench.cell(column, figures)))


def _title(column: bench.ResultColumn) -> str:
    return text.one_line(column.title).upper()


def _aligned(
    columns: Sequence[bench.ResultColumn], word: Callable[[bench.ResultColumn], str]
) -> str:
    names = [word(c).ljust(max(4, len(c.title))) for c in columns if c.unit == "text"]
    return " ".join([*names, *(word(c).rjust(7) for c in columns if c.key == "depth")])


def _number(figures: bench.Row, column: bench.ResultColumn) -> float | None:
    value = figures.get(column.key)
    return value if isinstance(value, int | float) and 0 <= value < float("inf") else None


def plot(columns: Sequence[bench.ResultColumn], series: Sequence[Series], width: int) -> list[Line]:
    """A line for each case and run. Changes are against the first run that has the case."""
    cases: dict[str, list[tuple[str, bench.Row]]] = {}
    for letter, rows in series:
        for figures in rows:
            cases.setdefault(_case(columns, figures), []).append((letter, figures))
    everything = [figures for _, rows in series for figures in rows]
    plotted = [column for column in columns if column.plotted]
    if not (everything and plotted):
        return []
    title = _aligned(columns, _title)
    label = Column(title, min(24, max(len(title), *map(len, cases))))
    each = spare(width, label.width, 1) // len(plotted) - 2
    tops = [max(_number(figures, c) or 0 for figures in everything) for c in plotted]
    digits = [max(len(bench.cell(c, figures)) for figures in everything) for c in plotted]
    compared = len(series) > 1 and each - max(digits) - 1 - _CHANGE >= _SHORTEST_BAR
    layout = [label, Column("", 1), *(Column(_title(c), each, "left") for c in plotted)]
    lines: list[Line] = [heading(layout)]
    for case, members in cases.items():
        for n, (letter, figures) in enumerate(members):
            cells: list[Line] = ["" if n else case, Content.styled(letter, MUTED)]
            for column, top, room in zip(plotted, tops, digits, strict=True):
                value, first = _number(figures, column), _number(members[0][1], column)
                length = max(0, each - room - 1 - _CHANGE * compared)
                filled = max(1, round(length * value / top)) if value and length else 0
                change = f"{value / first - 1:+.0%}" if compared and n and value and first else ""
                cells.append(
                    Content.assemble(
                        text.one_line(bench.cell(column, figures)).rjust(room),
                        (change.rjust(_CHANGE * compared), MUTED),
                        " ",
                        ("■" * filled, ACCENT if letter == series[0][0] else MUTED),
                    )
                )
            lines.append(row(layout, cells))
    return lines


def table(columns: Sequence[bench.ResultColumn], rows: Sequence[bench.Row]) -> list[Line]:
    cells = [[text.one_line(bench.cell(column, each)) for column in columns] for each in rows]
    layout = [
        Column(
            _title(column),
            max(len(column.title), *(len(line[n]) for line in cells), 1),
            "left" if column.unit == "text" else "right",
        )
        for n, column in enumerate(columns)
    ]
    return [heading(layout), *(row(layout, line) for line in cells)]
