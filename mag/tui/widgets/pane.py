"""A framed block of lines, with its title and totals in the border. Stacked panes share a frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rich.segment import Segment
from textual.content import Content
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from mag.tui.frame import Frame

ACCENT, MUTED, FAINT = "$text-primary", "$foreground 65%", "$foreground 30%"
WARNING, ERROR = "$text-warning", "$text-error"
SELECTED = "on $primary 22%"

Line = Content | str  # a string is literal text, never markup


def fit(line: Line, width: int, align: Literal["left", "right"] = "left") -> Content:
    content = Content(line) if isinstance(line, str) else line
    content = content.truncate(width, ellipsis=True) if width > 0 else Content()
    gap = width - content.cell_length
    return content.pad_right(gap) if align == "left" else content.pad_left(gap)


def spread(left: Content, right: Content, width: int) -> Content:
    """`left` gives way if both do not fit."""
    return fit(left, width - right.cell_length - 1) + " " + right


def wrap(paragraphs: str, width: int, style: str = "") -> list[Content]:
    lines = Content(paragraphs.expandtabs(4)).wrap(max(width, 1))
    return [Content.styled(line.plain.rstrip(), style) for line in lines]


def labelled(label: str, lines: Sequence[Content], width: int) -> list[Content]:
    return [
        Content.assemble((("" if n else label).ljust(width), MUTED), line)
        for n, line in enumerate(lines)
    ]


def tabs(names: Sequence[str], current: str) -> Content:
    return Content("").join(
        Content.styled(f"[{name}]", f"bold {ACCENT}")
        if name == current
        else Content.styled(f" {name} ", MUTED)
        for name in names
    )


def bar(share: float | None, width: int) -> Content:
    filled = round(width * min(1.0, max(0.0, share or 0.0)))
    return Content.assemble(("■" * filled, ACCENT), ("·" * (width - filled), FAINT))


@dataclass(frozen=True)
class Column:
    """A column of a table: its title, width and alignment."""

    title: str
    width: int
    align: Literal["left", "right"] = "right"


def row(columns: Sequence[Column], cells: Sequence[Line]) -> Content:
    """A column of no width is left out."""
    pairs = zip(columns, cells, strict=True)
    return Content("  ").join(fit(cell, c.width, c.align) for c, cell in pairs if c.width > 0)


def heading(columns: Sequence[Column]) -> Content:
    return row(columns, [column.title for column in columns]).stylize(MUTED)


def spare(width: int, *widths: int) -> int:
    """What is left of `width` for one more column."""
    return width - sum(each + 2 for each in widths if each > 0)


def _framed(line: Line, width: int) -> Content:
    return Content.assemble(("│ ", FAINT), fit(line, width), (" │", FAINT))


class Drawing(Widget):
    """A widget that draws the latest frame, and repaints only the lines that it changed."""

    ALLOW_SELECT = False

    def __init__(self, frame: Frame, classes: str = "") -> None:
        super().__init__(classes=classes)
        self.frame, self.auto_links = frame, False
        self._lines: Sequence[Content] = ()
        self._strips: dict[int, Strip] = {}
        self._drawn_at = Size()

    def draw(self, width: int, height: int) -> Sequence[Content]:
        raise NotImplementedError

    def show(self, frame: Frame) -> None:
        self.frame = frame
        self.redraw()

    def redraw(self) -> None:
        width, height = size = self.size
        if not size.area:
            return
        old = self._lines if size == self._drawn_at else ()
        self._lines, self._drawn_at = self.draw(width, height), size
        for y, line in enumerate(self._lines):
            if y >= len(old) or not line.is_same(old[y]):
                self._strips.pop(y, None)
                self.refresh(Region(0, y, width, 1))

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        if self.size != self._drawn_at:  # a new layout is painted before it is announced
            self.redraw()
        if y not in self._strips or y >= len(self._lines):
            # Textual's own way from content to a strip wraps and aligns, which is slow.
            line = fit(self._lines[y] if y < len(self._lines) else "", self.size.width)
            spans = line.render(self.visual_style, "", self.app.stylesheet.parse_style)
            self._strips[y] = Strip(Segment(text, style.rich_style) for text, style in spans)
        return self._strips[y]


class Pane(Drawing):
    """A framed block of lines.

    The class `first` opens the frame above, and `last` closes it below.
    """

    def caption(self) -> tuple[str, str]:
        """The title, and the totals. Asked for after `lines`."""
        raise NotImplementedError

    def lines(self, width: int, height: int) -> Sequence[Line]:
        raise NotImplementedError

    def draw(self, width: int, height: int) -> list[Content]:
        last = self.has_class("last")
        inner, rows = width - 4, max(0, height - 1 - last)
        lines = [*self.lines(inner, rows), *[""] * rows][:rows]
        blank = _framed("", inner)
        body = [_framed(line, inner) if line else blank for line in lines]
        bottom = [Content.styled(f"╰{'─' * (width - 2)}╯", FAINT)] if last else []
        return [self._rule(width), *body, *bottom]

    def _rule(self, width: int) -> Content:
        title, totals = self.caption()
        left = Content.styled(f" {title} ", "bold").truncate(max(1, width - 4), ellipsis=True)
        right = Content.styled(f" {totals} " if totals else "", MUTED)
        if left.cell_length + right.cell_length > width - 4:
            right = Content()
        start, end = ("╭─", "─╮") if self.has_class("first") else ("├─", "─┤")
        rule = "─" * (width - 4 - left.cell_length - right.cell_length)
        return Content.assemble((start, FAINT), left, (rule, FAINT), right, (end, FAINT))


class ScrollPane(Pane):
    """A pane with more lines than may fit."""

    top = 0
    position = ""  # such as `1-18 of 40`, or empty if all lines show

    def window(self, count: int, height: int) -> slice:
        self.top = max(0, min(self.top, count - height))
        self.position = f"{self.top + 1}-{self.top + height} of {count}" if count > height else ""
        return slice(self.top, self.top + height)

    def move(self, lines: int) -> None:
        self.top += lines
        self.redraw()
