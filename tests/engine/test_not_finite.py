"""Logits that are not finite fail that request alone, and nothing of it is cached."""

import pytest

from mag.kernels.runtime.executor import Executor
from tests.support.engines import (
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
    words,
)

POISON = 7  # a token that no other prompt has


@pytest.fixture(autouse=True)
def poison(monkeypatch):
    """A step that reads `POISON` leaves NaN in its session's state and in its latest page."""
    run = Executor.run

    def spoiling(executor, rows, shape):
        run(executor, rows, shape)
        for row in rows:
            if POISON in row.tokens and spoiling.active:
                length = int(executor.tables.sessions[row.slot, 0])
                page = int(executor.tables.pages[row.slot, length // 64])
                executor.pages.view(page).fill_(0xFF)
                executor.states.view(row.slot).fill_(0xFF)

    spoiling.active = True
    monkeypatch.setattr(Executor, "run", spoiling)
    return spoiling


def assert_failed(reply):
    assert reply.finished.reason == "error" and "not finite" in reply.finished.error


def test_the_request_fails_alone_and_leaves_nothing_behind(serve, family, poison):
    engine, opening = serve(family), words(256)
    assert ask(engine, opening + words(20, 1), resume_points=(256,)).finished.reason == "length"
    bad = [*opening, POISON, *words(700, 2)]
    failed, other = send_together(engine, [bad, words(100, 3)], 40, logprobs=5)
    assert_failed(failed)
    assert len(other.tokens) == 40
    assert_pages_add_up(engine)

    poison.active = False
    engine.stop()  # which saves all that is cached
    assert assert_as_cold(serve(family), bad).cached == 256


def test_a_prefix_that_was_spoilt_unseen_goes_from_every_tier(serve, family, poison):
    engine, bad = serve(family), [POISON, *words(700)]
    engine.load()
    engine.prewarm(request(engine, bad))  # it samples nothing, so nothing shows
    settle(engine)
    engine.stop()

    poison.active, engine = False, serve(family)
    assert_failed(ask(engine, [*bad, 40]))
    assert not inside(engine, lambda: runner_of(engine).cache.tree.nodes)
    engine.stop()
    assert assert_as_cold(serve(family), [*bad, 40]).cached == 0


def test_a_sibling_that_runs_on_a_withdrawn_prefix_goes_on(serve, family):
    engine, opening, failed = serve(family), words(256), []

    def send_bad(_):
        failed.append(send(engine, [*opening, POISON, *words(700, 2)]))

    fields = {"on_events": once_sampled(1, send_bad), "resume_points": (256,)}
    assert len(ask(engine, opening + words(20, 1), 400, **fields).tokens) == 400
    assert_failed(failed[0])
    assert failed[0].cached == 256
    settle(engine)
    assert_pages_add_up(engine)
    assert not inside(engine, lambda: runner_of(engine).cache.tree.nodes)
