"""Short of memory: drop cached prefixes, then pause a session, and refuse only what cannot fit."""

import math
from itertools import islice

import pytest

from mag.engine import PromptTooLongError, idle_tasks
from mag.engine.cache.allocator import Allocator
from mag.engine.governor.limits import LimitTable
from mag.engine.lifecycle.loaded_model import LoadedModel
from mag.errors import MagError, OutOfMemoryError
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.memory.pool import HostArena
from mag.kernels.runtime.executor import Executor
from tests.support.engines import (
    Reply,
    ask,
    assert_as_cold,
    assert_pages_add_up,
    inside,
    once_sampled,
    request,
    runner_of,
    send,
    send_together,
    settle,
    state_of,
    until,
    words,
)


@pytest.fixture
def held(monkeypatch):
    """`held(engine)` gives a list of what that engine holds at each step from then on."""

    def watch(engine):
        figures, run = [], Executor.run

        def noted(executor, rows, shape):
            figures.append(engine._core.manager.loader.budget.held)
            run(executor, rows, shape)

        monkeypatch.setattr(Executor, "run", noted)
        return figures

    return watch


def test_old_prefixes_make_way_for_new_ones(cramped, family, held):
    engine = cramped(family, 3000)
    figures = held(engine)
    for seed in range(6):
        assert ask(engine, [seed, *words(1500)]).finished.reason == "length"
    assert assert_as_cold(engine, [0, *words(1500)]).cached == 1500
    assert max(figures) <= engine.options.memory
    assert_pages_add_up(engine)


@pytest.mark.parametrize("disk", [0, 1 << 30])
def test_sessions_that_outgrow_memory_take_turns(cramped, family, held, disk):
    engine, paused = cramped(family, 1800, disk=disk), set()
    figures, prompts = held(engine), [[seed, *words(50)] for seed in range(3)]

    def look(_):
        paused.update(s.id for s in engine.snapshot.sessions if s.state == "paused")

    replies = send_together(engine, prompts, 1300, logprobs=5, on_events=look)
    assert [len(reply.tokens) for reply in replies] == [1300] * 3
    assert paused and max(figures) <= engine.options.memory
    last = replies[-1]
    cold = ask(engine, prompts[-1] + last.tokens[:-1], 1, logprobs=5, reuse_prefix=False)
    assert cold.sampled[0].logprob == pytest.approx(last.sampled[-1].logprob, abs=0.1)
    assert_pages_add_up(engine)


def test_a_lowered_cap_pauses_as_many_sessions_as_it_must_at_once(serve):
    engine, seen = serve(), []

    def lower(_):
        core, cache = engine._core, runner_of(engine).cache
        budget = core.manager.loader.budget
        cap = budget.fixed + cache.bytes_for(20, 1) + 2 * HostArena.granule
        assert cap < budget.fixed + cache.bytes_for(2 * 19, 2)
        seen.append(len(runner_of(engine).running))
        core.manager.cap_memory(LimitTable({"memory": cap}))
        core.idle_tasks._measured = 0
        core.idle_tasks.advance()
        seen.extend([len(runner_of(engine).running), budget.held <= cap])

    prompts = [[seed, *words(1200)] for seed in range(4)]
    replies = [Reply(), Reply(), Reply(), Reply(once_sampled(2, lower))]
    engine.submit_together(
        [(request(engine, p, 40), reply) for p, reply in zip(prompts, replies, strict=True)]
    )
    assert [len(reply.tokens) for reply in replies] == [40] * 4 and seen == [4, 1, True]


def test_a_lowered_cap_is_kept_where_two_models_have_a_session_each(serve, local_model):
    engine, seen = serve(), []
    other = engine.add_model(local_model("llama", 1), default=False).id
    engine.load()
    engine.load(other)

    def lower(_):
        core, cache = engine._core, runner_of(engine).cache
        budget = core.manager.loader.budget
        cap = budget.fixed + cache.bytes_for(24, 1) + 3 * HostArena.granule
        seen.append([len(each.cache.leases) for each in budget.tenants])
        core.manager.cap_memory(LimitTable({"memory": cap}))
        core.idle_tasks._measured = 0
        core.idle_tasks.advance()
        seen.append(budget.held <= cap)

    replies = [Reply(), Reply(once_sampled(2, lower))]
    requests = [request(engine, words(1200), 40, model=model) for model in (None, other)]
    engine.submit_together(list(zip(requests, replies, strict=True)))
    assert [len(reply.tokens) for reply in replies] == [40] * 2 and seen == [[1, 1], True]


def test_scratch_that_a_new_step_adds_is_made_up_for_before_the_next(serve, held, monkeypatch):
    engine, added = serve(memory=64 << 20), []
    monkeypatch.setattr(idle_tasks, "_MEASURE_SECONDS", math.inf)
    scratch = LoadedModel.scratch_bytes.fget
    monkeypatch.setattr(LoadedModel, "scratch_bytes", property(lambda m: scratch(m) + sum(added)))
    figures, run = held(engine), Executor.run

    def run_and_grow(executor, rows, shape):
        run(executor, rows, shape)
        if len(rows) == 4 and shape.tokens == 1 and not added:
            added.append(engine._core.manager.loader.budget.unused + 1)

    monkeypatch.setattr(Executor, "run", run_and_grow)
    replies = send_together(engine, [[seed, *words(300)] for seed in range(4)], 200)
    assert [len(reply.tokens) for reply in replies] == [200] * 4
    assert added and max(figures) <= 64 << 20


def test_idle_models_that_no_longer_fit_together_lose_the_least_used(serve, local_model):
    engine = serve()
    other = engine.add_model(local_model("llama", 1), default=False).id
    engine.load(other)
    engine.load()
    manager = engine._core.manager
    cap = manager.loader.budget.fixed - 1  # as a cap may be that was set while one loaded
    inside(engine, lambda: manager.cap_memory(LimitTable({"memory": cap})))
    until(lambda: engine.snapshot.model(other).state == "unloaded")
    assert state_of(engine) == "ready" and settle(engine).memory.held <= cap


def test_prompts_that_fit_only_one_at_a_time_wait_their_turn(cramped, family):
    engine = cramped(family, 2000)
    replies = send_together(engine, [[seed, *words(1900)] for seed in range(3)])
    assert [reply.finished.reason for reply in replies] == ["length"] * 3


def test_a_prefix_in_scattered_pages_is_gathered_rather_than_refused(cramped, monkeypatch):
    engine, apart = cramped("llama", 1500), iter(range(0, 10_000, 100))
    with monkeypatch.context() as patch:
        patch.setattr(Allocator, "choose_run", lambda _, n, after=None: list(islice(apart, n)))
        assert ask(engine, words(64 * 4), 1).finished.reason == "length"
    assert assert_as_cold(engine, words(64 * 4) + words(1200, 1)).cached == 64 * 4


def test_what_can_never_fit_is_refused_with_the_figures(cramped, family, caplog):
    engine = cramped(family, 500)
    refused = ask(engine, words(4000))  # only the load shows how little room there is
    assert refused.events == [refused.finished] and refused.finished.reason == "error"
    context = engine.model().context
    assert 500 <= context < 4000 and "--memory allows" in caplog.text
    assert (refused.finished.refusal.tokens, refused.finished.refusal.limit) == (4000, context)
    with pytest.raises(PromptTooLongError, match=f"4000 tokens > {context} maximum"):
        send(engine, words(4000))
    outgrown = ask(engine, words(400), 3600)
    assert (outgrown.finished.reason, len(outgrown.tokens)) == ("length", context - 400)
    assert ask(engine, words(400, 1)).finished.reason == "length"
    assert_pages_add_up(engine)


@pytest.mark.parametrize("memory", [1000, 400_000])
def test_a_model_that_does_not_fit_is_refused_with_the_figures(serve, memory):
    engine = serve(memory=memory)
    with pytest.raises(MagError, match=r"llama-0 needs .* --memory allows"):
        engine.load()
    assert "--memory allows" in ask(engine, words(5)).finished.error
    assert settle(engine).memory.held == 0


def test_after_the_device_refuses_memory_the_next_request_works(serve, family, monkeypatch):
    engine = serve(family)
    ask(engine, words(100))

    def refuse(arena, index):
        raise OutOfMemoryError("refused")

    with monkeypatch.context() as patch:
        patch.setattr(HostArena, "back", refuse)
        patch.setattr("mag.engine.scheduling.admission.PATIENCE", 0)
        assert "out of memory" in ask(engine, words(3000, 1)).finished.error
    assert assert_as_cold(engine, words(3000, 1)).finished.reason == "length"
    assert_pages_add_up(engine)


def test_memory_is_left_to_other_programs_and_taken_up_again(serve, family, monkeypatch):
    engine = serve(family)
    ask(engine, words(3000))
    memory, budget = settle(engine).memory, runner_of(engine)._budget
    reach = memory.held - memory.evictable  # all that the others leave: the model itself
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "free_bytes", lambda self: reach - budget.held)
        until(lambda: engine.snapshot.memory.evictable == 0)
        reply = send(engine, words(3000), logprobs=5)
        until(lambda: engine.snapshot.sessions[-1].paused_for_memory)
    assert assert_as_cold(engine, words(3000), warm=reply).cached == 2999


def test_a_session_is_paused_when_another_program_takes_its_memory(serve, monkeypatch):
    engine, states = serve(), set()
    engine.load()
    budget = runner_of(engine)._budget

    def squeeze(_):
        reach = budget.held + 70_000
        monkeypatch.setattr(CpuBackend, "free_bytes", lambda self: reach - budget.held)
        engine._core.idle_tasks._measured = 0

    def look(reply):
        squeeze_once(reply)
        states.update((s.state, s.paused_for_memory) for s in engine.snapshot.sessions)

    squeeze_once = once_sampled(5, squeeze)
    replies = send_together(engine, [[1, *words(2000)], [2, *words(2000)]], 300, on_events=look)
    assert [len(reply.tokens) for reply in replies] == [300, 300]
    assert ("paused", True) in states
