"""Drafting's steps are made while the engine has nothing else to do."""

import pytest

from mag.engine import Engine, EngineOptions
from mag.errors import MagError
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.runtime.executor import Executor
from mag.library import LocalModel
from tests.support import drafters
from tests.support.engines import ask, inside, runner_of, send_together, settle, until, words


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(CpuBackend, "slow_builds", True)
    monkeypatch.setattr("mag.engine.idle_tasks._QUIET_SECONDS", 0)
    monkeypatch.setattr("mag.engine.speculative.shapes.BUILDS", float("inf"))


def verifying_steps(engine, sessions):
    executor = runner_of(engine).executor
    sizes = executor.backend.verify_buckets
    return [executor.built(executor.shapes.verifying(sessions, size)) for size in sizes]


def test_those_for_one_session_come_first_and_others_once_such_a_batch_has_run(serve, device):
    engine = serve("qwen35", device, draft="auto")
    with engine.tuning_held():
        want = ask(engine, words(40)).tokens
        settle(engine)
        assert not any(verifying_steps(engine, 1))
    until(lambda: all(verifying_steps(engine, 1)))
    assert not inside(engine, runner_of(engine).speculator.prepare)
    assert not any(verifying_steps(engine, 2))
    # On a busy machine, a short reply can end before the other's prefill gets its turn.
    assert send_together(engine, [words(40), words(30, 1)], 600)[0].tokens[: len(want)] == want
    until(lambda: all(verifying_steps(engine, 2)))


@pytest.mark.parametrize("slow_builds", [True, False])
def test_a_learned_drafter_s_are_among_them(tmp_path, monkeypatch, slow_builds):
    monkeypatch.setattr(CpuBackend, "slow_builds", slow_builds)
    with Engine(EngineOptions("cpu", tune=False, disk=0, sessions=2)) as engine:
        engine.add_model(LocalModel("target", drafters.mtp(tmp_path, "qwen35").gguf[0]))
        engine.load()
        executor = runner_of(engine).executor
        assert executor.graph.drafts
        until(
            lambda: all(
                executor.built(executor.shapes.drafting(1, d), d) for d in executor.graph.drafts
            )
        )


def test_none_is_made_with_drafts_off_or_with_memory_short(serve, cramped):
    for engine in (serve(draft="off"), cramped("llama", 256, draft="auto")):
        ask(engine, words(40))
        for _ in range(3):
            inside(engine, engine._core.idle_tasks.advance)
        assert not any(verifying_steps(engine, 1))


def test_one_that_does_not_compile_is_left_out_and_the_model_serves(serve, monkeypatch, caplog):
    compile = Executor.compile

    def failing(self, shape, draft=None):
        if shape.verify and shape.tokens == 16:
            raise MagError("too much shared memory")
        return compile(self, shape, draft)

    monkeypatch.setattr(Executor, "compile", failing)
    engine = serve(draft="auto")
    engine.load()
    until(lambda: verifying_steps(engine, 1) == [True, False])
    assert caplog.text.count("no drafts in steps of 1 x 16: too much shared memory") == 1
    assert ask(engine, words(40)).finished.reason == "length" and not settle(engine).error
