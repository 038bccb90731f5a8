"""What mag holds on the compute device, as one bar."""

from collections.abc import Sequence

from textual.content import Content

from mag.tui import text
from mag.tui.widgets.pane import ACCENT, FAINT, MUTED, Line, Pane


def apportion(sizes: Sequence[int], width: int) -> list[int]:
    """Cells for each size: `width` in all, and at least one for whatever is not zero."""
    cells = [max(1, width * size // sum(sizes)) if size else 0 for size in sizes]
    cells[cells.index(max(cells))] += width - sum(cells)
    return cells


class Memory(Pane):
    """The pane of what mag holds on the compute device."""

    def caption(self) -> tuple[str, str]:
        memory, device = self.frame.snapshot.memory, text.one_line(self.frame.snapshot.device)
        totals = text.joined(
            f"{text.size(memory.disk)} on disk" if memory.disk else None,
            f"{text.size(memory.ram)} in RAM" if memory.ram else None,
            f"holds {text.size(memory.held)} of {text.size(memory.limit)}" if memory.held else None,
        )
        return f"Memory {device.replace('cuda:', 'GPU').upper()}".strip(), totals

    def lines(self, width: int, height: int) -> list[Line]:
        memory = self.frame.snapshot.memory
        if not memory.held:
            return [Content.styled("·" * width, FAINT), Content.styled("Nothing is held.", MUTED)]
        kinds = [
            ("█", "weights", memory.weights, MUTED),
            ("▓", "own", memory.own, ACCENT),
            ("▒", "shared", memory.shared, ACCENT),
            ("░", "evictable", memory.evictable, ACCENT),
            ("▚", "scratch", memory.scratch + memory.overhead, MUTED),
            ("·", "free", max(0, memory.limit - memory.held), FAINT),
        ]
        cells = apportion([size for _, _, size, _ in kinds], width)
        bar = [(kind[0] * count, kind[3]) for kind, count in zip(kinds, cells, strict=True)]
        keys = [
            Content.assemble((glyph, style), (f" {name} ", MUTED), text.short_size(size))
            for glyph, name, size, style in kinds
        ]
        while len(keys) > 1 and sum(key.cell_length + 2 for key in keys) - 2 > width:
            keys.pop()
        gap = (width - sum(key.cell_length for key in keys)) // len(keys)
        return [Content.assemble(*bar), Content(" " * min(4, max(2, gap))).join(keys)]
