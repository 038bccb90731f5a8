"""A `Harness` for a whole step, whose candidates are sets of fusions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS, Sampling
from mag.kernels.ir.graph import Shape
from mag.kernels.runtime.backend import Config, Program
from mag.kernels.runtime.executor import Executor, Row


def chosen_fusions(config: Config) -> frozenset[str]:
    return frozenset(name for name, wanted in config.items() if wanted)


class StepHarness:
    """The first candidate's ops have each met the reference, so it is the others' reference."""

    def __init__(self, model: Executor, shape: Shape, depth: int) -> None:
        self._shape = shape
        self._executor = executor = Executor(
            model.backend,
            model.graph,
            model.weights,
            kv=model.kv,
            context=depth + shape.tokens,
            slots=shape.sessions,
        )
        executor.home.configs = model.configs
        self._pages_each = -(-executor.context // PAGE_TOKENS)
        executor.pages.hold(range(shape.sessions * self._pages_each))
        executor.states.hold(range(shape.sessions))
        self._logits = 0  # their address
        self._expected: torch.Tensor | None = None

    def expect(self, counts: Sequence[Sequence[int]]) -> None:
        self._expected = None

    def launches(self, config: Config) -> list[Any]:
        executor, logits = self._executor, self._executor.graph.logits
        steps = ops.PrepareBatch(), *executor.ops_for(self._shape, chosen_fusions(config))
        launches, scratch = executor.lower(steps, self._shape, [logits])
        executor.reserve_scratch(scratch.size)
        self._logits = scratch.addresses[logits]
        return [launch for op in launches for launch in op]

    def error(self, config: Config) -> float:
        executor, program = self._executor, self.timed(config)
        self.fill(0)
        program()
        got = executor.view(self._logits, executor.graph.logits, self._shape).clone()
        self._expected = got if self._expected is None else self._expected
        errors = (got - self._expected).norm(dim=-1) / self._expected.norm(dim=-1)
        return float(errors.nan_to_num(torch.inf).max())

    def fill(self, depth: int) -> None:
        executor, sessions, each = self._executor, self._shape.sessions, self._pages_each
        executor.pages.fill_with_noise(sessions * each)
        executor.states.fill_with_noise(sessions)
        for slot in range(sessions):
            executor.tables.open(slot, depth, Sampling())
            executor.tables.map_pages(slot, 0, range(slot * each, (slot + 1) * each))
        size, random = (sessions, self._shape.tokens), torch.Generator().manual_seed(0)
        tokens = torch.randint(executor.graph.vocabulary, size, generator=random).tolist()
        executor.set_rows([Row(slot, row, False) for slot, row in enumerate(tokens)], self._shape)

    def timed(self, config: Config) -> Program:
        return self._executor.backend.program(self.launches(config))

    def close(self) -> None:
        self._executor.close()
