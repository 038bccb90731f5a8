"""Counts the requests that ran beside a benchmark, and so took time or memory from it."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from mag.bench.remote import RemoteClient
from mag.bench.targets import Local, Remote, Target
from mag.bench.watch import Watch
from mag.engine import Snapshot
from mag.errors import MagError

_SETTLE_SECONDS = 0.25  # in which an engine publishes its last requests
_ACTIVE = ("queued", "prefill", "decode")


class Bystanders:
    """Compares each engine's count of requests before and after, so that no short one is missed."""

    def __init__(self, target: Target, neighbours: Sequence[Remote], watch: Watch) -> None:
        """`neighbours` are other servers on this machine, which may share the target's device."""
        self._watch, self._engines = watch, (target, *neighbours)
        self._before = self._look()

    def count(self) -> int:
        """Those that were not the benchmark's own. It notes where it could not look."""
        time.sleep(_SETTLE_SECONDS)
        after, others = self._look(), 0
        for number, (first, last) in enumerate(zip(self._before, after, strict=True)):
            if first is None or last is None:
                url = getattr(self._engines[number], "url", "")
                self._watch.note(f"{url} does not say whether it served other requests meanwhile.")
            elif last.device == (after[0] or last).device:
                running = sum(session.state in _ACTIVE for session in last.sessions)
                own = 0 if number else self._watch.requests
                others += max(0, last.totals.requests + running - first.totals.requests - own)
        return others

    def _look(self) -> list[Snapshot | None]:
        return [self._snapshot(engine) for engine in self._engines]

    def _snapshot(self, engine: Target) -> Snapshot | None:
        if isinstance(engine, Local):
            return engine.engine.snapshot
        with contextlib.suppress(MagError):
            return asyncio.run(RemoteClient(engine, self._watch).snapshot())
        return None
