"""A reply does not depend on who shares its steps."""

from functools import partial

import pytest

from mag.engine import SamplingOptions
from mag.engine.execution.runner import ModelRunner
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.ir.control import MIXED_CHUNKS
from mag.kernels.ir.mixed import MixedShape
from mag.kernels.ir.reference import gumbel_noise
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Fence
from tests.engine.speculative.test_exactness import foretell
from tests.support.engines import (
    Script,
    ask,
    assert_pages_add_up,
    assert_same_logits,
    inside,
    loaded_of,
    once_sampled,
    runner_of,
    send,
    settle,
    until,
    words,
)

TEMPERATURE, PENALTY = 0.8, 0.5
OPENING = words(200)
FORKS = [OPENING + words(n, seed=n) for n in (9, 300, 41, 20, 130, 5)]


def bonus(i, reply):
    """Of `seeded` replies, for each token: its noise and its penalty, in units of a logit."""
    added = TEMPERATURE * gumbel_noise(i, len(FORKS[i]) + len(reply), 1024)
    added[list(set(reply))] -= PENALTY
    return added


def test_that_bonus_explains_each_sample(serve):
    reply = seeded(serve(), 0).wait()
    for at, token in enumerate(reply.sampled):
        added, allowed = bonus(0, reply.tokens[:at]), token.alternatives
        assert token.logprob + added[token.id] >= max(s + added[t] for t, s in allowed) - 1e-4


def seeded(engine, i, **fields):
    sampling = SamplingOptions(TEMPERATURE, 20, 1.0, 0.0, presence_penalty=PENALTY, seed=i)
    script = Script(words(30, seed=i)) if i == 2 else None
    return send(engine, FORKS[i], 40, sampling, logprobs=5, constraint=script, **fields)


@pytest.mark.parametrize("drafting", [False, True])
def test_seeded_replies_are_the_same_alone_and_in_a_crowd(serve, family, device, eager, drafting):
    """Forks join in twos and threes, while one is cancelled and another preempted."""
    engine = serve(family, device, sessions=8)
    alone = [seeded(engine, i, reuse_prefix=False).wait() for i in range(len(FORKS))]
    ask(engine, [*OPENING, 40], 1)
    executor, runner, steps, crowd = loaded_of(engine).executor, runner_of(engine), [], {}
    if drafting:
        foretell(engine, {tuple(FORKS[i]): it.tokens for i, it in enumerate(alone)}, length=3)

    def watch():
        run, executor.backend.slow_builds = executor.run, False
        executor.run = lambda rows, shape: (steps.append((rows, shape)), run(rows, shape))
        runner.speculator.beside_prefill(False)
        runner.speculator.beside_prefill = lambda prefilling: None

    def join(*numbers, then=None):
        for i in numbers:
            crowd[i] = seeded(engine, i, on_events=then if i == numbers[0] else None)

    def disturb(_):
        crowd[4].handle.cancel()
        engine._core.post(runner.preempt)

    later = once_sampled(2, lambda _: join(3, 4, 5, then=once_sampled(4, disturb)))
    inside(engine, watch)
    inside(engine, lambda: join(0, then=once_sampled(3, lambda _: join(2, 1, then=later))))
    until(lambda: len(crowd) == len(FORKS))
    for i in (0, 1, 2, 3, 5):
        assert_same_logits(crowd[i].wait(), alone[i], partial(bonus, i))
    settle(engine)
    assert_pages_add_up(engine)

    mixed = [(rows, shape) for rows, shape in steps if isinstance(shape, MixedShape)]
    assert any(rows[1].tokens and rows[MIXED_CHUNKS:] for rows, _ in mixed)
    assert any(row.shared == 192 for rows, _ in steps for row in rows)
    assert any(shape.verify for _, shape in mixed) == drafting


def test_a_long_prompt_alone_starts_compiling_a_mixed_step(serve, monkeypatch):
    """Where builds are slow, so that the first agents to overlap need not take turns."""
    compiled, compile_step = [], Executor.compile
    monkeypatch.setattr(CpuBackend, "slow_builds", True)
    monkeypatch.setattr(Fence, "passed", lambda _: False)  # as a GPU's, while the host is ahead
    monkeypatch.setattr(ModelRunner, "prepare", lambda _: False)
    monkeypatch.setattr(
        Executor, "compile", lambda *given: compiled.append(given[1]) or compile_step(*given)
    )
    engine = serve("llama", "cpu")
    ask(engine, words(20), 2)
    assert not any(isinstance(shape, MixedShape) for shape in compiled)
    for seed in (1, 2):
        ask(engine, words(900, seed=seed), 2)
    assert sum(isinstance(shape, MixedShape) for shape in compiled) == 1
