"""Replicas on the CPU in tests. None is pinned, so any number can run."""

import contextlib
from unittest import mock

from mag.engine import EngineOptions
from mag.kernels.backends import select
from mag.replicas.engine import ReplicatedEngine
from mag.replicas.places import ReplicaPlace

USUAL = {"device": "cpu", "tune": False, "draft": "off", "sessions": 4}


def replicated(count=2, *, fixed=True, **options):
    places = [ReplicaPlace("cpu", label) for label in select.labelled(["cpu"] * count)]
    return ReplicatedEngine(EngineOptions(**USUAL | options), places, fixed=fixed)


def children(engine):
    """Those that are ready."""
    return [child for child in engine._dispatcher.children if child.ready]


@contextlib.contextmanager
def only_on(engine, number):
    """Requests go to this replica, as if all others were far too busy. 0 is the first."""
    replica = [engine._first, *children(engine)][number]
    with mock.patch.object(engine._dispatcher, "_allowed", lambda _: [replica]):
        yield replica
