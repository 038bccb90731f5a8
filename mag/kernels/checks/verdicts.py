"""Runs the cases on a backend, with the kernels that serve by default and with their rivals."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

import torch

from mag.errors import cause_of
from mag.kernels.checks.cases import CASES, harness_for, scripts
from mag.kernels.checks.limits import limit
from mag.kernels.ir import ops, reference
from mag.kernels.ir.control import NOTHING, Sampling
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops import Case
from mag.kernels.runtime.backend import Backend
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Config, Row

COUNT = len(CASES) + 1
_VOCABULARY = 3001


class Verdict(NamedTuple):
    """The outcome of one check."""

    name: str
    error: float | None  # relative RMS; for the sampler, the share of wrong samples
    fault: str = ""  # why it did not run
    rival: bool = False  # it would serve only after a check of its own
    limit: float = 0.0  # the largest error that passes

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.limit


def count(backend: Backend) -> int:
    return COUNT + len(backend.own_cases()) + len(_rivals(backend))


def verdicts(backend: Backend, only: Collection[str] = ()) -> Iterator[Verdict]:
    """Of every case or `only` some, and of the sampler."""
    every = {**CASES, **backend.own_cases()}
    cases = {name: case for name, case in every.items() if name in only or not only}
    if backend.slow_builds:
        _compile_ahead(backend, cases.values())
    for name, case in cases.items():
        yield _verdict(name, partial(_worst_error, backend, case), limit(backend, case))
    yield _verdict("sampler", partial(_wrong_samples, backend), 0.0)
    for name, (case, config) in ({} if only else _rivals(backend)).items():
        check = partial(_worst_error, backend, case, config)
        yield _verdict(name, check, limit(backend, case))._replace(rival=True)


def _verdict(name: str, check: Callable[[], float], most: float) -> Verdict:
    try:
        return Verdict(name, check(), limit=most)
    except Exception as error:  # whatever a driver or a compiler raises belongs in the report
        return Verdict(name, None, cause_of(error))


def _compile_ahead(backend: Backend, cases: Iterable[Case]) -> None:
    """One case has too few kernels to keep the compilers busy. Faults are met again in its turn."""
    for case in cases:
        for shape, counts in scripts(backend, case):
            with suppress(Exception), closing(harness_for(backend, case, shape, counts)) as harness:
                harness.compile(backend.candidates(case.op, shape, case.kv)[0])


def _rivals(backend: Backend) -> dict[str, tuple[Case, Config]]:
    return {
        f"{name} in {label}": (case, config)
        for name, case in CASES.items()
        for shape, _ in scripts(backend, case)
        for label, config in backend.rivals(case.op, shape, case.kv).items()
    }


def _worst_error(backend: Backend, case: Case, rival: Config | None = None) -> float:
    plan = {
        shape: counts
        for shape, counts in scripts(backend, case)
        if rival is None or rival in backend.candidates(case.op, shape, case.kv)
    }
    harnesses = {harness_for(backend, case, shape, counts): shape for shape, counts in plan.items()}
    try:
        configs = {
            harness: rival or backend.candidates(case.op, shape, case.kv)[0]
            for harness, shape in harnesses.items()
        }
        for harness, config in configs.items():
            harness.compile(config)
        return max(harness.error(config) for harness, config in configs.items())
    finally:
        for harness in harnesses:
            harness.close()


def _wrong_samples(backend: Backend) -> float:
    """In a plain step, and in one that verifies a right draft and then a wrong one."""
    graph = Graph((), ops.Value(_VOCABULARY, "float", True))
    logits = 3 * torch.randn(3, _VOCABULARY, generator=torch.Generator().manual_seed(0))
    wrong = []
    with closing(Executor(backend, graph, {}, kv="f16", context=64, slots=1)) as executor:
        for sampling in (Sampling(0), Sampling(seed=1), Sampling(1.5, 40, 0.9, 0.02, seed=2)):
            first, second = (reference.sample(logits[i], sampling, 1 + i) for i in range(2))
            steps = {
                Shape(1, 1): ([0], [first]),
                executor.shapes.verifying(1, 3): ([0, first, second ^ 1], [first, second, NOTHING]),
            }
            for shape, (tokens, expected) in steps.items():
                assert shape
                executor.tables.open(0, 0, sampling)
                executor.run([Row(0, tokens)], shape)
                executor.logits()[0, : len(tokens)].copy_(logits[: len(tokens)])
                wrong.append(executor.sample().result()[: len(expected)] != expected)
    return sum(wrong) / len(wrong)
