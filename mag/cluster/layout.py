"""How many replicas a cluster gets, and what each asks of Ray."""

from collections.abc import Sequence
from dataclasses import dataclass

from mag.errors import MagError


@dataclass(frozen=True)
class BoxResources:
    """A box's resources, as Ray counts them."""

    cpus: int
    gpus: int


@dataclass(frozen=True)
class ReplicaLayout:
    """The number of replicas, and the resources of each."""

    replicas: int
    cpus: int
    gpus: int


def lay_out(nodes: Sequence[BoxResources], replicas: int | None, device: str) -> ReplicaLayout:
    """A GPU for each if the cluster has any, or else the largest equal share of a box's CPUs."""
    if device == "auto" and (gpus := sum(node.gpus for node in nodes)):
        _check_room(replicas, gpus, "GPU")
        return ReplicaLayout(replicas or gpus, cpus=0, gpus=1)
    sizes = [node.cpus for node in nodes if node.cpus]
    replicas = replicas or len(sizes) or 1
    _check_room(replicas, sum(sizes), "CPU")
    shares = range(max(sizes), 0, -1)
    share = next(share for share in shares if sum(size // share for size in sizes) >= replicas)
    return ReplicaLayout(replicas, cpus=share, gpus=0)


def _check_room(replicas: int | None, there: int, kind: str) -> None:
    if (replicas or 0) > there:
        raise MagError(
            f"each replica takes a {kind}, and the cluster has {there}, not {replicas}: "
            "lower --replicas, or add a box"
        )
