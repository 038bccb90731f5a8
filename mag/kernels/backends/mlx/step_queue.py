"""Queues steps, and stores what they return in the pools and the host's tables.

A decode step of the same sessions as the one before is queued while that one runs, and takes its
token, length and records as arrays. Any other step waits until all before it are stored.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch

from mag.kernels.backends.mlx import sampling
from mag.kernels.backends.mlx.pools import Group, Ints, Pages, States, bucket, state_parts
from mag.kernels.backends.mlx.program import Arrays, MlxProgram
from mag.kernels.ir.control import NOTHING, PAGE_TOKENS, BatchField, Sampling, SessionField
from mag.kernels.memory.pool import HostArena
from mag.kernels.memory.tables import Tables
from mag.kernels.runtime.backend import GraphSetup
from mag.kernels.runtime.step import Fence, Row, SampledTokens

_TRACES_KEPT = 128


@dataclass(eq=False)
class Flight(Fence):
    """A queued step. It has passed once its results are stored."""

    program: MlxProgram
    rows: Sequence[Row]
    group: Group
    items: Ints  # the sessions' pages, [sessions, pages]
    arrays: Arrays  # its tables, and then its results
    sampled: torch.Tensor
    land: Callable[[Flight], None] | None

    def passed(self) -> bool:
        return self.land is None

    def wait(self) -> None:
        if self.land:
            self.land(self)


class _HostTables(Tables):
    """Tables that queued steps' results are stored in later."""

    def __init__(self, setup: GraphSetup, settle: Callable[[], None]) -> None:
        sizes = setup.sessions, setup.rows, setup.context, setup.graph.vocabulary
        super().__init__(lambda shape, dtype: torch.zeros(*shape, dtype=dtype), *sizes, HostArena)
        self._settle = settle

    def open(self, slot: int, length: int, sampling: Sampling, **settings: Any) -> None:
        self._settle()  # or the slot's earlier session would land on the new one
        super().open(slot, length, sampling, **settings)

    def set_shift(self, slot: int, shift: int) -> None:
        self._settle()
        super().set_shift(slot, shift)


class StepQueue:
    """The queue of steps that MLX is running, and the pools and tables that they write."""

    latest: Flight  # of the last `forward`

    def __init__(self, setup: GraphSetup, *, compiled: bool) -> None:
        self.tables = tables = _HostTables(setup, self.settle)
        self.pages = Pages(setup.graph.kv_caches, setup.kv, setup.pages, self.settle)
        self.states = States(state_parts(setup.graph.ops, setup.kv), setup.states, self.settle)
        self._sessions, self._items = tables.sessions.numpy(), tables.pages.numpy()
        self._seen, self._bias = tables.seen.numpy(), tables.bias.numpy()
        self._accepted = tables.batch.numpy()[:, BatchField.COUNT]
        self._flights: deque[Flight] = deque()
        self._compiled = compiled and not any(op.on_host for op in setup.graph.ops)
        self._traces: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()

    def forward(
        self, program: MlxProgram, rows: Sequence[Row], given: Sequence[mx.array] = ()
    ) -> Flight:
        """A flight that is never sampled leaves pages and lengths as they are."""
        shape, slots = program.shape, tuple(row.slot for row in rows)
        decoding = shape.tokens == 1 and not shape.verify
        last = self._flights[-1] if self._flights else None
        if not (decoding and last and (last.program, last.group.slots) == (program, slots)):
            last = None
        while self._flights and self._flights[0] is not last:
            self._land(self._flights[0])
        flight, inputs = self._laid_out(program, rows, last, given)
        sizes = flight.items.shape[1], inputs["common"].size, self.pages.size
        results = self._traced(program.forward, program, *sizes)(inputs)
        self.latest = _started(flight, results)
        return flight

    def forward_together(
        self,
        segments: Sequence[tuple[MlxProgram, Sequence[Row]]],
        function: Callable[[Sequence[MlxProgram], Sequence[Arrays]], Sequence[Arrays]],
    ) -> list[Flight]:
        """A flight for each segment of a mixed step, from one function of all their inputs."""
        self.settle()
        flights, inputs = zip(*(self._laid_out(*each, None, ()) for each in segments), strict=True)
        results = function([flight.program for flight in flights], inputs)
        return list(map(_started, flights, results))

    def _laid_out(
        self,
        program: MlxProgram,
        rows: Sequence[Row],
        last: Flight | None,
        given: Sequence[mx.array],
    ) -> tuple[Flight, Arrays]:
        shape, slots = program.shape, tuple(row.slot for row in rows)
        decoding = shape.tokens == 1 and not shape.verify
        sessions = _padded(self._sessions[list(slots)], shape.sessions)
        stored = sessions[:, : SessionField.LENGTH + 1]
        # One position for the step in flight, and one that stays spare.
        depth = bucket(-(-(int(stored.max()) + program.reach + 2) // PAGE_TOKENS), 4)
        items = _padded(self._items[list(slots), :depth], shape.sessions, depth)
        fresh = [] if last else [slot for i, slot in enumerate(slots) if not stored[i]]
        group = self.states.group(slots, shape.sessions, fresh)
        tokens = np.zeros((shape.sessions, shape.tokens), np.int32)
        for i, row in enumerate(rows):
            tokens[i, : len(row.tokens)] = row.tokens
        counts = np.array([[len(row.tokens)] for row in rows], np.int32)
        tables = {
            "sessions": last.arrays["sessions"] if last else mx.array(sessions),
            "tokens": mx.array(tokens),
        }
        places = self.pages.places[items]
        inputs = tables | {
            "count": mx.array(_padded(counts, shape.sessions)),
            "stored": mx.array(stored),
            "places": mx.array(places),
            "common": mx.array(places[:1, : _common_pages(rows)]),
            "pools": self.pages.arrays,
            "previous": self._previous(last, shape.sessions) if decoding else [],
            "states": group.arrays,
            "given": list(given),
        }
        sampled = torch.empty(len(rows) * (shape.tokens if shape.verify else 1), dtype=torch.int32)
        return Flight(program, rows, group, items, tables, sampled, self._land), inputs

    def sample(self, flight: Flight, masks: Mapping[int, Ints]) -> SampledTokens:
        program, a = flight.program, flight.arrays
        start = a["sessions"][:, : SessionField.LENGTH + 1]
        if any(row.sample for row in flight.rows):
            a["sampled"], a["sessions"], a["count"] = self._sample(flight, masks)
        else:
            a["sessions"] = mx.concatenate([start + a["count"], a["sessions"][:, 1:]], 1)
        if program.shape.verify and flight.group.arrays:
            inputs = {name: a[name] for name in ("count", "saved", "windows")}
            inputs |= {"start": start, "states": flight.group.arrays}
            flight.group.arrays = self._traced(program.commit, program)(inputs)
        mx.async_eval(a, flight.group.arrays)
        self._flights.append(flight)
        return SampledTokens(flight, flight.sampled)

    def settle(self) -> None:
        if self._flights:
            self._land(self._flights[-1])

    def close(self) -> None:
        self._flights.clear()
        self._traces.clear()
        vars(self).pop("latest", None)
        self.pages.clear()
        self.states.clear()

    def _traced(self, function: Callable[..., Any], *key: Hashable) -> Callable[..., Any]:
        """`key` holds whatever decides the shapes, so that old traces can be let go."""
        if not self._compiled:
            return function
        if key not in self._traces:
            self._traces[key] = mx.compile(partial(function))
            if len(self._traces) > _TRACES_KEPT:
                self._traces.popitem(last=False)
        self._traces.move_to_end(key)
        return self._traces[key]

    def _previous(self, last: Flight | None, sessions: int) -> list[mx.array]:
        if last:
            return list(last.arrays["records"])
        return [mx.zeros((sessions, 1, *pool.shape[1:]), mx.uint32) for pool in self.pages.arrays]

    def _sample(self, flight: Flight, masks: Mapping[int, Ints]) -> Any:
        a, slots, size = flight.arrays, list(flight.group.slots), flight.group.size
        logits, own = a["kept"][0], self._sessions[slots]
        settings, extras = own.view(np.float32), {}
        if own[:, SessionField.ADJUSTED].any():
            extras["seen"] = mx.array(_padded(self._seen[slots], size))
            extras["bias"] = mx.array(_padded(self._bias[slots], size))
            queued = self._flights and self._flights[-1].group.slots == flight.group.slots
            before = self._flights[-1].arrays if queued else {}
            extras["unseen"] = before.get("sampled", mx.full((size, 1), NOTHING, mx.int32))
        if masks:
            allowed = np.full((*logits.shape[:2], -(-logits.shape[2] // 32)), -1, np.int32)
            for row, mask in masks.items():
                allowed[row, : len(np.atleast_2d(mask))] = mask
            extras["masks"] = mx.array(allowed)
        warm = settings[:, SessionField.TEMPERATURE] > 0
        cut = (own[:, SessionField.TOP_K] > 0) | (settings[:, SessionField.TOP_P] < 1)
        random, truncated = bool(warm.any()), bool((warm & cut).any())
        key = *logits.shape, flight.program.shape, *extras, random, truncated
        wanted = mx.array(_padded(np.array([[row.sample] for row in flight.rows]), size))
        function = self._traced(partial(sampling.sample, random=random, truncated=truncated), *key)
        return function(logits, a["sessions"], a["count"], wanted, a["tokens"], extras)

    def _land(self, last: Flight) -> None:
        """Wait for the flights up to this one, and store their results."""
        while self._flights and last.land:
            flight = self._flights.popleft()
            a, slots = flight.arrays, list(flight.group.slots)
            sessions, count = (np.asarray(a[name])[: len(slots)] for name in ("sessions", "count"))
            rows, places = np.nonzero(np.arange(flight.program.shape.tokens) < count)
            positions = self._sessions[slots, SessionField.LENGTH][rows] + places
            if a["records"]:
                records = (np.asarray(each)[rows, places] for each in a["records"])
                self.pages.store(flight.items[rows, positions // PAGE_TOKENS], positions, records)
            self._sessions[slots], self._accepted[: len(slots)] = sessions, count[:, 0]
            sampled = flight.sampled.numpy().reshape(len(slots), -1)
            sampled[:] = np.asarray(a["sampled"])[: len(slots)] if "sampled" in a else NOTHING
            for row in np.flatnonzero(sessions[:, SessionField.ADJUSTED]):
                np.add.at(self._seen[slots[row]], sampled[row][sampled[row] >= 0], 2)
            flight.arrays, flight.land = {"kept": a["kept"]}, None


def _started(flight: Flight, results: Arrays) -> Flight:
    mx.async_eval(results)
    flight.group.arrays = results.pop("states", flight.group.arrays)
    flight.arrays |= results
    return flight


def _padded(table: np.ndarray[Any, Any], rows: int, columns: int = 0) -> np.ndarray[Any, Any]:
    whole = np.zeros((rows, columns or table.shape[1]), table.dtype)
    whole[: len(table), : table.shape[1]] = table
    return whole


def _common_pages(rows: Sequence[Row]) -> int:
    """Those that all rows share, less up to a fifth, so that few sizes are traced."""
    pages = min((row.shared for row in rows[1:]), default=0) // PAGE_TOKENS
    dropped = max(pages.bit_length() - 3, 0)
    return pages >> dropped << dropped
