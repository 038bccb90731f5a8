"""A list of ops at one size of step, as pure functions of arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.core as mx

from mag.kernels.backends.mlx import attention
from mag.kernels.backends.mlx.registry import LOWERINGS
from mag.kernels.backends.mlx.step import MlxModel, MlxStep, Paged
from mag.kernels.ir import ops
from mag.kernels.ir.control import PREVIOUS, SessionField
from mag.kernels.ir.graph import Shape
from mag.kernels.runtime.step import Config

Arrays = dict[str, Any]  # each an array or a list of them, which is what `mx.compile` takes


@dataclass(frozen=True, eq=False)
class MlxProgram:
    """A list of ops at one size of step, as functions that MLX can compile."""

    model: MlxModel
    shape: Shape
    steps: Sequence[ops.Op]
    kept: Sequence[ops.Value]
    kv_caches: Sequence[ops.KVCache]  # in the order of the `pools`
    parts: Sequence[object]  # in the order of the `states`
    configs: Mapping[ops.Op, Config] = field(default_factory=dict)
    given: Sequence[ops.Value] = ()

    @cached_property
    def reach(self) -> int:
        """How many positions past a session's end it writes, padding included."""
        aheads = (op.ahead for op in self.steps if isinstance(op, ops.PrepareBatch))
        return self.shape.tokens + max(aheads, default=0)

    def forward(self, a: Arrays) -> Arrays:
        """Its `records` are for the pools. After a verify step, `commit` gives the states."""
        s = self.opened(a)
        for op in self.steps:
            self.run(s, op)
        return self.closed(s)

    def opened(self, a: Arrays) -> MlxStep:
        sessions, tokens = a["sessions"], a["tokens"]
        start, token, halted = (sessions[:, i : i + 1] for i in range(SessionField.LIMIT))
        count = mx.where(halted != 0, 0, a["count"])
        pools, previous = (
            dict(zip(self.kv_caches, a[n], strict=False)) for n in ("pools", "previous")
        )
        s = self._step(start, count, a["states"], dict(zip(self.given, a["given"], strict=True)))
        s.tokens = mx.where(tokens == PREVIOUS, token, tokens)
        s.shift = sessions[:, SessionField.SHIFT : SessionField.SHIFT + 1]
        s.adapter = sessions[:, SessionField.ADAPTER : SessionField.ADAPTER + 1]
        s.paged = Paged(pools, a["places"], a["stored"], previous, a["common"])
        return s

    def closed(self, s: MlxStep) -> Arrays:
        results = {
            "count": s.count,
            "kept": [s.values[value] for value in self.kept],
            "records": [s.tails[kv_cache] for kv_cache in self.kv_caches if kv_cache in s.tails],
        }
        if not self.shape.verify:
            return results | {"states": self._states(s)}
        windows = [s.tails[kv_cache] for kv_cache in self._windows]
        return results | {"saved": [s.values[v] for v in self._saved], "windows": windows}

    def commit(self, a: Arrays) -> list[mx.array]:
        """The states after the accepted `count` of a verify step's tokens."""
        s = self._step(a["start"], a["count"], a["states"], {})
        s.tails = dict(zip(self._windows, a["windows"], strict=True))
        for op in self._recurrent:
            s.values = dict(zip(self._saved, a["saved"], strict=True))
            self.run(s, op)
        return self._states(s)

    def run(self, s: MlxStep, op: ops.Op) -> None:
        s.config = self.configs.get(op, {})
        LOWERINGS[op](s, op)

    @cached_property
    def _recurrent(self) -> list[ops.Op]:
        return [op for op in self.steps if op.recurrent]

    @cached_property
    def _saved(self) -> list[ops.Value]:
        return list(dict.fromkeys(value for op in self._recurrent for value in op.inputs))

    @cached_property
    def _windows(self) -> list[ops.KVCache]:
        written = (cache for op in self.steps if op.appends_to for cache in op.find(ops.KVCache))
        return list(dict.fromkeys(cache for cache in written if cache.window))

    def _step(
        self,
        start: mx.array,
        count: mx.array,
        states: Sequence[mx.array],
        values: dict[ops.Value, mx.array],
    ) -> MlxStep:
        by_key = dict(zip(self.parts, states, strict=True))
        return MlxStep(self.model, self.shape, start, count, by_key, values)

    def _states(self, s: MlxStep) -> list[mx.array]:
        for kv_cache in self._windows:
            attention.slide_window(s, kv_cache)
        return list(s.states.values())


@LOWERINGS.register(ops.PrepareBatch)
def _prepare_batch(s: MlxStep, op: ops.PrepareBatch) -> None:
    s.ahead = op.ahead
