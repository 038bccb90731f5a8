"""Chooses the client for a benchmark's target."""

from mag.bench.client import BenchClient
from mag.bench.local import LocalClient
from mag.bench.remote import RemoteClient
from mag.bench.targets import Local, Target
from mag.bench.watch import Watch


def connect(target: Target, watch: Watch) -> BenchClient:
    return LocalClient(target, watch) if isinstance(target, Local) else RemoteClient(target, watch)
