"""Graphs of the last minutes, a column a second, from zero."""

from collections.abc import Sequence
from dataclasses import dataclass

from textual.content import Content

from mag.tui import text
from mag.tui.frame import Frame
from mag.tui.widgets.pane import ACCENT, MUTED, Line, Pane, spread

LEAST_ROWS = 6  # below which the pane is not worth its room

_LEVELS = " ▁▂▃▄▅▆▇█"
_GRAPH_ROWS = 4  # at least, with its title


@dataclass(frozen=True)
class _Graph:
    title: str
    unit: str
    values: Sequence[float | None]
    top: float


def area(values: Sequence[float | None], top: float, width: int, height: int) -> list[str]:
    """Rows from the top down. The latest value is at the right."""
    eighths = [max(1, round(8 * height * v / top)) if v else 0 for v in values[-width:]]
    return [
        "".join(_LEVELS[max(0, min(8, level - 8 * row))] for level in eighths).rjust(width)
        for row in reversed(range(height))
    ]


class History(Pane):
    """The pane of charts: those of `wanted` that have a sensor, as many as fit."""

    def __init__(self, frame: Frame, wanted: Sequence[str]) -> None:
        super().__init__(frame)
        self._wanted = wanted

    def caption(self) -> tuple[str, str]:
        return "History", f"last {self.size.width - 4} s"

    def _graphs(self, width: int) -> list[_Graph]:
        moments = self.frame.history[-width:]
        loads = [None if m.device.busy is None else 100 * m.device.busy for m in moments]
        series: dict[str, tuple[str, list[float | None], float]] = {  # unit, values, least top
            "decode": (" tok/s", [m.tokens_per_second for m in moments], 10),
            "busy": ("%", loads, 100),
            "power": (" W", [m.device.watts for m in moments], 10),
            "temperature": ("°C", [m.device.celsius for m in moments], 100),
        }
        graphs = []
        for title in self._wanted:
            unit, values, least = series[title]
            if known := [value for value in values if value is not None]:
                graphs.append(_Graph(title, unit, values, max(least, *known)))
        return graphs

    def lines(self, width: int, height: int) -> Sequence[Line]:
        graphs = self._graphs(width)[: max(1, height // _GRAPH_ROWS)]
        lines: list[Line] = []
        for n, graph in enumerate(graphs):
            rows = (height - len(lines)) // (len(graphs) - n) - 1
            latest = graph.values[-1]
            now = text.MISSING if latest is None else f"{latest:,.0f}{graph.unit}"
            title = Content.assemble((f"{graph.title} ", MUTED), now)
            lines.append(spread(title, Content.styled(f"0 to {graph.top:,.0f}", MUTED), width))
            shade = ACCENT if n == 0 else "$primary 55%"
            lines += [Content.styled(r, shade) for r in area(graph.values, graph.top, width, rows)]
        return lines
