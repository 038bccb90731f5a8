"""The theme, and stand-ins for glyphs on a terminal that has only ASCII."""

from rich.cells import cell_len
from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter
from textual.theme import Theme

THEME = Theme(
    name="mag",
    primary="#3fb6c6",
    accent="#3fb6c6",
    warning="#e5a83b",
    error="#ef5f6b",
    foreground="#d9dee4",
    background="#101418",
    surface="#171c22",
    panel="#1d242c",
    variables={"text-primary": "#5fcfdd"},
)

_GLYPHS = "─│╭╮╰╯├┤└█▓▒░▚▁▂▃▄▅▆▇▌●◐○‖✗·\u203a…°µ↑↓▔▊▎■━▲▼←→•▸"
_LETTERS = "-|+++++++#@+:%__.-=+*_*>o=x.>~ u^v-||#=^v<>*>"
_ASCII = dict(zip(_GLYPHS, _LETTERS, strict=True))


class AsciiFilter(LineFilter):
    """A filter that replaces each glyph with ASCII of the same width."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [
            Segment(
                "".join(c if c.isascii() else _ASCII.get(c, "?" * cell_len(c)) for c in text),
                style,
                control,
            )
            for text, style, control in segments
        ]
