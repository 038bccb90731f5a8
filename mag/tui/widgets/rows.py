"""A table with a cursor that stays on its row when rows come and go."""

from collections.abc import Mapping, Sequence

from textual.content import Content

from mag.tui.widgets.pane import ACCENT, SELECTED, Column, Line, ScrollPane, heading, row


class Rows(ScrollPane):
    """A table with a cursor that stays on its row."""

    _chosen: str | None = None

    def keys(self) -> Sequence[str]:
        raise NotImplementedError

    @property
    def chosen(self) -> str | None:
        keys = self.keys()
        return self._chosen if self._chosen in keys else next(iter(keys), None)

    def choose(self, key: str | None) -> None:
        """`None` keeps the cursor on whichever row is first."""
        self._chosen = key

    def move(self, lines: int) -> None:
        if (chosen := self.chosen) is not None:
            keys = self.keys()
            self._chosen = keys[max(0, min(keys.index(chosen) + lines, len(keys) - 1))]

    def table(
        self, columns: Sequence[Column], cells: Mapping[str, Sequence[Line]], height: int
    ) -> list[Content]:
        """The first column's title leaves two spaces for the cursor."""
        keys, chosen, rows = self.keys(), self.chosen, max(1, height - 1)
        index = keys.index(chosen) if chosen is not None else 0
        self.top = min(max(self.top, index - rows + 1), index)
        lines = [heading(columns)]
        for key in keys[self.window(len(keys), rows)]:
            cursor = ("\u203a " if key == chosen else "  ", ACCENT)
            line = row(columns, [Content.assemble(cursor, cells[key][0]), *cells[key][1:]])
            lines.append(line.stylize(SELECTED) if key == chosen else line)
        return lines
