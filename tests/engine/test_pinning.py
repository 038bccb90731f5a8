"""Models with settings of their own, and those that stay loaded."""

import pytest

from mag.engine import Engine, EngineOptions
from mag.engine.commands import Load, Unload
from mag.server.errors import ApiError
from mag.settings.models import ModelTable
from tests.support.engines import ask, loaded_of, state_of, until, words
from tests.support.models import tiny_model


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return [tiny_model(tmp_path_factory.mktemp(name), seed=i) for i, name in enumerate("abc")]


def serving(paths, tables, **options):
    named = tuple(
        ModelTable(name, str(path), leader=name, **own)
        for (name, own), path in zip(tables.items(), paths, strict=False)
    )
    engine = Engine(EngineOptions("cpu", models=named, tune=False, disk=0, **options))
    for name in tables:
        engine.add_model(engine.locate(name), name, default=False)
    return engine


def test_each_has_its_own_settings_and_both_stay_loaded(paths):
    with serving(paths, {"a": {"settings": {"kv": "f16", "context": 512}}, "b": {}}) as engine:
        for name in "ab":
            ask(engine, words(9), model=name)
        executors = [loaded_of(engine, name).executor for name in "ab"]
        assert [(e.kv, e.context) for e in executors] == [("f16", 512), ("k8v8", 4096)]


def test_an_own_name_comes_before_an_alias_and_a_longer_pattern_before_a_shorter(paths):
    aliases = {"a": {"aliases": ("*", "GPT-5")}, "b": {"aliases": ("claude-*", "gpt-*")}}
    with serving(paths, aliases) as engine:
        names = {"gpt-5": "a", "gpt-4": "b", "Claude-Haiku": "b", "x": "a", "B": "b"}
        assert {name: engine.model(name).id for name in names} == names
        assert engine.model(str(paths[1])).id == "b"
        assert engine.fetch_and_load(Load(str(paths[2]), default=False)).id == "tiny-llama"


def test_only_a_pinned_model_and_one_that_is_kept_outlast_idle_time(paths):
    with serving(paths, {"a": {"pin": True}, "b": {}, "c": {}}, idle=0.2) as engine:
        engine.keep_loaded(engine.model("b"), 3600)
        for name in "abc":
            engine.load(name)
        until(lambda: state_of(engine, "c") == "unloaded")
        assert [state_of(engine, name) for name in "ab"] == ["ready", "ready"]
        engine.command(Unload())
        until(lambda: {state_of(engine, name) for name in "ab"} == {"unloaded"})
        engine.load("b")
        until(lambda: state_of(engine, "b") == "unloaded")


def test_a_pinned_model_never_makes_way_and_nothing_waits_for_it_to(paths):
    tables = {"a": {"pin": True}, "b": {}, "c": {}}
    with serving(paths, tables) as engine:
        engine.load("a")
        one = loaded_of(engine, "a").fixed_bytes
        cap = engine.snapshot.memory.overhead + int(2.6 * one)
    with serving(paths, tables, memory=cap) as engine:
        for name in "abc":
            assert ask(engine, words(9), model=name).finished.reason == "length"
        assert [state_of(engine, name) for name in "abc"] == ["ready", "unloaded", "ready"]
    with serving(paths, tables, memory=cap - one) as engine:
        engine.load("a")
        end = ask(engine, words(9), model="b").finished
        assert "unload the pinned a" in end.error
        assert ApiError.of(end.refusal).status == 503 and not end.refusal.__traceback__
        assert state_of(engine, "a") == "ready"
