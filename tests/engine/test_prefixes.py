"""A turn costs only its new tokens, and what comes from the cache equals what is computed."""

from dataclasses import replace

import pytest

from mag.engine import SamplingOptions
from mag.engine.commands import Pause, Resume
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.runtime.executor import Executor
from tests.support.engines import (
    Script,
    ask,
    assert_as_cold,
    assert_pages_add_up,
    end_of_turn,
    inside,
    once_sampled,
    request,
    runner_of,
    send,
    send_together,
    settle,
    until,
    words,
)


@pytest.fixture
def fed(monkeypatch):
    """The sizes of the prefill chunks that have run."""
    counts, run = [], Executor.run

    def counted(executor, rows, shape):
        counts.extend(len(row.tokens) for row in rows if row.tokens and row.tokens[0] >= 0)
        run(executor, rows, shape)

    monkeypatch.setattr(Executor, "run", counted)
    return counts


def test_each_turn_resumes_at_the_last_token_of_the_reply(serve, family, device):
    engine, history = serve(family, device), words(150)
    history += ask(engine, history, 20).tokens
    for turn in range(4):
        expected, history = len(history) - 1, history + words(37, turn)
        reply = assert_as_cold(engine, history, session="a")
        assert reply.cached == expected
        history += reply.tokens
    assert_pages_add_up(engine)


@pytest.mark.parametrize("length", [2, 64, 65, 200])
def test_the_same_prompt_feeds_only_its_last_token_again(serve, family, length):
    engine = serve(family)
    ask(engine, words(length))
    assert assert_as_cold(engine, words(length)).cached == length - 1


def test_attention_resumes_at_any_token_and_leaves_the_old_branch_whole(serve, device):
    engine, first = serve("llama", device), words(300)
    ask(engine, first)
    assert assert_as_cold(engine, [*first[:141], 1, *words(90, 1)]).cached == 141
    assert assert_as_cold(engine, first[:100]).cached == 99
    assert assert_as_cold(engine, first).cached == 299
    assert_pages_add_up(engine)


def test_a_hybrid_resumes_at_a_resume_point_and_then_at_the_branch(serve, device):
    engine, first = serve("qwen35", device), words(400)
    ask(engine, first, resume_points=(100, 350))
    assert assert_as_cold(engine, [*first[:380], 1, 2]).cached == 350
    assert assert_as_cold(engine, [*first[:230], 1, *words(50, 1)]).cached == 100
    assert assert_as_cold(engine, [*first[:230], 2, *words(50, 2)]).cached == 230
    assert assert_as_cold(engine, first[:90]).cached == 0
    assert_pages_add_up(engine)


def test_steps_queued_past_a_stop_token_leave_its_snapshot_alone(serve, family, device):
    engine, prompt = serve(family, device), words(60)
    stop_soon = SamplingOptions(1, top_k=0, top_p=1, logit_bias={end_of_turn(engine): 7})
    replies = (ask(engine, prompt, 200, replace(stop_soon, seed=seed)) for seed in range(50))
    reply = next(r for r in replies if r.finished.reason == "stop" and len(r.tokens) > 4)
    history = prompt + reply.tokens
    assert assert_as_cold(engine, history + words(5)).cached == len(history) - 1


@pytest.mark.parametrize("ending", ["stop_string", "cancelled"])
def test_what_ran_past_the_host_s_stop_reaches_no_snapshot(serve, family, ending):
    engine, prompt = serve(family), words(60)
    letters = SamplingOptions(0, frequency_penalty=9, logit_bias=dict.fromkeys(range(97, 123), 50))
    whole = ask(engine, prompt, 20, letters, reuse_prefix=False)
    if ending == "stop_string":
        reply = ask(engine, prompt, 20, letters, stop_strings=(whole.text[4:7],))
    else:
        reply = ask(
            engine, prompt, 20, letters, on_events=once_sampled(7, lambda r: r.handle.cancel())
        )
    assert reply.finished.reason == ending
    cached = assert_as_cold(engine, prompt + whole.tokens).cached
    assert cached == (59 if family == "qwen35" else 59 + len(reply.tokens))


def test_requests_that_arrive_together_compute_their_opening_once(serve, family, device, fed):
    engine, opening = serve(family, device), words(700)
    prompts = [[*opening, i, *words(99, i)] for i in range(4)]
    replies = send_together(engine, prompts, logprobs=5)
    assert [reply.cached for reply in replies] == [0, 700, 700, 700]
    assert sum(fed) == 700 + 4 * 100
    sessions = settle(engine).sessions
    assert len({session.shared_bytes for session in sessions}) == 1
    assert all(session.shared_bytes and session.own_bytes for session in sessions)
    assert runner_of(engine).cache.pages.used <= 700 // PAGE_TOKENS + 4 * 3
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_as_cold(engine, prompt, warm=reply)


def test_a_cancelled_prefill_is_kept_for_the_retry(serve, family, fed, monkeypatch):
    engine, prompt, run = serve(family), words(2000), Executor.run
    first = []

    def cancelling(executor, rows, shape):
        run(executor, rows, shape)
        if len(fed) == 3:
            first[0].handle.cancel()

    monkeypatch.setattr(Executor, "run", cancelling)
    inside(engine, lambda: first.append(send(engine, prompt)))
    assert first[0].finished.reason == "cancelled" and len(fed) == 3
    done = sum(fed)
    assert assert_as_cold(engine, prompt).cached == done


def test_a_prewarmed_prompt_is_cached_whole_and_shows_no_session(serve, family):
    engine = serve(family)
    engine.load()
    engine.prewarm(request(engine, words(500)))
    assert settle(engine).sessions == ()
    assert assert_as_cold(engine, words(500) + words(9, 1)).cached == 500


def test_a_prewarm_gives_way_to_a_request_and_then_goes_on(serve, family, fed, monkeypatch):
    engine, run, others = serve(family), Executor.run, []

    def interrupted(executor, rows, shape):
        run(executor, rows, shape)
        if len(fed) == 1 and not others:
            others.append(send(engine, words(7, 1), 1))

    monkeypatch.setattr(Executor, "run", interrupted)
    engine.load()
    engine.prewarm(request(engine, [1, *words(999)]))
    until(lambda: others)[0].wait()
    settle(engine)
    assert fed[1] in (6, 7) and sum(fed) == 1007
    assert assert_as_cold(engine, [1, *words(999), 2]).cached == 1000


def test_a_prewarm_loads_no_model(serve):
    engine = serve()
    engine.prewarm(request(engine, words(50)))
    assert settle(engine).models[0].state == "unloaded"


def test_without_reuse_nothing_is_taken_or_left(serve, family):
    engine = serve(family)
    ask(engine, words(200), reuse_prefix=False, resume_points=(50,))
    assert settle(engine).memory.evictable == 0
    ask(engine, words(200))
    assert ask(engine, words(200), reuse_prefix=False).cached == 0


def test_a_conversation_s_pages_stay_adjacent_beside_another_s(serve, family):
    engine, histories = serve(family), [[1, *words(100)], [2, *words(100)]]
    for turn in range(4):
        for history, reply in zip(histories, send_together(engine, histories, 70), strict=True):
            history += reply.tokens + words(50, turn)
    tree = runner_of(engine).cache.tree
    for leaf in (node for node in tree.nodes if not node.children):
        pages = list(dict.fromkeys(page for node in leaf.path() for page in node.kv.device))
        assert pages == list(range(pages[0], pages[0] + leaf.pages.stop))


def test_a_conversation_keeps_two_snapshots_on_the_device_and_a_few_in_ram(serve, device):
    engine, history = serve("qwen35", device, ram=1 << 30), words(100)
    for turn in range(8):
        points = (40, len(history) - 20)
        history += ask(engine, history, session="a", resume_points=points).tokens + words(60, turn)
    memory, cache = settle(engine).memory, runner_of(engine).cache
    assert cache.states.used == 2
    assert 4 <= memory.ram_checkpoints / cache.states.pool.item_bytes <= 7
    assert assert_as_cold(engine, [*history[:40], 1, 2]).cached == 40


def test_a_pause_changes_nothing_in_a_reply(serve, family):
    engine, prompt = serve(family, sessions=1), words(100)
    sampling = SamplingOptions(1, seed=3, frequency_penalty=0.5)
    expected = ask(engine, prompt, 40, sampling, reuse_prefix=False).tokens
    pause = once_sampled(9, lambda _: engine.command(Pause(engine.snapshot.sessions[-1].id)))
    reply = send(engine, prompt, 40, sampling, on_events=pause, constraint=Script([]))
    paused = until(lambda: [s for s in engine.snapshot.sessions if s.state == "paused"])[0]
    assert ask(engine, words(30, 1)).finished.reason == "length"  # it has left its slot
    assert not reply.ended
    engine.command(Resume(paused.id))
    assert reply.tokens == expected and reply.cached == 0
