"""Decides at a load whether the CPU gets a share of the misses, and how large, by trying it.

Some of the model's own layers run on random inputs, with an empty cache.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import median
from typing import Any, NamedTuple, Protocol

import torch

from mag.errors import MagError
from mag.kernels.backends.triton.core.launch import Launch, Site
from mag.kernels.backends.triton.moe.blobs import kind_of
from mag.kernels.backends.triton.moe.cpu_share import MOST_POLLS, CpuShare
from mag.kernels.ir import ops
from mag.kernels.ir.control import BatchField
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops.formula import UNCHANGED
from mag.kernels.ir.weights import Weight
from mag.kernels.memory.frame import StepFrame
from mag.kernels.memory.tables import Tables
from mag.kernels.runtime.launches.backend import LaunchBackend
from mag.kernels.runtime.step import Config, Program

_LAYERS, _ROUNDS, _SPLITS = 16, 5, 8
_CHECKED_ROWS = 1, 4
_MOST_ERROR = 1e-2  # of a row. Rounding makes a tenth of that, and a lost expert ten times as much
_LEAST_GAIN = 1.1
_POLLS = 256  # that are timed
_MOST_WORTH = MOST_POLLS // 8


class Calibration(NamedTuple):
    """What `CpuShare.steer` is to get, and how much faster that served a layer's misses."""

    taken: int
    worth: int
    speedup: float


class CalibratedCache(Protocol):
    """What a calibration needs of `StreamedExperts`."""

    weights: dict[Weight, torch.Tensor]

    def site(self, frame: StepFrame, config: Config) -> Site: ...

    def decode(self, op: ops.Experts, site: Site, share: CpuShare | None) -> None: ...

    def empty(self) -> None: ...


class Calibrator:
    """Checks the shared results against the GPU's own, and then times the splits."""

    def __init__(
        self, backend: LaunchBackend[Launch], cache: CalibratedCache, share: CpuShare
    ) -> None:
        of_each_kind = list({kind_of(op): op for op in share.layers}.values())
        self._checked = [_Trial(backend, cache, share, of_each_kind, n) for n in _CHECKED_ROWS]
        self._timed = _Trial(backend, cache, share, share.layers[:_LAYERS], 1)
        trials = *self._checked, self._timed
        self.compiling = [future for trial in trials for future in trial.compiling]

    def run(self, missed: float) -> Calibration:
        """Raises a `MagError` that says why the CPU is to get none.

        `missed` is the share of the experts that the cache would miss under even routing.
        """
        for trial in self._checked:
            _check(trial)
        trial = self._timed
        splits = sorted({round(trial.active * n / _SPLITS) for n in range(_SPLITS + 1)})
        rounds = [[trial.seconds(taken) for taken in (None, *splits)] for _ in range(_ROUNDS)]
        alone, *shared = map(median, zip(*rounds, strict=True))
        best, taken = min(zip(shared[1:], splits[1:], strict=True))
        if best * _LEAST_GAIN > alone:
            raise MagError(f"its best share takes {best / alone:.0%} of the time of the link alone")
        # Every layer pays for the further launches. Real routing is taken to miss half as often.
        if (shared[0] - best) * missed / 2 < shared[0] - alone:
            raise MagError("the cache will miss too seldom for that to pay")
        worth = alone / len(trial.layers) / trial.active / trial.poll_seconds()
        return Calibration(taken, min(max(round(worth), 1), _MOST_WORTH), alone / best)


def _check(trial: _Trial) -> None:
    for taken in (trial.active + 1) // 2, trial.active:
        trial.draw()
        expected, got = trial.results(None), trial.results(taken)
        computed, late = trial.share.counts.sum(0).tolist()
        if late or not (computed or trial.rows > 1):  # several rows may have no expert alone
            raise MagError("it does not answer the GPU")
        for want, have in zip(expected, got, strict=True):
            errors = (have - want).norm(dim=1) / want.norm(dim=1).clamp_min(1e-30)
            if not (error := float(errors.max())) <= _MOST_ERROR:
                raise MagError(f"its results differ from the GPU's by {error:.1%}")


class _Trial:
    """Layers side by side in one program, with the CPU's share, and in another without."""

    def __init__(
        self,
        backend: LaunchBackend[Launch],
        cache: CalibratedCache,
        share: CpuShare,
        layers: Sequence[ops.Experts],
        rows: int,
    ) -> None:
        self._backend, self._cache, self.share, self.rows = backend, cache, share, rows
        self.layers = [_apart(op) for op in layers]
        self.active = max(op.ids.width for op in layers)
        self._random, self._temporaries = torch.Generator().manual_seed(0), list[torch.Tensor]()
        types = {"half": backend.half, "float": torch.float32, "index": torch.int32}
        self._held = {
            value: backend.zeros((rows, value.width), types[value.kind])
            for op in self.layers
            for value in op.find(ops.Value)
        }
        weights = {
            weight: weight.read(0, weight.shape[0], backend.device).dequantise().clone()
            for op in self.layers
            for weight in op.find(Weight)
            if weight not in cache.weights
        }
        self._frame = self._framed({**weights, **cache.weights})
        self._both = self._launches(None), self._launches(share)
        self.compiling = backend.compile([*self._both[0], *self._both[1]])

    @cached_property
    def _programs(self) -> list[Program]:
        return list(map(self._backend.program, self._both))

    def draw(self) -> None:
        """New inputs, and other experts, which are then in none of the CPU's caches."""
        for op in self.layers:
            scores = torch.rand(self.rows, op.count, generator=self._random).topk(op.ids.width)
            self._held[op.x].copy_(torch.randn(self.rows, op.x.width, generator=self._random))
            self._held[op.ids].copy_(scores.indices)
            self._held[op.weights].copy_(scores.values.softmax(-1))

    def results(self, taken: int | None) -> list[torch.Tensor]:
        for op in self.layers:
            self._held[op.out].fill_(torch.nan)
        self._ready(taken)()
        return [self._held[op.out].to("cpu", copy=True) for op in self.layers]

    def seconds(self, taken: int | None) -> float:
        self.draw()
        return self._backend.seconds(self._ready(taken))

    def poll_seconds(self) -> float:
        def wait(polls: int) -> float:
            site = self._cache.site(self._frame, {})
            self._temporaries.append(self.share.vain_wait(site, polls))
            return self._backend.seconds(self._backend.program(site.launches))

        least = [min(wait(polls) for _ in range(2)) for polls in (1, 1 + _POLLS)]
        return max(least[1] - least[0], 1e-9) / _POLLS

    def _ready(self, taken: int | None) -> Program:
        self._cache.empty()
        self.share.counts.zero_()
        self.share.steer(taken or 0, _MOST_WORTH)
        return self._programs[taken is not None]

    def _launches(self, share: CpuShare | None) -> list[Launch]:
        launches = []
        for op in self.layers:
            config = self._backend.candidates(op, Shape(1, 1), "f16")[0]  # fewer to compile
            site = self._cache.site(self._frame, config)
            self._cache.decode(op, site, share if self.share.takes(op, site.shape) else None)
            launches += site.launches
        return launches

    def _framed(self, weights: Mapping[Weight, torch.Tensor]) -> StepFrame:
        tables = Tables(self._backend.zeros, self.rows, self.rows, 1, 0)
        tables.batch[: self.rows, BatchField.COUNT] = 1

        def temporary(size: int) -> int:
            self._temporaries.append(self._backend.zeros([size], torch.uint8))
            return self._temporaries[-1].data_ptr()

        def once(key: Any, size: int) -> tuple[int, bool]:
            return temporary(size), True

        values = {value: held.data_ptr() for value, held in self._held.items()}
        shape = Shape(self.rows, 1)
        return StepFrame(
            shape, "f16", tables, values, weights, {}, 0, {}, 0, {}, {}, temporary, once
        )


def _apart(op: ops.Experts) -> ops.Experts:
    """With values of its own, and no epilogue."""
    x, ids, weights = (ops.Value(each.width, each.kind) for each in (op.x, op.ids, op.weights))
    out = ops.Value(op.out.width, "float")
    return replace(op, out=out, x=x, ids=ids, weights=weights, epilogue=UNCHANGED)
