"""Learned drafters: each adds itself to its target's graph, without reading a weight.

What a drafter keeps of the context becomes further ops of the target's own steps, and so lies in a
session's pages and state. Its guessing becomes `Graph.drafts`.
"""

from __future__ import annotations

from collections.abc import Callable

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph
from mag.models.drafters import assistant, dflash, dflash2, dspark, mtp
from mag.models.drafters.kinds import Kind, holds_mtp, kind_of
from mag.models.drafters.target import TargetModel

__all__ = ["Kind", "TargetModel", "attach", "holds_mtp", "kind_of"]

_TRACES: dict[Kind, Callable[[TargetModel, Checkpoint], Graph]] = {
    "mtp": mtp.trace,
    "dflash": dflash.trace,
    "dflash2": dflash2.trace,
    "dspark": dspark.trace,
    "assistant": assistant.trace,
}


def attach(target: TargetModel, kind: Kind, checkpoint: Checkpoint) -> Graph:
    """The target's graph with the drafter in it. Refuses one that was made for another model."""
    return _TRACES[kind](target, checkpoint)
