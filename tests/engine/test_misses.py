"""Why the cache missed, from the tokens' side. tests/server/test_misses.py has the messages'."""

import math

import pytest

from mag.engine import commands
from mag.engine.person import Person
from mag.engine.reporting import misses
from tests.support.engines import ask, inside, runner_of, settle, state_of, until, words

PROMPT = words(300)
CHANGED = [*PROMPT[:41], 1, *PROMPT[42:]]


def miss(engine, prompt, **fields):
    ask(engine, prompt, **fields)
    return max(engine.snapshot.sessions, key=lambda session: session.since).cache_miss


def evict_all(engine):
    settle(engine)
    inside(engine, lambda: runner_of(engine).cache.evictor.evict_unused_since(math.inf))
    settle(engine)


def unload(engine):
    engine.command(commands.Unload())
    until(lambda: state_of(engine) == "unloaded")


def test_a_turn_that_goes_on_or_is_sent_again_has_no_miss(serve, family):
    engine = serve(family)
    reply = ask(engine, PROMPT)
    assert miss(engine, PROMPT) == ""
    assert miss(engine, PROMPT + reply.tokens + words(200, 1)) == ""


def test_a_change_is_found_under_another_session_name_and_within_the_first_page(serve):
    engine = serve()
    ask(engine, PROMPT, session="one")
    assert miss(engine, CHANGED, session="two") == "differs at token 41"


def test_a_hybrid_says_that_it_has_no_snapshot_where_the_prompt_changed(serve):
    engine = serve("qwen35")
    ask(engine, PROMPT)
    changed = [*PROMPT[:250], 1, *PROMPT[251:]]
    assert miss(engine, changed) == "differs at token 250; no state snapshot at token 250"


@pytest.mark.parametrize(
    "other", [{"cache_salt": "x"}, {"person": Person("bo", "key 1")}, {"agent": "other"}], ids=str
)
def test_nothing_is_said_of_another_sender_s_prompts(serve, other):
    engine = serve()
    ask(engine, PROMPT)
    assert miss(engine, CHANGED, **other) == "no earlier turn of it is known"
    assert engine.snapshot.sessions[-1].diverged_token is None


def test_a_prompt_that_is_kept_out_of_the_cache_is_not_remembered_either(serve):
    engine = serve()
    assert miss(engine, PROMPT, reuse_prefix=False) == "the request turned the cache off"
    assert miss(engine, CHANGED) == "no earlier turn of it is known"


def test_an_eviction_has_its_own_time_and_not_that_of_the_last_use(serve, family, monkeypatch):
    engine, ages = serve(family, disk=0, ram=0), []
    monkeypatch.setattr(misses, "_ago", lambda seconds: ages.append(seconds) or "then")
    ask(engine, PROMPT)
    settle(engine)
    before = misses.time.monotonic()
    evict_all(engine)
    assert miss(engine, PROMPT + words(50, 1)) == "evicted then"
    assert 0 < ages[0] < misses.time.monotonic() - before


def test_a_prefix_that_comes_back_from_disk_is_no_miss(serve):
    engine = serve()
    ask(engine, PROMPT)
    unload(engine)
    assert miss(engine, PROMPT + words(50, 1)) == ""


def test_a_saved_prefix_that_has_been_deleted_is_not_called_evicted(serve, store_folder):
    engine = serve(ram=0)
    ask(engine, PROMPT)
    evict_all(engine)
    for file in store_folder.iterdir():
        file.unlink()
    assert miss(engine, PROMPT) == "its copy on disk could not be written or read"


def test_an_unload_is_blamed_only_for_what_it_lost(serve):
    engine = serve(disk=0, ram=0)
    ask(engine, words(300, 5), agent="early")
    evict_all(engine)
    ask(engine, PROMPT)
    unload(engine)
    assert not any(each.node for each in engine._core.publisher.misses._earlier)
    assert miss(engine, PROMPT).startswith("the model was unloaded ")
    assert miss(engine, words(300, 5), agent="early").startswith("evicted ")


def test_a_change_is_named_first_even_after_an_unload(serve):
    engine = serve(disk=0)
    ask(engine, PROMPT)
    unload(engine)
    assert miss(engine, CHANGED).startswith("differs at token 41; the model was unloaded ")


def test_a_flood_of_prompts_is_bounded_and_costs_nobody_else_their_explanation(serve, monkeypatch):
    monkeypatch.setattr(misses, "MOST_TOKENS", 1500)
    engine = serve()
    ask(engine, PROMPT)
    for seed in range(1, 9):
        ask(engine, words(300, seed), 1, agent="flood")
    assert sum(len(each.keys) for each in engine._core.publisher.misses._earlier) <= 1500
    assert miss(engine, CHANGED) == "differs at token 41"


@pytest.mark.parametrize(
    ("seconds", "said"),
    [
        (1.9, "a moment ago"),
        (119, "119 seconds ago"),
        (200, "3 minutes ago"),
        (9e4, "25 hours ago"),
    ],
)
def test_ages_in_words(seconds, said):
    assert misses._ago(seconds) == said
