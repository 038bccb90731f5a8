"""What is cached follows from the tree, use and memory. Names only label."""

import pytest

from mag.engine.cache import state_snapshots
from tests.support.engines import (
    ask,
    assert_as_cold,
    assert_pages_add_up,
    request,
    runner_of,
    send_together,
    settle,
    words,
)

OPENING = words(300)
either_tier = pytest.mark.parametrize("ram", [0, 1 << 30])


def histories(count):
    return [[*OPENING, 128 + agent, *words(400, agent)] for agent in range(count)]


def turn(engine, history, seed, **fields):
    """Lengthens `history` by a reply and a tool's result. Gives the tokens that were prefilled."""
    reply = ask(engine, history, 4, session="shared", **fields)
    prefilled = len(history) - reply.cached
    history += reply.tokens + words(40, seed)
    return prefilled


@either_tier
def test_agents_with_one_name_and_one_opening_each_keep_their_tip_and_their_row(serve, ram):
    engine, agents = serve("qwen35", ram=ram, disk=0), histories(12)
    for history in agents:
        turn(engine, history, 0)
    for seed in range(1, 4):
        assert [turn(engine, history, seed) for history in agents] == [41] * 12
    assert [session.turn for session in settle(engine).sessions] == [4] * 12
    assert_as_cold(engine, agents[0])
    assert_pages_add_up(engine)


@either_tier
def test_a_busy_branch_does_not_push_out_an_idle_one(serve, ram):
    engine, (idle, busy) = serve("qwen35", ram=ram, disk=0), histories(2)
    turn(engine, idle, 0)
    for seed in range(16):
        turn(engine, busy, seed)
    assert turn(engine, idle, 1) == 41


@either_tier
def test_agents_that_replace_their_last_turn_keep_their_histories(serve, ram):
    engine, agents = serve("qwen35", ram=ram, disk=0), histories(10)
    send_together(engine, agents, 1, session="shared")[-1].wait()
    for seed in range(3):
        prompts = [[*history, 150 + seed, *words(70, seed)] for history in agents]
        replies = send_together(engine, prompts, 4, session="shared")
        assert [reply.cached for reply in replies] == [len(agents[0])] * 10
    assert len(settle(engine).sessions) == 10


def test_replies_that_never_come_back_wait_off_the_device_within_their_share(serve, monkeypatch):
    engine, history = serve("qwen35", ram=1 << 30, disk=0), words(100)
    engine.load()
    cache = runner_of(engine).cache
    share = 5.5 * cache.states.pool.item_bytes / (1 << 30)
    monkeypatch.setattr(state_snapshots, "_TWIGS_SHARE", share)
    for seed in range(16):  # as under a template that rewrites each reply
        header = len(history)
        cached = ask(engine, [*history, 1, 2], 30, resume_points=(header,)).cached
        assert cached == (header - 61 if seed else 0)
        history += [3, *words(60, seed)]
    in_ram = settle(engine).memory.ram_checkpoints / cache.states.pool.item_bytes
    assert cache.states.used == 2 and in_ram <= 5 + 8


def test_a_new_sibling_keeps_its_tip_where_old_replies_fill_their_share(serve, monkeypatch):
    engine, (old, *siblings) = serve("qwen35", ram=1 << 30, disk=0), histories(4)
    engine.load()
    share = 4.5 * runner_of(engine).cache.states.pool.item_bytes / (1 << 30)
    monkeypatch.setattr(state_snapshots, "_TWIGS_SHARE", share)
    for seed in range(8):
        ask(engine, [*old, 150 + seed, 1], 2, resume_points=(len(old),))
    for history in siblings:
        ask(engine, history, 1)
    for history in siblings:
        assert ask(engine, [*history, 7, 8], 1).cached == len(history)


def test_a_sub_agent_gets_its_own_row_and_leaves_its_parents_prewarm_alone(serve, monkeypatch):
    engine, (parent, child) = serve("qwen35"), histories(2)
    fields = {"session": "shared", "message_starts": (0, 300, 690)}
    ask(engine, parent, 4, **fields)
    rewritten = [*parent[:690], 5, *words(300, 9)]
    engine.prewarm(request(engine, rewritten, **fields))
    ask(engine, child, 4, **fields)
    settle(engine)
    later = fields | {"message_starts": (0, 300, 690, 991, 1000)}
    assert ask(engine, rewritten + words(20), 4, **later).cached == len(rewritten)
    assert [session.turn for session in settle(engine).sessions] == [2, 1]
