"""The pacer and the loops, on simulated devices in simulated time."""

import itertools
import math
import statistics
from collections import deque
from dataclasses import dataclass

import pytest

from mag.engine.governor.loops import LEAST_SHARE, Controller, SensorSample
from mag.engine.governor.pacer import Pacer
from mag.engine.status.governor import Limits

TICK = 0.005


@dataclass(frozen=True)
class Device:
    idle: float  # W
    full: float
    die: tuple[float, float]  # °C above the cooler at full load, and its time constant
    cooler: tuple[float, float]
    averaged: bool = False  # it reports a mean over the last second, and counts no energy

    def celsius(self, share):
        return 35 + share * (self.die[0] + self.cooler[0])


DEVICES = {
    "datacentre": Device(120, 650, (12, 1.0), (18, 25)),
    "desktop": Device(25, 450, (10, 1.5), (35, 40), averaged=True),
    "laptop": Device(4, 45, (35, 0.7), (28, 30)),
}


def simulate(device, limits_at, seconds, step, wanted=lambda now: True):
    """A row every 0.25 s: time, share, mean watts, true temperature, part of the time worked."""
    pacer, controller = Pacer(0.0), Controller()
    die = cooler = left = demand = 0.0
    draws, rows = deque(maxlen=200), []
    for tick in range(1, round(seconds / TICK) + 1):
        now = tick * TICK
        if left <= 0 and not pacer.resting and wanted(now):
            left = step
        busy, left = left > 0, left - TICK
        pacer.count(now, busy=busy)
        if left <= 0 and pacer.tired:
            pacer.rest()
        die += (busy * device.die[0] - die) * TICK / device.die[1]
        cooler += (busy * device.cooler[0] - cooler) * TICK / device.cooler[1]
        draws.append(device.full if busy else device.idle)
        if tick % 50 == 0:
            limits, heat, recent = limits_at(now), 35 + die + cooler, list(draws)[-50:]
            before, demand = demand, pacer.worked + pacer.rested
            watts = statistics.fmean(draws if device.averaged else recent)
            controller.update(
                limits, SensorSample(0.25, round(heat), watts, (demand - before) / 0.25)
            )
            pacer.share = controller.least(limits)[1]
            worked = recent.count(device.full) / 50
            rows.append((now, pacer.share, statistics.fmean(recent), heat, worked))
    return rows, controller


def means(rows, column, start, seconds):
    values = [row[column] for row in rows if row[0] > start]
    size = 4 * seconds
    return [statistics.fmean(values[i : i + size]) for i in range(0, len(values) - size + 1, size)]


each_device = pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
each_step = pytest.mark.parametrize("step", [0.005, 0.15], ids=["decode", "prefill"])


@each_step
@pytest.mark.parametrize("percent", [5, 25, 50, 75, 100])
def test_a_compute_limit_gives_that_share_of_the_time(percent, step):
    rows, _ = simulate(DEVICES["laptop"], lambda now: Limits(percent), 31, step)
    assert means(rows, 4, 1, 30)[0] == pytest.approx(percent / 100, abs=0.01)


@each_device
@each_step
@pytest.mark.parametrize("level", [0.3, 0.7])
def test_power_settles_on_its_target_and_stays(device, step, level):
    target = device.idle + level * (device.full - device.idle)
    rows, controller = simulate(device, lambda t: Limits(power=target if t > 5 else None), 43, step)
    assert means(rows, 2, 11, 4) == pytest.approx([target] * 8, rel=0.05)
    assert means(rows, 2, 6, 1)[0] < device.full - 0.5 * (device.full - target)
    assert controller.least(Limits(power=target))[0] == "power"


@each_device
@each_step
@pytest.mark.parametrize("level", [0.4, 0.7])
@pytest.mark.parametrize("set_at", [0, 30], ids=["cold", "hot"])
def test_temperature_settles_on_its_target_without_oscillating(device, step, level, set_at):
    target = round(device.celsius(level))
    rows, _ = simulate(
        device, lambda t: Limits(temperature=target if t > set_at else None), 130, step
    )
    assert means(rows, 3, 70, 2) == pytest.approx([target] * 30, abs=2)
    # An oscillation would travel far and get nowhere. The cooler's slow warming moves one way.
    shares = means(rows, 1, 70, 5)
    travel = sum(abs(b - a) for a, b in itertools.pairwise(shares))
    assert travel - abs(shares[-1] - shares[0]) < 0.15


def test_the_strictest_limit_holds():
    limits = Limits(compute=80, temperature=100, power=300)
    rows, controller = simulate(DEVICES["datacentre"], lambda now: limits, 20, 0.005)
    assert controller.least(limits)[0] == "power"
    assert means(rows, 2, 10, 10)[0] == pytest.approx(300, rel=0.05)


def test_idle_time_earns_no_burst_over_the_power_target():
    device = DEVICES["datacentre"]
    rows, _ = simulate(device, lambda t: Limits(power=300), 41, 0.005, lambda t: not 15 < t < 40)
    assert means(rows, 2, 40, 1)[0] == pytest.approx(300, rel=0.1)


def test_a_target_below_the_idle_draw_slows_the_engine_without_stopping_it():
    rows, _ = simulate(DEVICES["datacentre"], lambda now: Limits(power=50), 30, 0.005)
    assert means(rows, 4, 10, 20)[0] == pytest.approx(LEAST_SHARE, abs=0.01)


def test_a_limit_without_its_sensor_holds_nothing_back():
    controller, limits = Controller(), Limits(temperature=30, power=10)
    controller.update(limits, SensorSample(0.25, None, None, 1.0))
    assert controller.least(limits) == ("compute", 1.0)


def test_lifting_a_limit_ends_a_long_rest_at_once():
    pacer = Pacer(0.0)
    pacer.share = 0.01
    pacer.count(2.0, busy=True)
    pacer.rest()
    assert pacer.resting and math.isclose(pacer.rest_left, 198)
    pacer.share = 1.0
    pacer.count(2.1, busy=False)
    assert not pacer.resting


def test_without_degrees_a_temperature_limit_yields_to_thermal_pressure():
    controller, limits, shares = Controller(), Limits(temperature=80), []
    for pressure in (0, 1, 0):
        for _ in range(4 * 20):
            controller.update(limits, SensorSample(0.25, None, None, 1.0, pressure))
        shares.append(controller.least(limits)[1])
    assert shares[0] == 1 and 0.5 < shares[1] < 0.8 and shares[2] > 0.95
