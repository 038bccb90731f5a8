"""The governor on a real engine."""

import json
import time

import pytest

from mag.engine import InvalidRequestError, SamplingOptions
from mag.engine.commands import Limit, command_from_json, command_to_json
from mag.engine.governor import governor
from mag.engine.status.governor import Limits
from mag.hardware.gauge import Gauge
from tests.support.engines import ask, inside, runner_of, send, settle, until, words


class Oven(Gauge):
    def celsius(self):
        return 95.0

    def watts(self):
        return 400.0


def pacer_of(engine):
    return engine._core.governor.pacer


def keep_busy(engine, condition):
    def met():
        reply = send(engine, words(8), 400, feed_seed=1)
        while not reply.ended:
            if condition(snapshot := engine.snapshot):
                reply.handle.cancel()
                return snapshot
            time.sleep(0.005)
        return None

    return until(met)


def test_pacing_changes_no_token_and_no_score(serve, family, device):
    engine = serve(family, device)
    asked = {"sampling": SamplingOptions(1.0, seed=3), "logprobs": 2, "reuse_prefix": False}
    free = ask(engine, words(300), 120, feed_seed=1, **asked)
    engine.command(Limit(compute=40))
    while not pacer_of(engine).rested:
        assert ask(engine, words(300), 120, feed_seed=1, **asked).sampled == free.sampled


def test_nothing_is_queued_on_the_device_during_a_rest(serve):
    engine = serve()
    engine.command(Limit(compute=20))

    def queued():
        return len(runner_of(engine)._steps) if pacer_of(engine).resting else None

    seen = []
    snapshot = keep_busy(engine, lambda _: seen.append(inside(engine, queued)) or seen.count(0) > 5)
    assert set(seen) <= {None, 0}
    assert snapshot.limits.compute == 20
    assert keep_busy(engine, lambda s: s.governor.holding == "compute").governor.share == 0.2


def test_tuning_is_paced(serve):
    engine = serve(tune=True)
    engine.command(Limit(compute=50))
    engine.load()
    until(lambda: engine.snapshot.governor.holding == "compute")
    assert engine.snapshot.totals.requests == 0


@pytest.mark.parametrize(("name", "target"), [("power", 50), ("temperature", 40)])
def test_a_target_that_is_exceeded_holds_the_engine_back(serve, monkeypatch, name, target):
    monkeypatch.setattr(governor, "open_gauge", lambda device: Oven())
    engine = serve()
    engine.command(Limit(**{name: target}))
    status = keep_busy(
        engine, lambda s: s.governor.unreachable and s.governor.joules_per_token
    ).governor
    assert (status.holding, status.celsius, status.watts) == (name, 95, 400)
    engine.command(Limit(**{name: "off"}))
    assert (engine.snapshot.governor.share, engine.snapshot.governor.holding) == (1, None)


def test_a_target_without_its_sensor_is_reported(serve, monkeypatch):
    monkeypatch.setattr(governor, "open_gauge", lambda device: Gauge())
    engine = serve()
    engine.command(Limit(power=100))
    engine.load()
    assert until(lambda: engine.snapshot.governor.blind) == ("power",)
    assert ask(engine, words(5)).finished.reason == "length"


def test_a_memory_limit_evicts_at_once_and_never_the_weights(serve):
    engine = serve("qwen35")
    for seed in range(12):
        ask(engine, words(900, seed), 1)
    memory = settle(engine).memory
    cap = memory.held - memory.evictable // 2
    engine.command(Limit(memory=cap))
    after = settle(engine).memory
    assert after.held <= after.limit == cap < memory.held
    with pytest.raises(InvalidRequestError, match="too low"):
        engine.command(Limit(memory=memory.weights + memory.scratch - 1, compute=5))
    assert engine.snapshot.limits == Limits(memory=cap)
    engine.command(Limit(memory="off"))
    assert settle(engine).memory.limit > cap


def test_the_log_gives_a_limit_with_its_unit(serve, caplog):
    caplog.set_level("INFO", "mag")
    serve().command(Limit(compute=60, temperature=70, power="off", memory="2GiB"))
    assert [line for line in caplog.messages if " limit is " in line] == [
        "the compute limit is 60%",
        "the temperature limit is 70°C",
        "the power limit is off",
        "the memory limit is 2,048 MiB",
    ]


def test_limits_are_remembered_but_a_memory_flag_is_not(serve, tmp_path):
    file = tmp_path / "limits.json"
    serve(limits=file, memory=1 << 30).command(Limit(compute="60%", temperature=70))
    assert serve(limits=file).snapshot.limits == Limits(60, 70)
    serve(limits=file).command(Limit(memory="2GiB", temperature="off"))
    assert serve(limits=file).snapshot.limits == Limits(60, memory=2 << 30)
    assert serve(limits=file, memory=1 << 30).snapshot.limits.memory == 1 << 30


@pytest.mark.parametrize(
    "content", ["{", "[]", '{"version": 9}', json.dumps({"version": 1, "limits": {"compute": 0}})]
)
def test_a_damaged_file_of_limits_is_ignored(serve, tmp_path, content):
    (tmp_path / "limits.json").write_text(content)
    assert serve(limits=tmp_path / "limits.json").snapshot.limits == Limits()


@pytest.mark.parametrize(
    "changes",
    [
        {"compute": 0},
        {"compute": 101},
        {"compute": True},
        {"compute": "nan"},
        {"power": -5},
        {"temperature": [70]},
        {"memory": 8},
        {"fan": 1},
    ],
)
def test_a_bad_limit_is_refused_by_name(changes):
    with pytest.raises(InvalidRequestError, match=next(iter(changes))):
        Limit.of(changes)


def test_the_command_survives_json():
    command = Limit.of({"compute": 50, "power": None, "memory": "1GiB"})
    assert command_from_json(command_to_json(command)) == Limit(50, None, "off", 1 << 30)
