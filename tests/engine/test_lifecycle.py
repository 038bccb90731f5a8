"""Models load when asked for, and go when idle or in the way, but never during a reply."""

import gc
import math
import os
import threading
import weakref

import numpy as np
import psutil
import pytest

from mag.engine import Engine, EngineOptions, idle_tasks
from mag.engine.commands import Limit, Load, Pause, Resume, Tune, Unload
from mag.engine.lifecycle import loader
from mag.engine.placement.placer import Placer
from mag.engine.reporting.publisher import StatusPublisher
from mag.errors import MagError
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.runtime.executor import Executor
from mag.library import LocalModel
from tests.support.engines import (
    ask,
    inside,
    once_sampled,
    runner_of,
    send,
    send_together,
    settle,
    state_of,
    until,
    words,
)
from tests.support.models import tiny_model


@pytest.fixture
def loads(monkeypatch):
    """The ids of the models that have been loaded."""
    ids, load = [], loader.ModelLoader.load

    def noted(device, model, *arguments):
        loaded = load(device, model, *arguments)
        ids.append(model.id)
        return loaded

    monkeypatch.setattr(loader.ModelLoader, "load", noted)
    return ids


def test_several_requests_for_a_cold_model_load_it_once(serve, loads):
    engine = serve()
    assert settle(engine).models[0].state == "unloaded"
    replies = [send(engine, words(20, seed)) for seed in range(5)]
    assert [reply.finished.reason for reply in replies] == ["length"] * 5
    assert loads == ["llama-0"] and state_of(engine) == "ready"


def test_the_backends_helpers_go_once_after_each_spell_of_work(serve, monkeypatch):
    monkeypatch.setattr(idle_tasks, "_REST_SECONDS", 0)
    engine, running = serve(), []
    engine.load()
    until(lambda: inside(engine, lambda: engine._core.idle_tasks._rest_at == math.inf))
    monkeypatch.setattr(CpuBackend, "idle", lambda _: running.append(runner_of(engine).running[:]))
    for spell in (1, 2):
        ask(engine, words(20, spell), 40)
        until(lambda spell=spell: len(running) >= spell)
        assert state_of(engine) == "ready" and inside(engine, running.copy) == [[]] * spell
    monkeypatch.undo()


def test_the_idle_timer_starts_when_the_last_reply_ends(serve, loads):
    engine = serve(idle=1e-3)
    assert len(ask(engine, words(20), 500).tokens) == 500
    until(lambda: state_of(engine) == "unloaded")
    assert engine.snapshot.memory.held == 0 and len(loads) == 1
    assert ask(engine, words(20)).cached == 19


def test_the_log_says_why_a_model_unloads(serve, cramped, local_model, caplog):
    caplog.set_level("INFO", "mag")
    idler = serve(idle=0.05)
    ask(idler, words(9))
    until(lambda: state_of(idler) == "unloaded")
    engine = cramped("llama", 1500)
    engine.load()
    engine.load(other := engine.add_model(local_model("llama", seed=1), default=False).id)
    engine.command(Unload(other))
    until(lambda: all(model.state == "unloaded" for model in engine.snapshot.models))
    assert [line for line in caplog.messages if line.startswith("unloading")][-3:] == [
        "unloading llama-0, after 0.05 s without a request",
        "unloading llama-0, to make room",
        f"unloading {other}",
    ]


def test_an_unload_waits_for_the_reply_and_a_later_request_for_the_reload(serve, loads):
    engine, later = serve(), []

    def unload(_):
        engine.command(Unload())
        later.append(send(engine, words(9, 1)))

    assert len(ask(engine, words(20), 200, on_events=once_sampled(2, unload)).tokens) == 200
    assert later[0].finished.reason == "length" and len(loads) == 2


def test_a_paused_session_outlives_an_unload(serve, family):
    engine = serve(family)
    expected = ask(engine, words(90), 30, reuse_prefix=False).tokens
    reply = send(
        engine, words(90), 30, on_events=once_sampled(5, lambda _: engine.command(Pause("2")))
    )
    until(lambda: engine.snapshot.sessions[-1].state == "paused")
    engine.command(Unload())
    until(lambda: state_of(engine) == "unloaded")
    engine.command(Resume("2"))
    assert reply.tokens == expected


def test_models_that_fit_stay_loaded_together(serve, local_model, loads):
    engine, second = serve(), []
    other = engine.add_model(local_model("qwen35"), default=False).id
    start = once_sampled(2, lambda _: second.append(send(engine, words(20), model=other)))
    assert len(ask(engine, words(20), 300, on_events=start).tokens) == 300
    assert second[0].finished.reason == ask(engine, words(9)).finished.reason == "length"
    assert loads == ["llama-0", other]
    assert [model.state for model in settle(engine).models] == ["ready", "ready"]
    assert engine.model("some-cloud-model") is None


def test_a_swap_serves_requests_in_their_order_and_cuts_none_off(cramped, local_model, loads):
    engine, replies = cramped("llama", 1500), []
    other = engine.add_model(local_model("llama", seed=1), default=False).id
    engine.load(other)
    loads.clear()

    def interrupt(_):
        replies.extend(send(engine, words(20), model=model) for model in (other, "llama-0"))

    assert len(ask(engine, words(20), 300, on_events=once_sampled(2, interrupt)).tokens) == 300
    assert [reply.finished.reason for reply in replies] == ["length"] * 2
    assert loads == ["llama-0", other, "llama-0"] and replies[1].cached == 19


def test_an_idle_model_makes_way_for_a_long_prompt(serve, local_model):
    def serve_two(**options):
        engine = serve(**options)
        engine.load(engine.add_model(local_model("llama", seed=1), default=False).id)
        engine.load()
        return engine

    engine = serve_two(memory=settle(serve_two()).memory.held + 200_000)
    assert [model.state for model in settle(engine).models] == ["ready", "ready"]
    assert ask(engine, words(4000)).finished.reason == "length"
    assert [model.state for model in engine.snapshot.models] == ["ready", "unloaded"]


def test_a_load_beside_a_busy_model_stays_under_the_cap(serve, local_model, monkeypatch):
    engine, publish, held = serve(disk=0), StatusPublisher.publish, []
    other = engine.add_model(local_model("llama", seed=1), default=False).id
    engine.load()
    cap = 2 * settle(engine).memory.held + 600_000
    engine.command(Limit(memory=cap))
    for reply in send_together(engine, [words(1000, seed) for seed in range(40)], 1):
        reply.wait()

    def note(publisher, manager):
        caches = manager.loader.budget.tenants
        held.append(sum(e.runtime.scratch_bytes + e.runtime.weight_bytes for e in executors))
        held[-1] += sum(cache.pooled_bytes for cache in caches)
        publish(publisher, manager)

    executors, build = {runner_of(engine).executor}, Executor.build
    monkeypatch.setattr(Executor, "build", lambda e, *rest: executors.add(e) or build(e, *rest))
    monkeypatch.setattr(StatusPublisher, "publish", note)
    monkeypatch.setattr("mag.engine.core._SNAPSHOT_SECONDS", 0)
    engine.load(other)
    assert len(executors) == 2 and 0.9 * cap < max(held) <= cap


def test_buffers_for_packing_and_measuring_follow_the_cap(serve, device):
    engine = serve("llama", device)
    engine.load()
    backend = engine._core.manager.loader.backend
    assert inside(engine, lambda: backend.probe_bytes(1 << 28)) == 1 << 28
    engine.command(Limit(memory=settle(engine).memory.held + (128 << 20)))
    until(lambda: inside(engine, backend.spare_bytes) < 160 << 20)
    assert inside(engine, lambda: backend.probe_bytes(1 << 28)) < 40 << 20


def test_a_model_that_fits_alone_is_not_split_to_fit_beside_another(
    serve, local_model, monkeypatch
):
    engine, place, placed = serve("qwen35moe"), Placer.place, []
    other = engine.add_model(local_model("qwen35moe", seed=1), default=False)
    engine.load()
    engine.command(Limit(memory=settle(engine).memory.held + 2 * other.weight_bytes))
    monkeypatch.setattr(Placer, "place", lambda *a: placed.append(place(*a)) or placed[-1])
    engine.load(other.id)
    assert len(placed) == 2 and not any(each.layout for each in placed)
    assert [model.state for model in settle(engine).models] == ["unloaded", "ready"]


def test_a_resting_session_does_not_keep_an_unloaded_model_s_tree(serve):
    engine = serve()
    ask(engine, words(100), session="one")
    nodes = weakref.WeakSet(runner_of(engine).cache.tree.root("").downward())
    assert len(nodes) > 1
    gc.disable()  # the next full collection may be hours away
    try:
        engine.command(Unload())
        until(lambda: state_of(engine) == "unloaded")
        assert settle(engine).sessions and not nodes
    finally:
        gc.enable()


@pytest.mark.parametrize(("factor", "layouts"), [(0.5, 2), (2, 1)])
def test_a_load_is_laid_out_again_under_a_lowered_cap(serve, monkeypatch, factor, layouts):
    engine, place, rooms = serve(), Placer.place, []
    engine.command(Limit(memory=1 << 30))

    def place_and_limit(placer, model, graph, room_on, cap_of):
        rooms.append(room_on(placer.home))
        engine.command(Limit(memory=int(factor * (1 << 30))))
        return place(placer, model, graph, room_on, cap_of)

    monkeypatch.setattr(Placer, "place", place_and_limit)
    assert ask(engine, words(9)).tokens
    assert len(rooms) == layouts and rooms[-1] <= factor * (1 << 30)


def test_a_load_can_be_given_up(serve, monkeypatch):
    engine, load = serve(), Executor.load

    def interrupted(*arguments):
        engine.command(Unload())
        return load(*arguments)

    monkeypatch.setattr(Executor, "load", interrupted)
    with pytest.raises(MagError, match="given up"):
        engine.load()
    assert settle(engine).memory.held == 0 and state_of(engine) == "unloaded"


def test_a_command_loads_a_path_and_shows_a_wrong_one(local_model, tmp_path, caplog):
    with Engine(EngineOptions("cpu", tune=False)) as engine:
        engine.command(Load(str(tmp_path / "absent.gguf")))
        until(lambda: engine.snapshot.models[0].state == "failed")
        assert "there is no model" in engine.snapshot.models[0].error and engine.model() is None
        assert [r.levelname for r in caplog.records if "no model" in r.message] == ["WARNING"]
        engine.command(Load(str(local_model("llama").path)))
        until(lambda: [m.state for m in engine.snapshot.models] == ["ready"])
        assert ask(engine, words(5)).finished.reason == "length"


def test_a_download_shows_its_progress_and_can_be_given_up(serve, monkeypatch):
    engine, ended = serve(), threading.Event()

    def download(name, progress, tables):
        try:
            until(lambda: progress(3, 10))
        finally:
            ended.set()

    monkeypatch.setattr("mag.library.resolve", download)
    engine.command(Load("some/repository"))
    progress = until(lambda: engine.snapshot.model("some/repository").progress)
    assert (progress.done, progress.total) == (3, 10)
    assert ask(engine, words(5)).finished.reason == "length"
    engine.command(Unload("some/repository"))
    until(ended.is_set)
    assert [model.id for model in settle(engine).models] == ["llama-0"]


def test_tuning_fills_idle_time_and_can_be_held_stopped_and_redone(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("mag.paths.data_dir", lambda: tmp_path)
    monkeypatch.setattr("mag.engine.idle_tasks._QUIET_SECONDS", 0)
    engine = serve(tune=True)

    def tuning():
        return engine.snapshot.models[0].tuning

    with engine.tuning_held():
        expected = ask(engine, words(40)).tokens
        assert settle(engine).models[0].tuning.state == "waiting"
    until(lambda: tuning().state != "waiting")
    assert [r.tokens for r in send_together(engine, [words(40)])] == [expected]
    engine.command(Tune("stop"))
    spent = settle(engine).models[0].tuning.seconds_used
    assert settle(engine).models[0].tuning.seconds_used == spent
    engine.command(Tune("redo", seconds=0.2))
    until(lambda: (t := tuning()) and (t.state, t.seconds_budget) == ("done", 0.2))
    assert ask(engine, words(40)).tokens == expected and engine.snapshot.error is None


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_a_model_s_file_does_not_stay_resident_beside_its_weights(serve):
    engine = serve()
    engine.load()
    path = str(engine.model().path)
    assert [m.rss for m in psutil.Process().memory_maps() if m.path == path] == []


def test_ten_loads_and_unloads_leave_memory_level(tmp_path, device):
    sizes = {"hidden_size": 512, "intermediate_size": 4096}
    model = LocalModel("wide", tiny_model(tmp_path, "qwen35", settings=sizes))
    process, levels = psutil.Process(os.getpid()), []

    def level():
        backend, host = engine._core.manager.loader.backend, process.memory_info()
        on_device = (backend.process_bytes() or -backend.free_bytes()) if device == "cuda" else 0
        return host.rss - getattr(host, "shared", 0), on_device, process.num_fds()

    with Engine(EngineOptions(device, tune=False, sessions=2)) as engine:
        weights = engine.add_model(model).weight_bytes
        for turn in range(10):
            assert ask(engine, words(70, turn), 2).finished.reason == "length"
            engine.command(Unload())
            until(lambda: state_of(engine) == "unloaded")
            levels.append(inside(engine, level))
    # On a busy GPU machine, the process still grows once or twice in the first few.
    ram, gpu, files = np.subtract(levels[-1], levels[5])
    assert max(ram, gpu) / 4 < weights / 8 and files <= 0, levels
