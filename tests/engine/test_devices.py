"""Memory, limits and tuning on every device of a split model, with logical CPU devices."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from mag.engine import InvalidRequestError
from mag.engine.commands import Limit, Tune, Unload
from mag.engine.governor import governor, limits
from mag.engine.governor.labels import limits_on
from mag.engine.governor.limits import LimitTable
from mag.engine.status.governor import Limits
from mag.engine.status.merge import memory_of, merged, on_box
from mag.hardware.gauge import Gauge
from mag.kernels.backends import select
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.memory.pool import HostArena
from mag.kernels.planning import placement
from mag.kernels.planning.cost import Place
from mag.kernels.runtime.executor import Executor
from tests.engine.test_governor import keep_busy
from tests.support.engines import (
    Reply,
    ask,
    assert_as_cold,
    assert_pages_add_up,
    inside,
    loaded_of,
    once_sampled,
    request,
    runner_of,
    send,
    send_together,
    settle,
    until,
    words,
)

SECOND = "cpu#2"


class Steady(Gauge):
    def __init__(self, celsius, watts):
        self.celsius, self.watts = (lambda: celsius), (lambda: watts)


@pytest.fixture
def split(serve):
    def split(family="llama", **options):
        engine = serve(family, "cpu,cpu", kv="f16", **options)
        engine.load()
        return engine

    return split


def second_of(engine):
    return engine._core.manager.loader.budget.guests[SECOND]


def cap_for(engine, tokens):
    """What holds one session of so many tokens on the second device, and little more."""
    need = runner_of(engine).cache.bytes_for(tokens // 64 + 1, 1, SECOND)
    return second_of(engine).fixed + need + 3 * HostArena.granule


def most_held(engine, monkeypatch):
    figures, run = [], Executor.run

    def noted(executor, rows, shape):
        figures.append(second_of(engine).held)
        run(executor, rows, shape)

    monkeypatch.setattr(Executor, "run", noted)
    return lambda: max(figures)


def test_each_device_has_figures_that_add_up(split, family):
    engine, seen = split(family), []
    ask(engine, words(500), 4, on_events=lambda _: seen.append(engine.snapshot))
    first, second = (snapshot := settle(engine)).devices
    assert (first.name, second.name, snapshot.sessions[0].device) == ("cpu", SECOND, "cpu")
    assert first.memory == snapshot.memory
    assert memory_of(snapshot.devices).limit < 1.5 * first.memory.limit  # they share the RAM
    for m in (first.memory, second.memory):
        assert m.weights and m.scratch and m.evictable and m.held < m.limit
        assert m.weights + m.own + m.shared + m.evictable + m.scratch + m.overhead == m.held
    assert all(device.memory.own for device in seen[0].devices)
    engine.command(Unload())
    until(lambda: len(engine.snapshot.devices) == 1)


def test_the_second_devices_cap_evicts_prefixes_and_sets_the_context(split, monkeypatch):
    engine = split()
    ask(engine, words(3000))
    cap, context = cap_for(engine, 1800), engine.model().context
    engine.command(Limit(memory=cap, device=SECOND))
    first, second = until(lambda: (d := settle(engine).devices)[1].memory.limit == cap and d)
    assert second.memory.held <= cap < first.memory.limit and first.limits.memory is None
    assert 1700 < engine.model().context < 2900
    most = most_held(engine, monkeypatch)
    for seed in range(4):
        assert ask(engine, [seed, *words(1500)]).finished.reason == "length"
    assert assert_as_cold(engine, [0, *words(1500)]).cached == 1500 and most() <= cap
    assert_pages_add_up(engine)
    engine.command(Limit(memory="off", device=SECOND))
    until(lambda: engine.model().context == context)


def test_sessions_take_turns_under_the_second_devices_cap(split, monkeypatch):
    engine = split()
    ask(engine, words(300))
    engine.command(Limit(memory=(cap := cap_for(engine, 1000)), device=SECOND))
    until(lambda: settle(engine).devices[1].memory.limit == cap)
    most = most_held(engine, monkeypatch)
    replies = send_together(engine, [[seed, *words(600)] for seed in range(3)], 300)
    assert [len(reply.tokens) for reply in replies] == [300] * 3 and most() <= cap


def test_the_common_cap_holds_on_every_device_with_two_models(split, local_model):
    engine = split()
    other = engine.add_model(local_model("llama", 1), default=False).id
    for model in (None, other):
        ask(engine, words(3000), model=model)
    before = [device.memory for device in settle(engine).devices]
    assert before[1].weights == 2 * loaded_of(engine).guests[0].weight_bytes
    cap = max(memory.held - memory.evictable // 2 for memory in before)
    engine.command(Limit(memory=cap))
    until(lambda: all(d.memory.held <= d.memory.limit == cap for d in settle(engine).devices))
    assert [model.state for model in engine.snapshot.models] == ["ready"] * 2


def test_a_model_makes_way_where_only_the_second_device_is_full(split, local_model):
    engine = split()
    fixed = second_of(engine).fixed
    engine.command(Limit(memory=int(1.8 * fixed), device=SECOND))
    other = engine.add_model(local_model("llama", 1), default=False).id
    assert ask(engine, words(20), model=other).finished.reason == "length"
    assert [model.state for model in settle(engine).models] == ["unloaded", "ready"]


def test_memory_on_the_second_device_is_left_to_other_programs(split, monkeypatch):
    engine = split()
    ask(engine, words(3000))
    budget, (backend, _) = second_of(engine), runner_of(engine).executor.stages[1]
    reach = budget.fixed
    with monkeypatch.context() as patch:
        patch.setattr(backend, "free_bytes", lambda: reach - budget.held)
        until(lambda: engine.snapshot.devices[1].memory.evictable == 0)
        reply = send(engine, words(3000), logprobs=5)
        until(lambda: engine.snapshot.sessions[-1].paused_for_memory)
    assert assert_as_cold(engine, words(3000), warm=reply).cached == 2999


def test_a_full_device_that_has_only_experts_pauses_nobody(split, monkeypatch):
    def solve(cost, gpus, host, context, **wanted):
        places = [Place(0, int(bool(layer.experts))) for layer in cost.layers]
        return placement._Problem(cost, [*gpus, host], context).judge(places)

    monkeypatch.setattr(placement, "solve", solve)
    engine, running = split("qwen35moe"), []
    monkeypatch.setattr(runner_of(engine).executor.stages[1][0], "free_bytes", lambda: 0)

    def look(_):
        engine._core.idle_tasks._measured = 0
        engine._core.idle_tasks.advance()
        running.append(len(runner_of(engine).running))

    replies = [Reply(), Reply(), Reply(once_sampled(2, look))]
    requests = [request(engine, [seed, *words(50)], 40) for seed in range(3)]
    until(lambda: (m := engine.snapshot.devices[1].memory).held == m.limit)
    engine.submit_together(list(zip(requests, replies, strict=True)))
    assert [len(reply.tokens) for reply in replies] == [40] * 3 and running == [3]


def test_limits_that_cannot_hold_are_refused_whole(split):
    engine = split()
    refusals = {
        "too low: .* on cpu#2": Limit(50, memory=1 << 20, device=SECOND),
        "no device 'cuda:7': the devices are cpu, cpu#2": Limit(50, device="cuda:7"),
        "no box 'a': this server is not a cluster": Limit(50, box="a"),
    }
    for message, command in refusals.items():
        with pytest.raises(InvalidRequestError, match=message):
            engine.command(command)
    assert engine.snapshot.limits == Limits() and not engine.snapshot.scoped_limits
    with pytest.raises(InvalidRequestError, match="the device must be a name"):
        Limit.of({"device": 1, "power": 5})


def test_the_strictest_device_paces_the_model(split, monkeypatch):
    monkeypatch.setattr(governor, "open_gauge", lambda device: Steady(60, 100))
    engine = split()
    engine.command(Limit(compute=80))
    engine.command(Limit(compute=30, device=SECOND))
    snapshot = keep_busy(engine, lambda s: s.governor.holding and s.governor.watts)
    assert [(d.governor.share, d.governor.holding) for d in snapshot.devices] == [
        (0.8, None),
        (0.3, "compute"),
    ]
    assert (snapshot.governor.share, snapshot.governor.watts) == (0.3, 100)  # of one CPU
    engine.command(Limit(compute="off", device=SECOND))
    assert engine.snapshot.governor.share == 0.8


def test_every_devices_sensors_are_read_and_their_energy_adds_up(monkeypatch):
    gauges = {"cuda:0": Steady(50, 100), "cuda:1": Steady(95, 300), "cpu": Gauge()}
    monkeypatch.setattr(governor, "open_gauge", gauges.get)
    own = governor.Governor(None, None)
    own.set({"temperature": 80})
    own.follow(list(gauges))
    own.start(lambda: type("Seen", (), {"tokens_per_second": 200}))
    try:
        until(lambda: own.pacer.share < 0.5)
        before = own.energy
        after = until(lambda: own.energy.time > before.time and own.energy)
    finally:
        own.stop()
    whole, each = own.status()
    assert (after.joules - before.joules) / (after.time - before.time) == pytest.approx(400)
    assert (whole.celsius, whole.watts, whole.joules_per_token) == (95, 400, 2)
    assert each["cuda:0"].share == 1 and each["cuda:1"].share == whole.share < 0.5
    assert [status.blind for status in each.values()] == [(), (), ("temperature",)]
    own.follow(["cuda:0"])
    assert own.pacer.share == 1


def test_the_common_cap_spares_the_cpu_beside_a_gpu():
    table = LimitTable({"memory": 8, "power": 300}, {"cuda:1": {"memory": 4}})
    caps = [limits_on(label, table, "cuda:0").memory for label in ("cuda:0", "cuda:1", "cpu")]
    assert caps == [8, 4, None] and limits_on(SECOND, table, "cpu").memory == 8
    assert limits_on("cpu", table.changed({"memory": 6}, "cpu"), "cuda:0") == Limits(
        100, None, 300, 6
    )
    assert select.labelled(["cuda", "cuda:0", "cuda:1", "cpu"]) == [
        "cuda:0",
        "cuda:0#2",
        "cuda:1",
        "cpu",
    ]


def test_a_devices_limits_are_remembered_over_a_released_file(serve, tmp_path):
    file = tmp_path / "limits.json"
    file.write_text('{"version": 1, "limits": {"compute": 100.0, "power": 300, "memory": null}}')
    serve(device="cpu,cpu", limits=file).command(Limit(power=200, memory="2GiB", device=SECOND))
    snapshot = serve(limits=file).snapshot
    assert snapshot.limits_of("cpu") == snapshot.limits == Limits(power=300)
    assert snapshot.limits_of(SECOND) == Limits(power=200, memory=2 << 30)
    for flag in (1 << 30, 4 << 30):  # neither it nor the device's own is exceeded
        assert serve(limits=file, memory=flag).snapshot.limits_of(SECOND).memory == min(
            flag, 2 << 30
        )
    assert json.loads(file.read_text())["version"] == 1


def test_mags_that_share_the_file_keep_each_others_changes(tmp_path):
    file, devices = tmp_path / "limits.json", [f"cuda:{n}" for n in range(8)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda device: limits.remember(file, {"power": 200}, device), devices))
    assert limits.recall(file).devices == {device: {"power": 200} for device in devices}


@pytest.mark.parametrize("devices", [[], {"cpu": 5}, {"cpu": {"power": -1}}])
def test_damaged_limits_of_devices_are_ignored(tmp_path, devices, caplog):
    file = tmp_path / "limits.json"
    file.write_text(json.dumps({"version": 1, "limits": {}, "devices": devices}))
    assert limits.recall(file) == LimitTable() and "are ignored" in caplog.text


def test_a_merged_snapshot_keeps_the_limits_of_each_box(serve):
    engines = {"a": serve(), "b": serve()}
    engines["b"].command(Limit(compute=50))
    engines["b"].command(Limit(power=20, device="cpu"))
    whole = merged({box: on_box(engine.snapshot, box) for box, engine in engines.items()})
    assert whole.limits_of("cpu", "a") == Limits() and whole.limits_of(box="b") == Limits(50)
    assert whole.limits_of("cpu", "b") == Limits(50, power=20)


@pytest.mark.parametrize("alike", [True, False])
def test_every_stage_is_tuned_on_its_own_device(split, monkeypatch, tmp_path, alike):
    """The second device's clock prefers the last candidate, and the first's the default."""
    from mag.kernels.tuner import store, trial

    monkeypatch.setattr(store, "_folder", lambda: tmp_path / "tuning")
    monkeypatch.setattr(CpuBackend, "bandwidth", lambda self: 1e10)
    candidates = CpuBackend.candidates
    monkeypatch.setattr(
        CpuBackend,
        "candidates",
        lambda self, op, shape, kv: candidates(self, op, shape, kv)[: 1 + (shape.rows == 1)],
    )
    if not alike:
        monkeypatch.setattr(CpuBackend, "fingerprint", property(lambda self: self.label))

    def race(backend, *_):
        yield from ()
        return 0.5, alike or backend.label == SECOND

    monkeypatch.setattr(trial, "race", race)

    def configs(engine):
        return inside(
            engine, lambda: [dict(s.configs) for _, s in runner_of(engine).executor.stages]
        )

    engine = split()
    engine.command(Tune("redo", seconds=1e6))
    done = until(lambda: (t := engine.snapshot.models[0].tuning) and t.state == "done" and t)
    first, second = configs(engine)
    shared = first.keys() & second.keys()
    assert shared and all((first[key] == second[key]) == alike for key in shared)
    assert {task.device for task in done.tasks} == ({"cpu"} if alike else {"cpu", SECOND})
    if not alike:
        saved = store.TuningStore(SECOND).load().tasks
        assert {key: result.config for key, result in saved.items()} == second
    assert assert_as_cold(engine, words(100)).finished.reason == "length"
    later = split()
    assert configs(later) == [first, second] and loaded_of(later).tuner.progress.state == "done"
