"""What the engine shows of itself."""

import json

import pytest

from mag.engine import InvalidRequestError, Snapshot, commands
from tests.support.engines import ask, once_sampled, send, send_together, settle, until, words


def test_turns_of_a_conversation_share_a_row_that_is_current_at_the_last_event(serve):
    engine, name = serve(), {"agent": "coder", "session": "s1"}
    history = words(100) + ask(engine, words(100), **name).tokens + words(12, 1)
    reply = ask(engine, history, **name)
    (session,) = engine.snapshot.sessions
    assert (session.agent, session.name, session.turn, session.state) == (
        "coder",
        "s1",
        2,
        "resting",
    )
    assert (session.context_tokens, session.cached_tokens, session.output_tokens) == (128, 107, 8)
    assert session.prefilled_tokens == session.prompt_tokens == 120
    assert session.output == reply.text and session.time_to_first_token > 0
    assert session.own_bytes > 0 == session.shared_bytes and session.diverged_token is None
    totals = engine.snapshot.totals
    assert (totals.requests, totals.prompt_tokens, totals.cached_tokens) == (2, 220, 107)


def test_a_missed_turn_says_at_which_message_it_diverged(serve):
    engine, name = serve(), {"session": "s", "message_starts": (0, 50, 120, 190)}
    ask(engine, words(200), **name)
    ask(engine, [*words(200)[:130], 1, *words(99, 1)], **name)
    _, branch = engine.snapshot.sessions
    assert (branch.diverged_token, branch.diverged_message) == (130, 2)
    longer = name | {"message_starts": (0, 50, 120, 190, 230, 290)}
    ask(
        engine, [*words(200)[:20], 2, *words(300, 2)], **longer
    )  # as with a time in its system text
    session, _ = engine.snapshot.sessions
    assert (session.turn, session.diverged_token, session.diverged_message) == (2, 20, 0)


def test_running_siblings_show_their_speed_and_their_shared_memory_once(serve, family):
    engine, seen = serve(family), []

    def look(reply):
        snapshot = engine.snapshot
        if [s.state for s in snapshot.sessions if s.tokens_per_second > 0] == ["decode"] * 2:
            seen.append(snapshot)
            reply.handle.cancel()
        elif len(reply.sampled) > 5:
            engine._core.wake()

    prompts = [[*words(640), i] for i in range(2)]
    for reply in send_together(engine, prompts, 3000, session="same", on_events=look):
        reply.wait()
    (one, two), memory = seen[0].sessions, seen[0].memory
    assert one.shared_bytes == two.shared_bytes >= memory.shared > 0
    assert seen[0].tokens_per_second == one.tokens_per_second + two.tokens_per_second
    kinds = memory.weights, memory.own, memory.shared, memory.evictable, memory.scratch
    assert min(kinds) >= 0 and sum(kinds) + memory.overhead == memory.held <= memory.limit
    assert Snapshot.from_json(json.loads(json.dumps(seen[0].to_json()))) == seen[0]
    resting = settle(engine)
    assert (resting.memory.own, resting.memory.shared, resting.tokens_per_second) == (0, 0, 0)


def test_a_command_cancels_a_session_and_a_pause_holds_its_next_turn(serve):
    engine = serve()
    cancel = once_sampled(3, lambda _: engine.command(commands.Cancel("1")))
    assert ask(engine, [1], 4000, session="s", on_events=cancel).finished.reason == "cancelled"
    engine.command(commands.Pause("1"))
    reply = send(engine, [1, 2], session="s")
    until(lambda: engine.snapshot.sessions[0].turn == 2)
    assert settle(engine).sessions[0].state == "paused" and not reply.events
    engine.command(commands.Resume("1"))
    assert reply.finished.reason == "length"


def test_commands_survive_json_and_bad_ones_are_named():
    for command in (commands.Load("m"), commands.Tune("redo", None, 5.0), commands.Release()):
        data = json.loads(json.dumps(commands.command_to_json(command)))
        assert commands.command_from_json(data) == command
    for data, cause in (({"kind": "pause"}, "session"), ({"kind": "x"}, "kind"), ([], "object")):
        with pytest.raises(InvalidRequestError, match=cause):
            commands.command_from_json(data)
