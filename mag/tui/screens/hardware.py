"""Every device's sensors, and the machine's topology."""

from collections.abc import Iterable

from textual.content import Content
from textual.widget import Widget

from mag.tui import topology
from mag.tui.screens.view import View
from mag.tui.widgets.devices import Devices
from mag.tui.widgets.pane import FAINT, MUTED, ScrollPane


class Topology(ScrollPane):
    def caption(self) -> tuple[str, str]:
        return "Topology", self.position

    def lines(self, width: int, height: int) -> list[Content]:
        tree = topology.tree(self.frame.machine)
        return [
            Content.assemble((guides, FAINT), (label, MUTED if len(guides) > 3 else "bold"), detail)
            for guides, label, detail in tree[self.window(len(tree), height)]
        ]


class HardwareScreen(View):
    NAME = "hardware"
    LEGEND = (
        ("n/a", "There is no such sensor, or only root may read it"),
        ("mem", "Memory in use by all programs, within the cgroup's limit"),
    )

    def panes(self) -> Iterable[Widget]:
        yield Devices(self.frame, "first all")
        yield Topology(self.frame, "last")
