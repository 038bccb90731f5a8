"""A run beside other requests is marked so, and no other is."""

import json
import threading

import pytest

from mag.bench import WORKLOADS, Benchmark, Local, Remote, history, to_markdown
from mag.bench.watch import Watch
from mag.engine import Engine, EngineOptions, Finished, Request
from mag.library import LocalModel
from mag.server import ServerOptions, ServerThread


def run(target, name="speed", neighbours=()):
    given = {"depth": "600", "sessions": "2", "tokens": "4"}
    return Benchmark(WORKLOADS[name], WORKLOADS[name].parse(given), target, neighbours).run()


@pytest.fixture(scope="module")
def url(engine):
    with ServerThread(engine, ServerOptions(port=0)) as server:
        yield server.url


@pytest.fixture
def intruder(engine, monkeypatch):
    """Sends one short request before each row, under the benchmark's own name."""

    def add(watch, row, add=Watch.add):
        ended = threading.Event()
        request = Request("tiny", [1, 2, 3], max_tokens=1, agent="bench")
        engine.submit(request, lambda events: isinstance(events[-1], Finished) and ended.set())
        assert ended.wait(120)
        add(watch, row)

    monkeypatch.setattr(Watch, "add", add)


@pytest.mark.parametrize(
    ("name", "where"),
    [("speed", "local"), ("load", "local"), ("prose", "remote"), ("agents", "remote")],
)
def test_a_benchmarks_own_requests_do_not_disturb_it(engine, url, name, where):
    done = run(Local(engine) if where == "local" else Remote(url), name)
    assert (done.state, done.other_requests, done.caveat) == ("done", 0, "")


@pytest.mark.parametrize(("name", "where"), [("speed", "local"), ("agents", "remote")])
def test_one_short_request_marks_the_run_wherever_it_goes(engine, url, intruder, name, where):
    done = run(Local(engine) if where == "local" else Remote(url), name)
    assert (done.state, done.other_requests) == ("disturbed", 1) and history() == [done]
    assert "State: disturbed" in to_markdown([done]) and "1 other request ran" in done.notes[-1]


def test_another_server_on_the_same_device_disturbs_it_too(model, url, intruder):
    with Engine(EngineOptions("cpu", sessions=4, tune=False, disk=0)) as own:
        own.add_model(LocalModel("tiny", model))
        assert run(Local(own), neighbours=[Remote(url)]).state == "disturbed"


def test_a_run_that_was_saved_before_there_was_a_mark_opens_as_clean(engine, results):
    run(Local(engine))
    [path] = results.iterdir()
    stored = json.loads(path.read_text())
    del stored["other_requests"]
    path.write_text(json.dumps(stored))
    assert [(old.state, old.caveat) for old in history()] == [("done", "")]
