"""Every device's sensors, the machine's topology, its bandwidths, and where the model sits."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Container, Vertical
from textual.content import Content
from textual.widget import Widget

from mag.engine.commands import Measure
from mag.engine.status.snapshot import Bandwidths, Snapshot
from mag.kernels.backends import select
from mag.tui import text, topology, wording
from mag.tui.frame import Frame
from mag.tui.scopes import Scope, scopes_of
from mag.tui.screens.view import WIDE, View
from mag.tui.widgets.devices import Devices
from mag.tui.widgets.history import History
from mag.tui.widgets.pane import FAINT, MUTED, Line, Pane, ScrollPane, labelled, wrap

_LABEL = 7  # columns
_TALL = 28  # rows from which there is room for graphs


def _speeds(snapshot: Snapshot) -> dict[str, float | None]:
    found = snapshot.bandwidths or Bandwidths()
    names = (select.unlabelled(name) for name in snapshot.device.split(",") if name)
    on_gpu = {} if all(map(select.on_host, names)) else {"GPU": found.gpu, "RAM to GPU": found.link}
    return on_gpu | {"RAM": found.ram, "disk": found.disk}


class Topology(ScrollPane):
    """The pane with the tree of processors, GPUs and disks."""

    def caption(self) -> tuple[str, str]:
        return "Topology", self.position

    def lines(self, width: int, height: int) -> list[Content]:
        tree = topology.tree(self.frame.machine)
        return [
            Content.assemble((guides, FAINT), (label, MUTED if len(guides) > 3 else "bold"), detail)
            for guides, label, detail in tree[self.window(len(tree), height)]
        ]


class Speeds(Pane):
    """The pane of measured bandwidths."""

    asked = False

    def caption(self) -> tuple[str, str]:
        return "Bandwidth", "measured, reading" if self.frame.snapshot.bandwidths else ""

    def lines(self, width: int, height: int) -> Sequence[Line]:
        snapshot = self.frame.snapshot
        if snapshot.bandwidths is None:
            words = "Measuring…" if self.asked else "Press m to measure. Replies pause meanwhile."
            return [Content.styled(words, MUTED)]
        speeds = _speeds(snapshot)
        stacked = height >= len(speeds)
        parts = [
            Content.assemble((f"{name} ".ljust(12 * stacked), MUTED), text.bandwidth(speed))
            for name, speed in speeds.items()
        ]
        return parts if stacked else [Content("   ").join(parts)]


class Placement(Pane):
    """The pane that shows what each device holds."""

    def caption(self) -> tuple[str, str]:
        return "Placement", ""

    def lines(self, width: int, height: int) -> Sequence[Line]:
        snapshot = self.frame.snapshot
        memory, lines = snapshot.memory, list[Content]()
        if not memory.weights:
            return [Content.styled("No model is loaded.", MUTED)]
        if wording.several(snapshot):
            return self._of_several(width, height)
        places: dict[str, dict[str, int]] = {"RAM": {}, "disk": {"saved prefixes": memory.disk}}
        device = topology.short_name(self.frame.machine, snapshot.device)
        device = "RAM" if select.on_host(device) else device
        places = {device: {}} | places
        layouts = [model.layout for model in snapshot.models if model.layout]
        for layout in layouts:
            words = ("\n" if height > 6 else " · ").join(wording.layout(layout))
            lines += labelled("layout", wrap(text.plain(words), width - _LABEL), _LABEL)
        places[device] |= {
            "weights" if layouts else "all layers": memory.weights,
            "caches" if layouts else f"{snapshot.kv} cache": memory.own
            + memory.shared
            + memory.evictable,
            "scratch": memory.scratch + memory.overhead,
        }
        places["RAM"] |= {
            "parked prefixes": memory.ram - memory.ram_checkpoints,
            "state snapshots": memory.ram_checkpoints,
        }
        for place, parts in places.items():
            words = _listed(parts, "\n" if height > 6 else " · ")
            lines += labelled(text.one_line(place), wrap(text.plain(words), width - _LABEL), _LABEL)
        return lines

    def _of_several(self, width: int, height: int) -> list[Content]:
        """Each device if there is room, and else all together."""
        snapshot, lines = self.frame.snapshot, list[Content]()
        scopes = scopes_of(snapshot)
        label = 2 + max(len(scope.name) for scope in scopes)
        for layout in (model.layout for model in snapshot.models if model.layout):
            words = text.plain(text.joined(*wording.layout(layout)))
            lines += labelled("layout", wrap(words, width - label), label)
        if len(lines) + len(scopes) + 1 > height:
            scopes, label = [Scope()], max(label, len(Scope().name) + 2)
        for scope in scopes:
            memory = scope.of(snapshot).memory
            caches = memory.own + memory.shared + memory.evictable
            parts = {"weights": memory.weights, "caches": caches}
            parts["scratch"] = memory.scratch + memory.overhead
            lines += labelled(scope.name, [Content(_listed(parts))], label)
        parked = {"in RAM": snapshot.memory.ram, "on disk": snapshot.memory.disk}
        return lines + labelled("parked", [Content(_listed(parked))], label)


def _listed(parts: dict[str, int], between: str = " · ") -> str:
    listed = (f"{name} {text.size(size)}" for name, size in parts.items() if size)
    return between.join(listed) or "nothing"


class HardwareScreen(View):
    """The screen of sensors, topology, bandwidths and placement."""

    NAME = "hardware"
    OWNERS_ACTIONS = frozenset({"measure"})
    LEGEND = (
        ("n/a", "There is no such sensor, or only root may read it"),
        ("mem", "Memory in use by all programs, within the cgroup's limit"),
        ("Bandwidth", "The disk's is read from the model's file, past the page cache"),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("m", "measure", "measure", tooltip="Measure bandwidths"),
    ]

    def panes(self) -> Iterable[Widget]:
        self._topology, self._speeds = Topology(self.frame), Speeds(self.frame)
        self._placement = Placement(self.frame)
        self._history = History(self.frame, ("busy", "power", "temperature", "decode"))
        main = Vertical(Devices(self.frame, "first all"), self._topology, id="main")
        side = Vertical(self._speeds, self._placement, self._history.add_class("last"), id="side")
        yield Container(main, side, id="body")

    def update(self, frame: Frame) -> None:
        wide, snapshot = self.app.size.width >= WIDE, frame.snapshot
        self._topology.set_class(wide, "last")
        self._speeds.set_class(wide, "first")
        self._speeds.styles.height = 1 + (len(_speeds(snapshot)) if wide else 1)
        self._history.display = graphs = wide and self.app.size.height >= _TALL
        self._placement.set_class(not graphs, "last")
        self._placement.styles.height = 8 if graphs else "1fr"
        # Unasked only where it disturbs nobody, its buffers break no cap, and it is no cluster.
        quiet = not (wording.running(snapshot) or wording.busy_model(snapshot) or frame.person)
        capped = snapshot.limits.memory or any(d.limits.memory or d.box for d in snapshot.devices)
        free = snapshot.memory.weights and not capped and not frame.problem
        if quiet and free and snapshot.bandwidths is None and not self._speeds.asked:
            self.action_measure()
        super().update(frame)

    def actions(self) -> set[str]:
        return super().actions() | {"measure"}

    def action_measure(self) -> None:
        self._speeds.asked = True
        self.send(Measure())
