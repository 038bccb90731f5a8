"""Made-up frames of servers with several devices, and of clusters."""

from dataclasses import replace

from mag.engine.status.governor import GovernorStatus, Limits, ScopedLimits
from mag.engine.status.merge import merged, on_box
from mag.engine.status.snapshot import DeviceStatus
from tests.support.frames import GIB, MEMORY, MODEL, SESSIONS, frame


def replica(number, index):
    """Every fourth has a power limit of its own, which holds it back."""
    name, held = f"cuda:{index}", number % 4 == 1
    limits = Limits(temperature=83, power=300 if held else None)
    governor = GovernorStatus(celsius=60 + number % 17, watts=300 if held else 380 + number)
    if held:
        governor = replace(governor, share=0.7, holding="power")
    freed = number % 3 * GIB
    memory = replace(MEMORY, evictable=MEMORY.evictable - freed, held=MEMORY.held - freed)
    sessions = tuple(replace(s, device=name) for s in SESSIONS[number % 2 :: 2])
    return frame(
        MODEL,
        device=name,
        devices=(DeviceStatus(name, "", memory, limits, governor, 31 * GIB),),
        sessions=sessions,
        memory=memory,
        limits=Limits(temperature=83),
        scoped_limits=(ScopedLimits(limits, name),) * held,
        governor=governor,
        tokens_per_second=sum(session.tokens_per_second for session in sessions),
    ).snapshot


def several(devices, boxes=0):
    """So many devices in all, on one machine or spread over the boxes of a cluster."""
    each, replicas = devices // max(1, boxes), {}
    for number in range(devices):
        snapshot = replica(number, number % each)
        replicas[str(number)] = on_box(snapshot, f"box-{number // each + 1}") if boxes else snapshot
    return replace(frame(MODEL), snapshot=merged(replicas))
