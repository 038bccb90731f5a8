"""An engine that hands cached prefixes to other replicas, and takes theirs.

They travel as the disk tier's files, which a reader finds in the system's page cache. With the
disk tier off, those files lie in shared memory.
"""

from __future__ import annotations

import contextlib
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mag.engine import Engine, EngineOptions, EngineStoppedError, Request
from mag.engine.cache.units import Tokens
from mag.engine.engine import make_sequence
from mag.hardware import memory_limit

if TYPE_CHECKING:  # they import torch
    from mag.engine.cache.disk_store import DiskStore
    from mag.engine.cache.prefix_cache import PrefixCache

_HANDOVER_SHARE = 0.05  # of the host's memory


class Prefix(NamedTuple):
    """A prompt as the prefix cache knows it."""

    model: str  # a host's id
    salt: str
    keys: Tokens


class SharingEngine(Engine):
    """One replica's engine."""

    def __init__(self, options: EngineOptions, handover: Path | None) -> None:
        """`handover` is a folder in shared memory, for when there is no disk tier."""
        super().__init__(options)
        self.handover = handover

    def prefix_of(self, request: Request) -> Prefix:
        """Raises all that `submit` would of a request that is wrong."""
        seq = make_sequence(request, self._generating(request.model), lambda _: None)
        return Prefix(seq.model.id, seq.request.cache_salt, seq.prompt_keys.copy())

    def export(self, prefix: Prefix) -> Future[None]:
        """Put as much of it in the store as is cached here. The future never fails."""
        done: Future[None] = Future()

        def begin() -> None:
            cache, written = self._cache(prefix), None
            if cache:
                node = cache.match(prefix.keys[:-1], prefix.salt).node
                written = cache.tiers.export(node, self._handover_store)
            if written:
                written.add_done_callback(lambda _: done.set_result(None))
            else:
                done.set_result(None)

        try:
            self._core.post(begin)
        except EngineStoppedError:
            done.set_result(None)
        return done

    def adopt(self, prefix: Prefix) -> None:
        """Look for what others have put in the store, before any request that follows."""

        def look() -> None:
            if cache := self._cache(prefix):
                cache.tiers.adopt(prefix.salt, self._handover_store)

        with contextlib.suppress(EngineStoppedError):
            self._core.post(look)

    def _cache(self, prefix: Prefix) -> PrefixCache | None:
        model = self._registry.by_id(prefix.model)
        managed = self._core.manager.models.get(model) if model else None
        return (
            managed.loaded.cache
            if managed and managed.loaded and managed.state == "ready"
            else None
        )

    @cached_property
    def _handover_store(self) -> DiskStore | None:
        from mag.engine.cache.disk_store import DiskStore

        cap = int(_HANDOVER_SHARE * memory_limit())
        return DiskStore(self.handover, cap) if self.handover else None
