"""The governor's sliders, and a line on what they are doing."""

import math
from dataclasses import replace

from textual.content import Content

from mag.engine.governor.limits import RANGES
from mag.engine.status.snapshot import DeviceStatus
from mag.hardware import usable_gpus
from mag.kernels.backends import select
from mag.tui import wording
from mag.tui.frame import Frame
from mag.tui.scopes import Scope
from mag.tui.widgets.pane import ACCENT, FAINT, MUTED, SELECTED, WARNING, Line, Pane, spread

NAMES = tuple(RANGES)
_VALUE_WIDTHS = {"compute": 4, "temperature": 4, "power": 5, "memory": 8}
_HOST_WATTS, _GPU_WATTS = 200, 1000  # where no limit of the device is known
_STOPS = 24  # about so many on the slider for memory


def stops(name: str, frame: Frame) -> list[float]:
    """A slider's positions, ascending. One more, to their right, lifts the limit."""
    if name == "compute":
        return list(range(5, 100, 5))
    if name == "temperature":
        return list(range(40, 91))
    snapshot = frame.snapshot
    devices = snapshot.devices or (DeviceStatus(snapshot.device, memory=snapshot.memory),)
    device = select.unlabelled(devices[0].name)
    here = not devices[0].box  # or else the frame's machine is another
    likely = next(iter(usable_gpus(frame.machine.gpus)), None)  # before a model is loaded
    gpu = (frame.machine.gpu_of(device) if device else likely) if here else None
    if name == "power":
        unknown = _HOST_WATTS if here or select.on_host(device) else _GPU_WATTS
        most = int((gpu and gpu.power_limit_watts) or unknown)
        step = 25 if most > 250 else 5
        return list(range(step, most + 1, step))
    least = max(d.memory.weights + d.memory.scratch + d.memory.overhead for d in devices)
    most = (gpu and (gpu.reach_bytes or gpu.memory_bytes)) or frame.machine.memory_limit_bytes
    most = most if here else max(each.reach for each in devices)
    step = 1 << max(20, math.ceil(math.log2(max(1, most - least) / _STOPS)))
    return list(range((least // step + 1) * step, most, step))


class Sliders(Pane):
    """The pane of the governor's limits."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.chosen: str | None = None
        self.take(frame, Scope())
        # Asked for, and not in a snapshot yet.
        self.pending: dict[tuple[Scope, str], float | None] = {}

    def take(self, frame: Frame, scope: Scope) -> None:
        """From here on, its frame is that of the scope alone."""
        self.scope, self._several = scope, wording.several(frame.snapshot)
        self.frame = replace(frame, snapshot=scope.of(frame.snapshot))

    def show(self, frame: Frame) -> None:
        self.take(frame, self.scope)
        self.redraw()

    def choose(self, by: int) -> None:
        order = (None, *NAMES)
        self.chosen = order[(order.index(self.chosen) + by) % len(order)]

    def value(self, name: str) -> float | None:
        value = self.pending.get((self.scope, name), getattr(self.frame.snapshot.limits, name))
        return None if name == "compute" and value == 100 else value

    @property
    def in_use(self) -> bool:
        return bool(self.chosen) or any(self.value(name) for name in NAMES)

    def moved(self, name: str, by: int) -> float | None:
        """The value so many stops from the present one, which need not lie on a stop."""
        value, positions = self.value(name) or math.inf, stops(name, self.frame)
        if by > 0:
            above = [stop for stop in positions if stop > value]
            return above[by - 1] if by <= len(above) else None
        below = [stop for stop in positions if stop < value]
        return below[max(by, -len(below))] if below else self.value(name)

    def caption(self) -> tuple[str, str]:
        hint = "" if self.chosen or self.frame.person else "tab to adjust"
        title = f"Limits of {self.scope.name}" if self._several else "Limits"
        return title, wording.energy(self.frame.snapshot.governor) or hint

    def lines(self, width: int, height: int) -> list[Line]:
        labels = {name: name if width >= 110 else name.replace("erature", "") for name in NAMES}
        words = sum(len(labels[name]) + _VALUE_WIDTHS[name] + 2 for name in NAMES)
        track = max(0, min(12, (width - words - 6) // len(NAMES)))
        sliders = [self._slider(name, labels[name], track) for name in NAMES]
        gap = (width - sum(slider.cell_length for slider in sliders)) // (len(NAMES) - 1)
        return [Content(" " * max(1, min(gap, 6))).join(sliders), self._effect(width)]

    def _slider(self, name: str, label: str, track: int) -> Content:
        value, positions = self.value(name), stops(name, self.frame)
        share = 1.0 if value is None else sum(p < value for p in positions) / max(1, len(positions))
        at = int(share * (track - 1))
        style = FAINT if value is None and name != self.chosen else ACCENT
        shown = wording.limit(name, value or (100 if name == "compute" else None))
        slider = Content.assemble(
            (label.upper(), "bold") if name == self.chosen else (label, MUTED),
            *((" ", ("━" * at + "●", style), ("─" * (track - 1 - at), FAINT)) if track > 1 else ()),
            (f" {shown:<{_VALUE_WIDTHS[name]}}", MUTED if value is None else "bold"),
        )
        return slider.stylize(SELECTED) if name == self.chosen else slider

    def _effect(self, width: int) -> Content:
        snapshot = self.frame.snapshot
        if held := wording.holding(snapshot):
            line = Content.styled(f"▲ {held}", WARNING)
        elif blind := wording.blind(snapshot):
            line = Content.styled(f"▲ {blind}", WARNING)
        elif any(self.value(name) for name in NAMES):
            line = Content.styled("No limit holds the engine back now.", MUTED)
        else:
            line = Content.styled("No limit is set.", MUTED)
        target, heat = snapshot.limits.temperature, snapshot.governor.celsius
        if target and heat and heat < target - 1:
            room = Content.styled(f"{target - heat:.0f}°C under the limit", MUTED)
            if line.cell_length + room.cell_length < width:
                return spread(line, room, width)
        return line
