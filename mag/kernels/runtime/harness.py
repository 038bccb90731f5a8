"""Runs ops of one kind on random inputs, to check them against the reference or to time them."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch

from mag.kernels.ir import ops, reference
from mag.kernels.ir.control import PAGE_TOKENS, Sampling
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.ngram_embedding import NgramEmbedding
from mag.kernels.ir.weights import KvType
from mag.kernels.runtime.backend import Backend, Split, Weights
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Config, Probe, Program, Row

FEW_NUMBERS = 16  # of an output in one step. They may all happen to be near zero


class Harness:
    """Checks and times one op on any backend.

    `twins` differ only in their weights: the first is checked, and all take turns when timed.
    """

    def __init__(
        self,
        backend: Backend,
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
        self._past = backend.checked_past(self.op, shape, kv)
        context += self._past
        graph = Graph(tuple(self._twins), ops.Value(32, "float"))
        pins = isinstance(self.op, NgramEmbedding) and backend.pinned_table_bytes(self.op) > 0
        sizes: dict[str, Any] = {"kv": kv, "context": context, "slots": shape.sessions}
        self._executor = Executor(backend, graph, weights, split=Split(pins_tables=pins), **sizes)
        if pins:  # on the host, its reference would be compared with itself
            self._executor.load()
        self._random = torch.Generator(backend.device).manual_seed(0)
        self._pages_each = -(-context // PAGE_TOKENS)
        self._executor.states.hold(range(shape.sessions))
        self._executor.pages.hold(range(shape.sessions * self._pages_each))
        self._script: list[tuple[list[Row], list[reference.Values]]] = []

    def compile(self, config: Config) -> list[Future[Any]]:
        """Start compiling in the background what `error` and `timed` will need."""
        return self._probe(self._checked, config).compile()

    def expect(self, counts: Sequence[Sequence[int]]) -> None:
        """Work out the reference's results for some steps, each given as its tokens per session.

        A verify step runs twice on the same inputs: without writing state, and then writing it.
        """
        executor = self._executor
        if self._past:
            counts = [[self._past, *[1] * (len(counts[0]) - 1)], *counts]
        oracles = [
            reference.ReferenceSession(executor.kv, executor.backend.device) for _ in counts[0]
        ]
        for i, oracle in enumerate(oracles):
            oracle.adapter = i + 1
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
        executor, probe = self._executor, self._probe(self._checked, config)
        for pool, count in ((executor.pages, self._pages_each), (executor.states, 1)):
            with pool.writing(0, count * self.shape.sessions) as data:
                data.fill_(0xFF)  # NaNs: nothing may leak in
        lengths, worst = [0] * self.shape.sessions, 0.0
        for number, (rows, results) in enumerate(self._script):
            self._open(lengths, scattered=True)
            if self._past and not number:
                self._write_past(rows, results)
            else:
                given = {value: self._padded(value, results, self.shape) for value in self._given}
                worst = max(worst, self._distance(probe.run(rows, given), results))
            for i, row in enumerate(rows):
                lengths[i] += len(row.tokens)
        executor.backend.fence().wait()  # the pools may now go with the harness
        return worst

    def timed(self, config: Config, depth: int) -> Program:
        """A program that runs every twin once, in full steps at `depth`."""
        executor, shape = self._executor, self.shape
        executor.pages.fill_with_noise(self._pages_each * shape.sessions)
        executor.states.fill_with_noise(shape.sessions)
        self._open([depth] * shape.sessions, scattered=False)
        inputs = self._inputs(shape.rows, timed=True)
        given = {
            value: inputs[value][: shape.rows_of(value)].unflatten(0, (shape.sessions, -1))
            for value in self._given
        }
        rows = [
            Row(self._slot(i), self._tokens(shape.tokens), False) for i in range(shape.sessions)
        ]
        return self._probe(self._twins, config).timed(rows, given)

    def close(self) -> None:
        self._executor.close()

    def _distance(self, held: reference.Values, results: Sequence[reference.Values]) -> float:
        """Of the worst output. Each is held as [sessions, rows, width]."""
        op, errors = self.op, [0.0]
        pairs = {}
        for value in op.outputs:
            sessions = [
                self._compared(value, held[value][i], r) for i, r in enumerate(results) if r
            ]
            got, want = (torch.cat(side).float() for side in zip(*sessions, strict=True))
            pairs[value] = got, want
        own = {value: got for value, (got, _) in pairs.items()}
        for value, want in op.rederived(reference.ReferenceSession(device=got.device), own).items():
            pairs[value] = own[value], want.float()
        for value, (got, want) in pairs.items():
            error = (got[:, -want.shape[1] :] - want).norm() / self._size(value, want)
            errors.append(float(error.nan_to_num(torch.inf)) if got.isfinite().all() else torch.inf)
        return max(errors)

    def _size(self, value: ops.Value, want: torch.Tensor) -> torch.Tensor:
        """What an error is set against: the output's norm, or for few numbers its usual one."""
        size: torch.Tensor = want.norm().clamp_min(1e-30)
        if want.numel() >= FEW_NUMBERS or value.kind == "index":
            return size
        every = torch.cat([r[value].flatten() for _, step in self._script for r in step if r])
        return size.maximum((every.square().mean() * want.numel()).sqrt())

    def _slot(self, row: int) -> int:
        return self.shape.sessions - 1 - row

    def _open(self, lengths: Sequence[int], *, scattered: bool) -> None:
        for i, length in enumerate(lengths):
            pages = range(i * self._pages_each, (i + 1) * self._pages_each)
            self._executor.tables.open(self._slot(i), length, Sampling(), adapter=i + 1)
            self._executor.tables.map_pages(self._slot(i), 0, pages[::-1] if scattered else pages)

    def _probe(self, steps: Sequence[ops.Op], config: Config) -> Probe:
        runtime = self._executor.runtime
        return runtime.probe(steps, self.shape, self._given, self.op.outputs, config)

    def _write_past(self, rows: Sequence[Row], results: Sequence[reference.Values]) -> None:
        """Only its keys and values are stored, a session at a time."""
        op = self._checked[0]
        append = op.append if isinstance(op, ops.Attention) else op
        assert append
        for row, result in zip(rows, results, strict=True):
            shape = Shape(1, len(row.tokens))
            given = {value: self._padded(value, [result], shape) for value in append.inputs}
            self._executor.runtime.probe([append], shape, append.inputs, []).run([row], given)

    def _padded(
        self, value: ops.Value, results: Sequence[reference.Values], shape: Shape
    ) -> torch.Tensor:
        """[sessions, rows, width], with padding that shows if a kernel reads it."""
        size = shape.sessions, shape.rows_of(value) // shape.sessions, value.width
        padding = -1 if value.kind == "index" else torch.nan
        whole = torch.full(size, padding, device=self._random.device)
        for i, result in enumerate(results):
            if result:
                held = self._as_held(value, result)
                whole[i, : len(held)] = held
        return whole

    def _compared(
        self, value: ops.Value, held: torch.Tensor, result: reference.Values
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One session's rows of an output, and what they should be."""
        got = held[: len(self._as_held(value, result))]
        return got, self._as_held(value, {value: self.op.accepted(value, got, result)})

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
