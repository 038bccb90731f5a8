"""What mag holds on a device, or on several together, as one bar."""

from collections.abc import Sequence

from textual.content import Content

from mag.engine.status.snapshot import MemoryStatus
from mag.tui import text, topology, wording
from mag.tui.scopes import Scope
from mag.tui.widgets.pane import ACCENT, FAINT, MUTED, Line, Pane


def apportion(sizes: Sequence[int], width: int) -> list[int]:
    """Cells for each size: `width` in all, and at least one for whatever is not zero."""
    cells = [max(1, width * size // sum(sizes)) if size else 0 for size in sizes]
    cells[cells.index(max(cells))] += width - sum(cells)
    return cells


def _kinds(memory: MemoryStatus) -> list[tuple[str, str, int, str]]:
    """Glyph, name, bytes and style."""
    return [
        ("█", "weights", memory.weights, MUTED),
        ("▓", "own", memory.own, ACCENT),
        ("▒", "shared", memory.shared, ACCENT),
        ("░", "evictable", memory.evictable, ACCENT),
        ("▚", "scratch", memory.scratch + memory.overhead, MUTED),
        ("·", "free", max(0, memory.limit - memory.held), FAINT),
    ]


def _bar(memory: MemoryStatus, width: int) -> Content:
    if not memory.held:
        return Content.styled("·" * width, FAINT)
    kinds = _kinds(memory)
    cells = apportion([size for _, _, size, _ in kinds], width)
    return Content.assemble(*((k[0] * count, k[3]) for k, count in zip(kinds, cells, strict=True)))


class Memory(Pane):
    """The pane of what mag holds in its `scope`."""

    scope = Scope()

    def caption(self) -> tuple[str, str]:
        snapshot = self.frame.snapshot
        memory = self.scope.of(snapshot).memory
        totals = text.joined(
            f"{text.size(memory.disk)} on disk" if memory.disk else None,
            f"{text.size(memory.ram)} in RAM" if memory.ram else None,
            f"holds {text.size(memory.held)} of {text.size(memory.limit)}" if memory.held else None,
        )
        if wording.several(snapshot):
            return f"Memory of {self.scope.name}", totals
        device = text.one_line(topology.short_name(self.frame.machine, snapshot.device))
        return f"Memory {device.upper()}".strip(), totals

    def lines(self, width: int, height: int) -> list[Line]:
        memory = self.scope.of(self.frame.snapshot).memory
        if not memory.held:
            return [_bar(memory, width), Content.styled("Nothing is held.", MUTED)]
        keys = [
            Content.assemble((glyph, style), (f" {name} ", MUTED), text.short_size(size))
            for glyph, name, size, style in _kinds(memory)
        ]
        while len(keys) > 1 and sum(key.cell_length + 2 for key in keys) - 2 > width:
            keys.pop()
        gap = (width - sum(key.cell_length for key in keys)) // len(keys)
        return [_bar(memory, width), Content(" " * min(4, max(2, gap))).join(keys)]
