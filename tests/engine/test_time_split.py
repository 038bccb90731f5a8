"""A request's time, by what it was doing. Exact figures use a clock of the test's own."""

import logging
import time

import pytest

from mag.engine import commands
from mag.engine.governor import governor
from mag.engine.reporting import energy
from mag.engine.reporting.energy import EnergyShares
from mag.engine.scheduling import timings
from mag.engine.scheduling.timings import Timings
from mag.engine.status.governor import EnergyReading
from mag.hardware.gauge import Gauge
from mag.history.record import RequestRecord
from tests.support.engines import ask, inside, once_sampled, send, until, words


class Clock:
    def __init__(self):
        self.now = 100.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timings, "time", clock)
    monkeypatch.setattr(energy, "time", clock)
    return clock


def split_of(thing):
    return thing.queue_seconds, thing.load_seconds, thing.prefill_seconds, thing.decode_seconds


def test_every_moment_goes_to_one_activity(clock):
    watch = Timings()
    for activity, seconds in (("load", 5), ("queue", 1), ("prefill", 2)):
        watch.enter(activity)
        clock.now += seconds
    watch.sampled(clock.now)
    clock.now += 3
    for activity, seconds in (("queue", 7), ("prefill", 0.5)):  # preempted
        watch.enter(activity)
        clock.now += seconds
    assert watch.split() == (8, 5, 2.5, 3) and watch.time_to_first_token == 8
    watch.enter(None)
    clock.now += 9
    watch.enter("queue")
    assert sum(watch.split()) == 18.5


def test_only_a_request_that_finds_its_model_unloaded_has_load_time(serve, caplog):
    engine, records = serve(), []
    engine.accounting.observers.append(records.append)
    with caplog.at_level(logging.INFO, "mag.requests"):
        began = time.monotonic()
        cold = ask(engine, words(100), agent="coder").finished
        whole = time.monotonic() - began
    [session] = engine.snapshot.sessions
    assert min(split_of(cold)[1:]) > 0 and sum(split_of(cold)) <= whole
    assert sum(split_of(cold)[:3]) == pytest.approx(session.time_to_first_token)
    assert split_of(session) == split_of(cold) == split_of(until(lambda: records)[0])
    assert f"coder: 100 tokens in (0 cached), 8 out in {sum(split_of(cold)):.2f} s" in caplog.text
    assert f"load {cold.load_seconds:.2f}, prefill {cold.prefill_seconds:.2f}" in caplog.text
    warm = ask(engine, words(100, 1), 1).finished
    assert warm.load_seconds == warm.decode_seconds == 0 < warm.prefill_seconds


def test_a_wait_for_a_slot_is_queue_time(serve):
    engine = serve(sessions=1)
    engine.load()
    first, second = inside(engine, lambda: [send(engine, words(100, i), 40) for i in range(2)])
    ran = first.finished.prefill_seconds + first.finished.decode_seconds
    assert second.finished.queue_seconds >= ran and second.finished.load_seconds == 0


def test_a_pause_is_queue_time_and_no_part_of_decoding(serve):
    engine = serve()
    pause = once_sampled(3, lambda _: engine.command(commands.Pause("1")))
    reply = send(engine, words(100), 400, feed_seed=1, on_events=pause)

    def paused():
        return next((s for s in engine.snapshot.sessions if s.state == "paused"), None)

    before = until(paused)
    after = until(lambda: (now := paused()).queue_seconds > before.queue_seconds + 0.2 and now)
    assert split_of(after)[1:] == split_of(before)[1:]
    engine.command(commands.Resume("1"))
    assert reply.finished.queue_seconds >= after.queue_seconds
    assert reply.finished.prefill_seconds > after.prefill_seconds


def test_energy_is_shared_by_running_time_and_idling_is_nobody_s(clock):
    shares, joules = EnergyShares(), 0.0

    def read(more):
        nonlocal joules
        joules += more
        return shares.settle(EnergyReading(clock.now, joules))

    def end(watch, agent):
        watch.enter(None)
        shares.close(watch, RequestRecord(0, agent=agent))

    read(0)
    clock.now += 1
    read(50)  # idle
    long, short, waiting = Timings(), Timings(), Timings()
    for watch in (long, short, waiting):
        shares.open(watch)
    long.enter("decode")
    short.enter("prefill")
    clock.now += 0.5
    end(short, "short")
    end(waiting, "waiting")
    assert shares.settle(EnergyReading(clock.now - 0.5, joules)) == []
    clock.now += 0.5
    assert [(r.agent, r.joules) for r in read(300)] == [("short", 100), ("waiting", 0)]
    clock.now += 0.25
    end(long, "long")
    clock.now += 0.75
    [record] = read(0.25 * 300 + 0.75 * 50)
    assert record.joules == 200 + 75


def test_a_sensor_s_readings_reach_the_records(serve, monkeypatch):
    class Steady(Gauge):
        def watts(self):
            return 200.0

    monkeypatch.setattr(governor, "open_gauge", lambda device: Steady())
    engine, records = serve(), []
    engine.accounting.observers.append(records.append)
    engine.load()
    until(lambda: inside(engine, lambda: engine.accounting._energy._reading))
    ask(engine, words(300), 50)
    [record] = until(lambda: records)
    assert 0 < record.joules <= 200 * record.seconds * 1.001


def test_without_a_sensor_there_is_no_energy_and_no_delay(clock):
    shares, watch = EnergyShares(), Timings()
    shares.open(watch)
    shares.close(watch, RequestRecord(0))
    assert shares.settle(None) == [RequestRecord(0, joules=None)]


def test_a_sensor_that_hangs_holds_no_record_back(clock):
    shares, watch, reading = EnergyShares(), Timings(), EnergyReading(clock.now - 1, 0)
    shares.close(watch, RequestRecord(0))
    assert shares.settle(reading) == []
    clock.now += 4
    assert shares.settle(reading) == [RequestRecord(0, joules=None)]
