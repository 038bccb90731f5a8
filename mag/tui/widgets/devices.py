"""A line of live sensors for each device."""

from textual.content import Content

from mag.hardware import Reading
from mag.kernels.backends import select
from mag.tui import text, topology, wording
from mag.tui.frame import Frame
from mag.tui.widgets import banner
from mag.tui.widgets.pane import MUTED, WARNING, Column, Pane, bar, row, spare, wrap

_ROOMY = 28  # rows of terminal from which the CPU shows beside GPUs


def _cells(reading: Reading, power_limit: float | None, bar_width: int) -> list[Content]:
    heat = text.MISSING if reading.celsius is None else f"{reading.celsius:.0f}°C"
    limit = f"/{power_limit:.0f}" if power_limit else ""
    power = text.MISSING if reading.watts is None else f"{reading.watts:.0f}{limit} W"
    memory = text.size_of(reading.memory_used_bytes, reading.memory_total_bytes)
    return [
        Content.assemble(bar(reading.busy, bar_width), f" {text.percent(reading.busy):>4}"),
        Content.assemble(("mem ", MUTED), memory),
        Content.assemble(("temp " if reading.celsius is None else "", MUTED), heat),
        Content.assemble(("power " if reading.watts is None else "", MUTED), power),
    ]


class Devices(Pane):
    """The pane of devices' sensors: the GPUs in use, unless it has the class `all`."""

    def _gpus(self) -> list[int]:
        gpus, names = self.frame.machine.gpus, self.frame.snapshot.device.split(",")
        indices = list(range(len(gpus)))
        used = [n for n in indices if gpus[n].device in names]
        return indices if self.has_class("all") else used or indices[:2]

    def _shows_cpu(self) -> bool:
        on_cpu = not self._gpus() or select.on_host(self.frame.snapshot.device)
        return on_cpu or self.has_class("all") or self.app.size.height >= _ROOMY

    def _warnings(self) -> list[Content]:
        """The first card that is not used in full, or else one line that leads there."""
        cards = self.frame.machine.passed_over
        if not cards:
            return []
        if self.has_class("all"):  # the topology below it has the others
            width = (self.size.width or self.app.size.width) - 4
            return wrap(f"▲ {text.one_line(str(cards[0]))}", max(width, 20), WARNING)
        names = text.one_line(", ".join(card.name for card in cards))
        state = topology.unused_label(min(cards, key=lambda card: bool(card.runs_as)))
        return [Content.styled(f"▲ {state} (2 says why, and the fix): {names}", WARNING)]

    def show(self, frame: Frame) -> None:
        self.frame = frame
        self.styles.height = 1 + len(self._gpus()) + self._shows_cpu() + len(self._warnings())
        self.redraw()

    def on_resize(self) -> None:
        self.show(self.frame)  # a warning may now wrap otherwise

    def caption(self) -> tuple[str, str]:
        hidden = len(self.frame.machine.gpus) - len(self._gpus())
        cramped = self.app.size.width - 2 < banner.ROOMY
        return "Devices", text.joined(
            text.counted(hidden, "more GPU") if hidden else None,
            wording.activity(self.frame.snapshot) if cramped else None,
        )

    def lines(self, width: int, height: int) -> list[Content]:
        machine, readings = self.frame.machine, self.frame.readings
        bar_width, link_width = (10, 11) if width >= 94 else (6, 0)
        figures = [Column("", bar_width + 5), Column("", 17, "left"), Column("", 8), Column("", 9)]
        name_width = min(34, spare(width, 4, link_width, *(column.width for column in figures)))
        columns = [
            Column("", 4, "left"),
            Column("", name_width, "left"),
            *figures,
            Column("", link_width, "left"),
        ]
        lines = []
        for index in self._gpus():
            gpu = machine.gpus[index]
            reading = readings.gpus[index] if index < len(readings.gpus) else Reading()
            name = text.one_line(gpu.name).removeprefix("NVIDIA ").removeprefix("GeForce ")
            name = name.removeprefix("AMD ").removeprefix("Intel(R) ")
            cells = _cells(reading, gpu.power_limit_watts, bar_width)
            if gpu.unified_memory and self._shows_cpu():
                cells[1] = Content.styled("mem is the CPU's", MUTED)
            link = Content.styled(topology.pcie(gpu) or "", MUTED)
            lines.append(row(columns, [f"GPU{index}", name, *cells, link]))
        if self._shows_cpu():
            cells = _cells(readings.cpu, None, bar_width)
            threads = Content.styled(text.counted(machine.cpu.usable_threads, "thread"), MUTED)
            lines.append(row(columns, ["CPU", text.one_line(machine.cpu.name), *cells, threads]))
        return lines + self._warnings()
