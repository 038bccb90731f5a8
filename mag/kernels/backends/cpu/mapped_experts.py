"""Experts on disk for the CPU: packed files that are mapped, and paged in as they are routed to.

The kernels read the mappings like any other weights. What the cache holds is simply what is mapped
in, so a miss costs no copy, and only a page fault where the system still has the page.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from mag.errors import MagError
from mag.hardware import usable_threads
from mag.kernels.backends.cpu.cache_folders import digest, folder_for, take_up
from mag.kernels.backends.cpu.expert_file import ExpertFile
from mag.kernels.ir import ops
from mag.kernels.ir.control import VERIFY_TOKENS, BatchField
from mag.kernels.ir.weights import Weight
from mag.kernels.memory.expert_cache import ExpertCache
from mag.kernels.memory.frame import StepFrame
from mag.kernels.runtime.launches.backend import LaunchBackend
from mag.kernels.runtime.step import Config
from mag.system.mapping import page_in, page_out

_VERSION = 2


class MappedExperts(ExpertCache):
    """Offloaded experts that the CPU reads from a mapped file."""

    def __init__(
        self, backend: LaunchBackend[Any], layers: Sequence[ops.Experts], model: str
    ) -> None:
        """`model` identifies the weights."""
        super().__init__(layers)
        self._backend, self._stacks = backend, [op.stacks for op in layers]
        self._folder = folder_for("experts", _VERSION, model, backend.fingerprint)
        self.weights = {w: torch.empty(0) for stacks in self._stacks for w in stacks}
        self._files: dict[Weight, ExpertFile] = {}
        self.slot_bytes = sum(w.nbytes // w.shape[0] for w in self.weights)
        self.least_bytes = max(sum(w.nbytes for w in stacks) for stacks in self._stacks)
        self._stamps = [np.zeros(op.count, np.int64) for op in layers]  # 0: not mapped in
        self._now = self._last = self._hits = self._misses = 0

    def load(self, progress: Callable[[int], None]) -> None:
        done = 0
        try:
            take_up(self._folder)
            for number, weight in enumerate(self.weights):
                self._files[weight] = file = self._open(number, weight)
                self.weights[weight] = file.data
                done += weight.nbytes
                progress(done)
        except OSError as error:
            raise self._no_room(error) from error

    def keep(self, slots: int) -> None:
        self.slots = slots
        for layer in range(len(self._stacks)):
            self._trim(layer)

    def lower(self, op: ops.Experts, frame: StepFrame, config: Config) -> list[Any]:
        shape, address = (
            frame.shape,
            ctypes.cast(frame.values[op.ids], ctypes.POINTER(ctypes.c_int32)),
        )
        ids = np.ctypeslib.as_array(address, (shape.sessions, shape.tokens, op.ids.width))
        counts = frame.tables.batch.numpy()[: shape.sessions, BatchField.COUNT]
        admit = partial(self._admit, self._layers[op.up], ids, counts)
        return [admit, *self._backend.lower(op, frame, config)]

    def counts(self) -> tuple[int, int]:
        return self._hits, self._misses

    def close(self) -> None:
        self.keep(0)

    def _admit(self, layer: int, ids: npt.NDArray[np.int32], counts: npt.NDArray[np.int32]) -> None:
        """All of a layer's misses are asked for at once. A prefill asks for the next layer too."""
        self._trim(self._last)
        self._now, self._last, stamps = self._now + 1, layer, self._stamps[layer]
        routed = np.unique(ids[np.arange(ids.shape[1]) < counts[:, None]])
        missing = routed[stamps[routed] == 0]
        stamps[routed] = self._now
        self._read_ahead(layer, missing)
        if counts.max() <= VERIFY_TOKENS:
            self._hits += len(routed) - len(missing)
            self._misses += len(missing)
        elif 2 * len(routed) > len(stamps) and layer + 1 < len(self._stamps):
            self._read_ahead(layer + 1, np.flatnonzero(self._stamps[layer + 1] == 0))
        try:
            self._check(layer, routed)
        except OSError as error:
            raise self._no_room(error) from error

    def _read_ahead(self, layer: int, experts: npt.NDArray[np.integer[Any]]) -> None:
        for expert in experts.tolist():
            self._advise(layer, expert, expert + 1, page_in)

    def _trim(self, layer: int) -> None:
        """Whole gaps are unmapped, since a fault maps a page's neighbours with it."""
        stamps = self._stamps[layer]
        if np.count_nonzero(stamps) <= self.slots:
            return
        stamps[np.argsort(stamps, kind="stable")[: len(stamps) - self.slots]] = 0
        edges = [-1, *np.flatnonzero(stamps).tolist(), len(stamps)]
        for before, after in pairwise(edges):
            if after > before + 1:
                self._advise(layer, before + 1, after, page_out)

    def _advise(self, layer: int, first: int, end: int, advise: Callable[[int, int], None]) -> None:
        for weight in self._stacks[layer]:
            stack = self.weights[weight]
            start = stack.data_ptr() + first * stack.stride(0)
            advise(start, (end - first) * stack.stride(0))

    def _open(self, number: int, weight: Weight) -> ExpertFile:
        path = self._folder / digest(f"{number} {weight.name} {weight.shape} {weight.layout.name}")
        return ExpertFile(path, weight.shape[0], partial(self._backend.pack, weight))

    def _check(self, layer: int, routed: npt.NDArray[np.int32]) -> None:
        files, wanted = [self._files[weight] for weight in self._stacks[layer]], []
        for file in files:
            file.notice_writes()
            wanted += [(file, expert) for expert in routed[file.unchecked[routed]].tolist()]
        if not wanted:
            return
        with ThreadPoolExecutor(usable_threads(), "mag-check") as threads:
            verdicts = [(file, threads.submit(file.check, expert)) for file, expert in wanted]
        for file in {file for file, sound in verdicts if not sound.result()}:
            file.repair()

    def _no_room(self, error: OSError) -> MagError:
        return MagError(
            f"cannot keep the experts in {self._folder}: {error.strerror}; they take "
            f"{sum(w.nbytes for w in self.weights) >> 20} MiB, so free some disk, or set "
            "MAG_HOME to a larger one"
        )
