"""Two replicas as one engine."""

import logging

import psutil
import pytest

from mag.engine import (
    EngineStoppedError,
    InvalidRequestError,
    PromptTooLongError,
    QueueFullError,
    Started,
)
from mag.engine.commands import Cancel, Limit, Pause, Release, Resume, Unload
from mag.engine.person import Person
from mag.library import LocalModel
from mag.settings.models import ModelTable
from mag.system.sharing import SHARED_MEMORY
from tests.support.adapters import tiny_adapter
from tests.support.engines import Script, ask, send, until, words
from tests.support.models import tiny_model
from tests.support.replicas import children, only_on, replicated

ENDLESS = 60_000  # tokens, which no test waits for


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """A hybrid, so that state snapshots must move too."""
    folder = tmp_path_factory.mktemp("replicas")
    with replicated(store=folder / "store") as engine:
        engine.add_model(LocalModel("m", tiny_model(folder, "qwen35", context=65536)))
        yield engine


@pytest.fixture(autouse=True)
def two_are_ready(request):
    if "engine" in request.fixturenames:
        engine = request.getfixturevalue("engine")
        engine.load()
        until(lambda: children(engine))


def row(engine, session):
    """The latest of that name."""
    return until(lambda: [s for s in engine.snapshot.sessions if s.name == session])[-1]


def speaking(engine, prompt, **fields):
    reply = send(engine, prompt, ENDLESS, **fields)
    until(lambda: reply.sampled)
    return reply


def end(*replies):
    for reply in replies:
        reply.handle.cancel()
    assert {reply.finished.reason for reply in replies} == {"cancelled"}


def test_requests_at_once_spread_and_the_status_shows_both_replicas(engine):
    replies = [speaking(engine, words(80, 10 + i), session=f"spread {i}") for i in range(2)]
    assert {row(engine, f"spread {i}").device for i in range(2)} == {"cpu", "cpu#2"}
    assert [device.name for device in engine.snapshot.devices] == ["cpu", "cpu#2"]
    end(*replies)


def test_a_conversation_with_no_name_stays_with_its_replica(engine):
    prompt = words(300, 20)
    with only_on(engine, 1) as child:
        first = ask(engine, prompt)
    before = child.snapshot.totals.requests
    second = ask(engine, prompt + first.tokens + words(40, 21))
    assert second.cached >= 300 and child.snapshot.totals.requests == before + 1


@pytest.mark.parametrize(("here", "there"), [(0, 1), (1, 0)])
def test_a_conversation_that_moves_takes_its_prefix_along(engine, here, there):
    prompt = words(700, 30 + here)
    with only_on(engine, here):
        prompt += ask(engine, prompt).tokens + words(130, 32)
        cold = ask(engine, prompt, reuse_prefix=False)
    with only_on(engine, there):
        moved = ask(engine, prompt)
    assert moved.cached >= 700 and moved.tokens == cold.tokens
    with only_on(engine, here):
        back = ask(engine, prompt + moved.tokens + words(200, 33))
        assert back.cached >= 830


def test_no_prefix_of_one_person_moves_to_another(engine):
    prompt = words(500, 40)
    with only_on(engine, 0):
        ask(engine, prompt, cache_salt="ann")
    with only_on(engine, 1):
        assert ask(engine, prompt, cache_salt="ann").cached == 499
        assert ask(engine, prompt, cache_salt="bob").cached == 0


def test_a_wrong_request_is_refused_at_once(engine):
    with only_on(engine, 1):
        with pytest.raises(PromptTooLongError):
            send(engine, words(65536))
        with pytest.raises(InvalidRequestError, match="max_tokens"):
            send(engine, words(5), 0)


def test_a_constraint_that_cannot_be_rebuilt_runs_in_this_process(engine):
    with only_on(engine, 0):
        busy = speaking(engine, words(10, 45))
    assert ask(engine, words(10), 3, constraint=Script([65, 66, 67])).text == "ABC"
    end(busy)


def test_a_persons_limits_hold_over_all_replicas(engine):
    ann = Person("ann", "1", max_requests=2)
    replies = [speaking(engine, words(9, i), person=ann) for i in range(2)]
    with pytest.raises(QueueFullError, match="2 at once"):
        send(engine, words(9), person=ann)
    end(*replies)
    assert ask(engine, words(9), person=ann).finished.reason == "length"

    bob = Person("bob", "2", max_running=1)
    running = speaking(engine, words(9), person=bob, session="bob 1")
    waiting = send(engine, words(9, 1), person=bob, session="bob 2")
    assert (row(engine, "bob 2").state, waiting.events) == ("queued", [])
    assert row(engine, "bob 2").device == row(engine, "bob 1").device
    end(running)
    assert waiting.finished.reason == "length"


def test_a_paused_session_stays_paused_in_its_next_turn(engine):
    prompt = words(20, 50)
    with only_on(engine, 1):
        reply = speaking(engine, prompt, session="held")
    id = row(engine, "held").id
    engine.command(Cancel(id))
    assert reply.finished.reason == "cancelled"
    engine.command(Pause(id))
    until(lambda: row(engine, "held").state == "paused")
    later = send(engine, prompt + words(5), session="held")
    until(lambda: row(engine, "held").turn == 2)
    assert (row(engine, "held").id, later.events) == (id, [])
    engine.command(Resume(id))
    assert later.finished.reason == "length"
    for unknown in ("99/1", f"{id}9", "/"):
        with pytest.raises(InvalidRequestError, match="there is no session"):
            engine.command(Pause(unknown))


def test_limits_reach_every_replica_or_the_one_that_is_named(engine):
    def compute():
        return [device.limits.compute for device in engine.snapshot.devices]

    engine.command(Limit(compute=90))
    until(lambda: compute() == [90, 90])
    engine.command(Limit(compute=70, device="cpu#2"))
    until(lambda: compute() == [90, 70])
    with pytest.raises(InvalidRequestError, match="too low"):
        engine.command(Limit(memory="1MiB", device="cpu#2"))
    engine.command(Limit(compute="off", device="cpu#2"))
    engine.command(Limit(compute="off"))
    until(lambda: compute() == [100, 100])


def test_a_prefix_that_was_released_to_disk_serves_another_replica(engine):
    prompt = words(400, 60)
    with only_on(engine, 1) as child:
        ask(engine, prompt)
    engine.command(Release())
    until(lambda: child.snapshot.memory.evictable == 0)
    with only_on(engine, 0):
        assert ask(engine, prompt).cached == 399


def test_records_of_a_child_reach_this_process(engine):
    records = []
    engine.accounting.observers.append(records.append)
    with only_on(engine, 1):
        ask(engine, words(12), agent="counted", person=Person("ann", "1"))
    (record,) = until(lambda: [r for r in records if r.agent == "counted"])
    engine.accounting.observers.remove(records.append)
    assert (record.person, record.prompt_tokens, record.output_tokens) == ("ann", 12, 8)


def test_a_killed_replica_fails_or_passes_on_its_requests_and_comes_back(engine, caplog):
    prompts = [words(50, 70 + i) for i in range(3)]
    wanted = [ask(engine, prompt, reuse_prefix=False).tokens for prompt in prompts]
    with only_on(engine, 0):
        bystander = speaking(engine, prompts[0])
    with only_on(engine, 1) as child:
        begun = speaking(engine, prompts[1])
        psutil.Process(child.pid).suspend()
        unheard = send(engine, prompts[2])
    before = engine.snapshot.totals
    with caplog.at_level(logging.WARNING):
        psutil.Process(child.pid).kill()
        assert isinstance(begun.finished.refusal, EngineStoppedError)
        assert begun.finished.error == "the replica on cpu#2 has stopped: try again"
        assert begun.tokens == (wanted[1] + begun.tokens[8:])[: len(begun.tokens)]
        assert (unheard.finished.reason, unheard.tokens) == ("length", wanted[2])
        assert sum(isinstance(event, Started) for event in unheard.events) == 1
        assert not bystander.ended
        end(bystander)
        (again,) = until(lambda: children(engine))
    assert again.pid != child.pid and "the replica on cpu#2 has failed" in caplog.text
    after = engine.snapshot.totals
    assert (after.requests, after.errors) == (before.requests + 3, before.errors + 1)
    with only_on(engine, 1):
        assert ask(engine, prompts[0]).tokens == wanted[0]


def test_an_unload_lets_replies_end_and_their_prefixes_outlive_the_replica(engine):
    prompt = words(400, 80)
    with only_on(engine, 1) as child:
        reply = send(engine, prompt, 200)
    engine.command(Unload())
    assert reply.finished.reason == "length"
    until(lambda: engine.snapshot.model("m").state == "unloaded" and child.exited.is_set())
    assert not engine._dispatcher.children
    assert ask(engine, prompt + reply.tokens).cached >= 400


@pytest.mark.skipif(SHARED_MEMORY is None, reason="needs a folder in RAM")
def test_with_no_disk_tier_an_adapters_prefix_moves_through_memory(tmp_path):
    base, prompt = tiny_model(tmp_path, "llama", "hf"), words(600)
    tables = (
        ModelTable("base", str(base), leader="base"),
        ModelTable("tuned", str(base), tiny_adapter(base, tmp_path / "a"), leader="base"),
    )
    with replicated(disk=0, store=tmp_path / "store", models=tables) as engine:
        engine.add_model(engine.locate("base"), "base")
        engine.load()
        with only_on(engine, 0):
            first = ask(engine, prompt, model="tuned")
        with only_on(engine, 1) as child:
            moved, plain = ask(engine, prompt, model="tuned"), ask(engine, prompt, model="base")
        assert (moved.cached, moved.tokens) == (599, first.tokens)
        assert plain.cached == 0 and plain.tokens != first.tokens
        assert any(engine.handover.iterdir())
    assert not (engine.handover.exists() or (tmp_path / "store").exists())
    assert not psutil.pid_exists(child.pid)
