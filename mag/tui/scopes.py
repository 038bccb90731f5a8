"""The parts of a server that have figures and limits of their own: all, a box, or a device."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from mag.engine.commands import Limit
from mag.engine.status.merge import governor_of, memory_of
from mag.engine.status.snapshot import DeviceStatus, SessionStatus, Snapshot
from mag.tui import wording


@dataclass(frozen=True)
class Scope:
    """A field that is empty leaves nothing out."""

    box: str = ""
    device: str = ""

    @property
    def name(self) -> str:
        return wording.place(self.box, self.device) or "all devices"

    def holds(self, part: DeviceStatus | SessionStatus) -> bool:
        device = part.name if isinstance(part, DeviceStatus) else part.device
        return self.box in ("", part.box) and self.device in ("", device)

    def of(self, snapshot: Snapshot) -> Snapshot:
        """With the devices, sessions, figures and limits of this part alone."""
        if self == Scope() and not wording.several(snapshot):
            return snapshot
        devices = tuple(filter(self.holds, snapshot.devices))
        sessions = tuple(filter(self.holds, snapshot.sessions))
        part = replace(snapshot, devices=devices, sessions=sessions)
        part = replace(part, limits=snapshot.limits_of(self.device, self.box))
        if not devices:
            return part
        rate = snapshot.tokens_per_second  # of all, since a person sees only their own sessions
        if self != Scope():
            rate = sum(session.tokens_per_second for session in sessions)
        governor = devices[0].governor if len(devices) == 1 else governor_of(devices, rate)
        return replace(part, device=devices[0].name, memory=memory_of(devices), governor=governor)

    def limit(self, changes: Mapping[str, object]) -> Limit:
        """The command that makes them here."""
        return Limit.of({**changes, "device": self.device or None, "box": self.box or None})


def scopes_of(snapshot: Snapshot) -> list[Scope]:
    """Each box, followed by its devices if it has more than one."""
    devices = dict.fromkeys(Scope(device.box, device.name) for device in snapshot.devices)
    counts, scopes = Counter(scope.box for scope in devices), []
    for box in sorted(counts):
        scopes += [Scope(box)] * bool(box)
        scopes += [scope for scope in devices if scope.box == box and (counts[box] > 1 or not box)]
    return scopes
