"""A `Harness` for a whole step, whose candidates are sets of fusions."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch

from mag.kernels.ir.control import PAGE_TOKENS, Sampling
from mag.kernels.ir.graph import Shape
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Config, Probe, Program, Row


def chosen_fusions(config: Config) -> frozenset[str]:
    return frozenset(name for name, wanted in config.items() if wanted)


class StepHarness:
    """The first candidate's ops have each met the reference, so it is the others' reference."""

    def __init__(self, model: Executor, shape: Shape, depth: int) -> None:
        self._shape = shape
        self._executor = executor = Executor(
            model.backend,
            model.graph,
            model.runtime.weights,
            kv=model.kv,
            context=depth + shape.tokens,
            slots=shape.sessions,
        )
        self.configs = executor.runtime.configs  # of its kernels
        self.configs.update(model.runtime.configs)
        self._pages_each = -(-executor.context // PAGE_TOKENS)
        executor.pages.hold(range(shape.sessions * self._pages_each))
        executor.states.hold(range(shape.sessions))
        self._expected: torch.Tensor | None = None

    def expect(self, counts: Sequence[Sequence[int]]) -> None:
        self._expected = None

    def compile(self, config: Config) -> list[Future[Any]]:
        return self._probe(config).compile()

    def error(self, config: Config) -> float:
        got = self._probe(config).run(self._open(0), {})[self._executor.graph.logits].clone()
        self._expected = got if self._expected is None else self._expected
        errors = (got - self._expected).norm(dim=-1) / self._expected.norm(dim=-1)
        return float(errors.nan_to_num(torch.inf).max())

    def timed(self, config: Config, depth: int) -> Program:
        return self._probe(config).timed(self._open(depth), {})

    def close(self) -> None:
        self._executor.close()

    def _probe(self, config: Config) -> Probe:
        executor = self._executor
        steps = executor.ops.of(self._shape, chosen_fusions(config))
        return executor.runtime.probe(steps, self._shape, [], [executor.graph.logits])

    def _open(self, depth: int) -> list[Row]:
        executor, sessions, each = self._executor, self._shape.sessions, self._pages_each
        executor.pages.fill_with_noise(sessions * each)
        executor.states.fill_with_noise(sessions)
        for slot in range(sessions):
            executor.tables.open(slot, depth, Sampling())
            executor.tables.map_pages(slot, 0, range(slot * each, (slot + 1) * each))
        size, random = (sessions, self._shape.tokens), torch.Generator().manual_seed(0)
        tokens = torch.randint(executor.graph.vocabulary, size, generator=random).tolist()
        return [Row(slot, row, False) for slot, row in enumerate(tokens)]
