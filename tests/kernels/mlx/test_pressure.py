"""Short of memory on MLX, whose pools are arrays and which has no scratch."""

from functools import partial

import mlx.core as mx
import pytest

from mag.engine import PromptTooLongError
from mag.engine.commands import Release
from mag.kernels.backends.mlx.backend import MlxBackend
from mag.kernels.ir.control import PAGE_TOKENS
from tests.engine import test_pressure
from tests.engine.conftest import cramped, local_model, serve, store_folder  # noqa: F401
from tests.engine.test_pressure import held  # noqa: F401
from tests.support.engines import (
    ask,
    assert_as_cold,
    assert_pages_add_up,
    runner_of,
    send,
    settle,
    until,
    words,
)


@pytest.fixture
def tight(cramped):  # noqa: F811
    return partial(cramped, device="mlx")


@pytest.fixture
def engine(serve):  # noqa: F811
    engine = serve("llama", "mlx")
    ask(engine, words(400))
    return engine


def test_old_prefixes_make_way_for_new_ones(tight, held):  # noqa: F811
    test_pressure.test_old_prefixes_make_way_for_new_ones(tight, "llama", held)


def test_what_can_never_fit_is_refused_or_ended_with_the_figures(tight, caplog):
    engine = tight("llama", 100)
    engine.load()
    context = engine.model().context
    assert context >= 100 and "--memory allows" in caplog.text
    with pytest.raises(PromptTooLongError, match=f"4000 tokens > {context} maximum"):
        send(engine, words(4000))
    outgrown = ask(engine, words(context - 30), 3000)
    assert (outgrown.finished.reason, len(outgrown.tokens)) == ("length", 30)
    assert ask(engine, words(100, 1)).finished.reason == "length"
    assert_pages_add_up(engine)


def test_after_mlx_refuses_memory_the_next_request_works(engine, monkeypatch):
    zeros, runner = mx.zeros, runner_of(engine)

    def refuse_pools(shape, *arguments):
        if len(shape) == 3 and shape[0] % PAGE_TOKENS == 1:
            raise RuntimeError("[metal::malloc] Resource limit exceeded")
        return zeros(shape, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(mx, "zeros", refuse_pools)
        patch.setattr("mag.engine.scheduling.admission.PATIENCE", 0)
        assert "out of memory" in ask(engine, words(700, 1)).finished.error
    assert assert_as_cold(engine, words(400)).cached == 399
    with monkeypatch.context() as patch:  # to shrink takes new arrays too
        patch.setattr(mx, "zeros", refuse_pools)
        engine.command(Release())
        until(lambda: engine.snapshot.memory.evictable == 0)
    assert assert_as_cold(engine, words(400)).cached == 399 and runner_of(engine) is runner
    assert_pages_add_up(engine)


def test_memory_is_left_to_other_programs_and_taken_up_again(engine, monkeypatch):
    memory, budget = settle(engine).memory, runner_of(engine)._budget
    reach = memory.held - memory.evictable
    with monkeypatch.context() as patch:
        patch.setattr(MlxBackend, "free_bytes", lambda self: reach - budget.held)
        until(lambda: engine.snapshot.memory.evictable == 0)
        reply = send(engine, words(400), logprobs=5)
        until(lambda: engine.snapshot.sessions[-1].paused_for_memory)
    assert assert_as_cold(engine, words(400), warm=reply).cached == 399
