"""Agents on a simulated GPU whose memory is full. Times are those of its clock."""

import itertools
import threading

import pytest

from mag.engine import Engine, EngineOptions, Finished
from mag.library import LocalModel
from tests.support.engines import PATIENCE, ask, assert_pages_add_up, inside, request, words
from tests.support.models import tiny_model
from tests.support.simulated_gpu import GIB, SimulatedGpu

AGENTS, TURNS, HISTORY, NEW = 16, 4, 24_000, 6_000


@pytest.fixture
def play(monkeypatch, tmp_path):
    """The `load` workload. Gives the bytes moved, and the share of the time in steps."""
    model = LocalModel("m", tiny_model(tmp_path, "qwen35", context=65536))
    seeds = itertools.count()

    def play(free, **speeds):
        gpu, ends, done = SimulatedGpu(monkeypatch, int(free), **speeds), [], threading.Event()
        engine = Engine(EngineOptions("cpu", tune=False, draft="off", store=tmp_path / "saved"))
        engine.add_model(model)

        def turn(history, left):
            def sink(events):
                if isinstance(events[-1], Finished):
                    ends.append((events[-1].usage.cached_tokens, gpu.now, gpu.busy))
                    if left > 1:
                        turn(history, left - 1)
                    elif len(ends) == AGENTS * TURNS:
                        done.set()

            engine.submit(request(engine, history + words(NEW, next(seeds)), 300), sink)

        with engine:
            histories = [words(HISTORY, next(seeds)) for _ in range(AGENTS)]
            for history in histories:
                ask(engine, history, 1)
            inside(engine, lambda: [turn(history, TURNS) for history in histories])
            assert done.wait(PATIENCE)
            moved = gpu.moved.copy()
            assert_pages_add_up(engine)
        cached, times, busy = zip(*ends, strict=True)
        assert min(cached) >= HISTORY - 1
        return moved, (busy[-1] - busy[0]) / (times[-1] - times[0])

    return play


def test_steps_do_not_wait_for_a_slow_copy_of_old_turns(play):
    moved, working = play(12 * GIB, link=5e8, disk=2e8)
    assert moved["ram"] > GIB and working > 0.95


def test_a_history_that_comes_and_goes_is_not_copied_down_each_time(play):
    moved, working = play(3.5 * GIB, link=4e9, disk=2e8)
    assert moved["device"] > moved["ram"] > 4 * GIB and working > 0.7
