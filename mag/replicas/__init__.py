"""Replicas of a model on one machine, each in a process of its own, behind one `Engine`."""

from mag.engine import Engine, EngineOptions
from mag.replicas.places import find_places
from mag.system.sharing import pin_process

__all__ = ["open_engine"]


def open_engine(options: EngineOptions, replicas: int | None) -> Engine:
    """A plain `Engine` where only one replica can run. `None`: as many as load calls for.

    For replicas on the CPU, it pins this process to its share of the cores.
    """
    places = find_places(options.device, replicas)
    if not places:
        return Engine(options)
    from mag.replicas.engine import ReplicatedEngine

    if places[0].cpus:
        pin_process(places[0].cpus)
    return ReplicatedEngine(options, places, fixed=replicas is not None)
