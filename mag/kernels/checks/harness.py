"""Runs ops of one kind on random inputs, to check them against the reference or to time them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from mag.kernels.backends.select import executor_for
from mag.kernels.ir import ops, reference
from mag.kernels.ir.control import PAGE_TOKENS, Sampling
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.weights import KvType
from mag.kernels.runtime.backend import Backend, Config, Program
from mag.kernels.runtime.executor import Row, Weights


class Harness:
    """`twins` differ only in their weights: the first is checked, and all take turns when timed."""

    def __init__(
        self,
        backend: Backend[Any],
        twins: Sequence[ops.Op],
        weights: Weights,
        shape: Shape,
        *,
        kv: KvType,
        context: int,
    ) -> None:
        self.op, self.shape = twins[0], shape
        shared = self.op.find(ops.Value)
        self._twins = [self.op] + [
            ops.substitute(twin, dict(zip(twin.find(ops.Value), shared, strict=True)))
            for twin in twins[1:]
        ]
        self._checked = [*self.op.prerequisites(), self.op]
        self._given = list(dict.fromkeys(value for op in self._checked for value in op.inputs))
        self._kept = [*self._given, *self.op.outputs]
        graph = Graph(tuple(self._twins), ops.Value(32, "float"))
        self._executor = executor_for(
            backend, graph, weights, kv=kv, context=context, slots=shape.sessions
        )
        self._random = torch.Generator(backend.device).manual_seed(0)
        self._pages_each = -(-context // PAGE_TOKENS)
        self._executor.states.hold(range(shape.sessions))
        self._executor.pages.hold(range(shape.sessions * self._pages_each))
        self._addresses: dict[ops.Value, int] = {}
        self._script: list[tuple[list[Row], list[reference.Values]]] = []

    def launches(
        self, config: Config | None, *, timed: bool = False, shape: Shape | None = None
    ) -> list[Any]:
        # As in a model, the op does not follow the first `PrepareBatch`, which it may overlap.
        steps = [ops.PrepareBatch(), ops.PrepareBatch(), *(self._twins if timed else self._checked)]
        launches, scratch = self._executor.lower(steps, shape or self.shape, self._kept, config)
        self._executor.reserve_scratch(scratch.size)
        self._addresses = scratch.addresses
        return [launch for op in launches for launch in op]

    def expect(self, counts: Sequence[Sequence[int]]) -> None:
        """Work out the reference's results for some steps, each given as its tokens per session.

        A verify step runs twice on the same inputs: without writing state, and then writing it.
        """
        executor = self._executor
        oracles = [
            reference.ReferenceSession(executor.kv, executor.backend.device) for _ in counts[0]
        ]
        self._script = []
        for step in counts:
            rows = [Row(self._slot(i), self._tokens(n), False) for i, n in enumerate(step)]
            inputs = self._inputs(sum(step))
            if not self.op.independent_rows:
                parts = zip(oracles, _split(inputs, step), rows, strict=True)
                steps = self._checked
                results = [o.step(steps, x, r.tokens) if r.tokens else {} for o, x, r in parts]
            else:  # all sessions at once, so that weights are read once
                tokens = [token for row in rows for token in row.tokens]
                results = _split(oracles[0].step([self.op.abridged()], inputs, tokens), step)
            self._script.append((rows, results))

    def error(self, config: Config) -> float:
        """The worst relative RMS error of any output over the expected steps; NaN counts as inf."""
        executor = self._executor
        program, commit = executor.backend.program(self.launches(config)), None
        if self.shape.verify:
            lasting = replace(self.shape, verify=False)
            commit = executor.backend.program(self.launches(None, shape=lasting))
        for pool, count in ((executor.pages, self._pages_each), (executor.states, 1)):
            pool.view(0, count * self.shape.sessions).fill_(0xFF)  # NaNs: nothing may leak in
        lengths, worst = [0] * self.shape.sessions, 0.0
        for rows, results in self._script:
            self._open(lengths, scattered=True)
            for value in self._kept:
                self._rows(value).fill_(-1 if value.kind == "index" else torch.nan)
            for i, result in enumerate(results):
                for value in self._given if result else ():
                    given = self._as_held(value, result)
                    self._rows(value)[i, : len(given)] = given
            executor.set_rows(rows, self.shape)
            program()
            held = {value: self._rows(value) for value in self.op.outputs}
            worst = max(worst, self._distance(held, results))
            if commit:
                commit()
            for i, row in enumerate(rows):
                lengths[i] += len(row.tokens)
        executor.backend.fence().wait()  # the pools may now go with the harness
        return worst

    def fill(self, depth: int) -> None:
        """Set up full steps at `depth` for timing. Call `launches` once first."""
        executor = self._executor
        executor.pages.fill_with_noise(self._pages_each * self.shape.sessions)
        executor.states.fill_with_noise(self.shape.sessions)
        self._open([depth] * self.shape.sessions, scattered=False)
        for value, given in self._inputs(self.shape.rows, timed=True).items():
            target = self._rows(value).flatten(0, 1)
            target.copy_(given[: len(target)])
        sessions = range(self.shape.sessions)
        rows = [Row(self._slot(i), self._tokens(self.shape.tokens), False) for i in sessions]
        executor.set_rows(rows, self.shape)

    def timed(self, config: Config) -> Program:
        """A program that runs every twin once."""
        return self._executor.backend.program(self.launches(config, timed=True))

    def close(self) -> None:
        self._executor.close()

    def _distance(self, held: reference.Values, results: Sequence[reference.Values]) -> float:
        """Of the worst output. Each is held as [sessions, rows, width]."""
        op, errors = self.op, [0.0]
        pairs = {}
        for value in op.outputs:
            wanted = [(i, self._as_held(value, r)) for i, r in enumerate(results) if r]
            got = torch.cat([held[value][i, : len(want)] for i, want in wanted]).float()
            pairs[value] = got, torch.cat([want for _, want in wanted]).float()
        own = {value: got for value, (got, _) in pairs.items()}
        for value, want in op.rederived(reference.ReferenceSession(device=got.device), own).items():
            pairs[value] = own[value], want.float()
        for got, want in pairs.values():
            error = (got[:, -want.shape[1] :] - want).norm() / want.norm().clamp_min(1e-30)
            errors.append(float(error.nan_to_num(torch.inf)) if got.isfinite().all() else torch.inf)
        return max(errors)

    def _slot(self, row: int) -> int:
        return self.shape.sessions - 1 - row

    def _open(self, lengths: Sequence[int], *, scattered: bool) -> None:
        for i, length in enumerate(lengths):
            pages = range(i * self._pages_each, (i + 1) * self._pages_each)
            self._executor.tables.open(self._slot(i), length, Sampling())
            self._executor.tables.map_pages(self._slot(i), 0, pages[::-1] if scattered else pages)

    def _rows(self, value: ops.Value) -> torch.Tensor:
        rows = self._executor.view(self._addresses[value], value, self.shape)
        return rows.view(self.shape.sessions, -1, value.width)

    def _as_held(self, value: ops.Value, result: reference.Values) -> torch.Tensor:
        last_only = value.per_session and not self.shape.every_token
        return result[value][-1:] if last_only else result[value]

    def _tokens(self, count: int) -> list[int]:
        top, device = self.op.token_count, self._random.device
        return torch.randint(top, (count,), generator=self._random, device=device).tolist()

    def _inputs(self, rows: int, *, timed: bool = False) -> reference.Values:
        def normal(width: int) -> torch.Tensor:
            return torch.randn(rows, width, generator=self._random, device=self._random.device)

        inputs = {value: normal(value.width).half().float() for value in self._given}
        for op in self._checked:
            inputs |= op.valid_inputs(inputs, self._random, timed=timed)
        return inputs


def _split(values: reference.Values, counts: Sequence[int]) -> list[reference.Values]:
    parts = {value: tensor.split(list(counts)) for value, tensor in values.items()}
    return [{v: part[i] for v, part in parts.items() if n} for i, n in enumerate(counts)]
