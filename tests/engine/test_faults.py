"""Bad requests are refused at once, and a fault fails requests without hanging any."""

import math
import subprocess
import sys

import numpy as np
import pytest

from mag.engine import (
    Engine,
    EngineOptions,
    EngineStoppedError,
    InvalidRequestError,
    PromptTooLongError,
    QueueFullError,
    SamplingOptions,
    UnknownModelError,
)
from mag.engine.commands import Pause, Release, Tune, Unload
from mag.engine.reporting.publisher import StatusPublisher
from mag.engine.scheduling.validation import resolved_sampling
from mag.errors import MagError
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.runtime.executor import Executor
from tests.support.engines import (
    Script,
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


@pytest.fixture
def unstarted(local_model):
    engine = Engine(EngineOptions("cpu", context=100, queue=2))
    engine.add_model(local_model("llama"))
    return engine


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [1, -1]}, "between 0 and"),
        ({"prompt": [10**30]}, "between 0 and"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logprobs": 21}, "logprobs"),
        ({"stop_strings": ("x" * 2000,)}, "stop strings"),
        ({"sampling": SamplingOptions(temperature=math.nan)}, "temperature"),
        ({"sampling": SamplingOptions(top_p=1.5)}, "top_p"),
        ({"sampling": SamplingOptions(repetition_penalty=0)}, "repetition_penalty"),
        ({"sampling": SamplingOptions(logit_bias={10**6: 1})}, "logit_bias"),
    ],
)
def test_a_bad_request_is_refused_by_its_cause(unstarted, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        send(unstarted, **{"prompt": [1]} | fields)


def test_limits_and_unknown_names_are_refused_at_once(unstarted):
    for length, limit in ((100, 99), (5000, 100)):
        with pytest.raises(PromptTooLongError) as refusal:
            send(unstarted, words(length))
        assert (refusal.value.tokens, refusal.value.limit) == (length, limit)
    with pytest.raises(UnknownModelError):
        send(unstarted, [1], model="other")
    for command in (Pause("7"), Unload("other"), Tune(seconds=-1)):
        with pytest.raises(MagError):
            unstarted.command(command)
    queued = [send(unstarted, words(99)), send(unstarted, [1])]
    with pytest.raises(QueueFullError):
        send(unstarted, [1])
    unstarted.stop()
    assert [reply.finished.reason for reply in queued] == ["cancelled"] * 2
    with pytest.raises(EngineStoppedError):
        send(unstarted, [1])


def test_a_token_that_the_model_suppresses_cannot_be_asked_for():
    bias = resolved_sampling(SamplingOptions(logit_bias={7: 100}), {}, 100, [7, 500]).logit_bias
    assert bias.keys() == {7} and bias[7] <= -100


def test_a_request_s_values_come_before_the_model_s_and_those_before_mag_s():
    own = {"temperature": 0.6, "top_k": 20, "min_p": 7}
    sampling = resolved_sampling(SamplingOptions(top_k=-1), own, 100)
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) == (
        0.6,
        0,
        0.95,
        0,
    )
    usual = resolved_sampling(SamplingOptions(), {}, 100)
    assert (usual.temperature, usual.top_k) == (0.8, 40)


def test_a_stop_cancels_running_and_waiting_requests(serve):
    engine = serve(sessions=1)
    replies = send_together(engine, [[1], [2]], 4000, on_events=lambda _: engine._core.stop())
    assert [reply.finished.reason for reply in replies] == ["cancelled"] * 2
    engine.stop()
    assert engine.snapshot.health == "stopped" and engine.snapshot.memory.held == 0


def test_a_fault_in_a_step_fails_the_model_s_requests_and_the_next_one_works(serve, monkeypatch):
    engine = serve(sessions=1)

    def break_it(_):
        monkeypatch.setattr(Executor, "sample", lambda *_: 1 / 0)

    for reply in send_together(engine, [[1], [2]], 50, on_events=once_sampled(3, break_it)):
        assert reply.finished.error == "internal error (division by zero)"
    snapshot = settle(engine)
    assert (snapshot.health, snapshot.totals.errors, state_of(engine)) == ("ok", 2, "failed")
    assert snapshot.error == snapshot.models[0].error == reply.finished.error
    monkeypatch.undo()
    assert ask(engine, [1]).finished.reason == "length"
    assert engine.snapshot.models[0].error is None


def test_a_fault_in_the_engine_itself_fails_everything_and_shows(serve, monkeypatch):
    engine = serve(sessions=1)
    break_it = once_sampled(
        3, lambda _: monkeypatch.setattr(StatusPublisher, "publish", lambda *_: 1 / 0)
    )
    for reply in send_together(engine, [[1], [2], [3]], 50, on_events=break_it)[1:]:
        assert "the engine failed: internal error (division" in reply.finished.error
    assert engine.snapshot.health == "failed" and "division by zero" in engine.snapshot.error
    with pytest.raises(EngineStoppedError, match="failed"):
        engine.load()


@pytest.mark.parametrize("during", ["a step", "a load"])
def test_a_lost_device_fails_everything_and_asks_for_a_restart(serve, monkeypatch, during):
    engine = serve(sessions=1)

    def lost(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nSome advice")

    def lose(_):
        for name in ("fence", "free_bytes", "idle", "close"):
            monkeypatch.setattr(CpuBackend, name, lost)
        monkeypatch.setattr(Executor, "close", lost)

    if during == "a load":
        monkeypatch.setattr(Executor, "build", lambda *_: lost(lose(_)))
    replies = send_together(engine, [[1], [2]], 50, on_events=once_sampled(3, lose))
    for reply in replies:
        assert reply.finished.error.endswith("memory access was encountered); restart mag")
        assert engine.snapshot.health == "failed"
    with pytest.raises(EngineStoppedError, match="restart mag"):
        send(engine, [1])


def test_a_failed_transfer_reaches_its_model_whoever_waits_for_it(serve, monkeypatch):
    engine, later = serve(ram=1 << 24), []
    ask(engine, words(200))
    engine.command(Release())
    settle(engine)
    monkeypatch.setattr("mag.engine.cache.tiers._copy", lambda *_: 1 / 0)
    runner = runner_of(engine)
    restore = runner.cache.tiers.restore

    def restore_while_another_makes_room(*arguments):
        restore(*arguments)
        with pytest.raises(ZeroDivisionError) as seen:
            runner.cache.evictor.settle()
        later.append(seen.type)

    monkeypatch.setattr(runner.cache.tiers, "restore", restore_while_another_makes_room)
    assert "division by zero" in ask(engine, words(200)).finished.error and later
    assert ask(engine, words(200)).finished.reason == "length"


@pytest.mark.usefixtures("eager")
def test_a_kernel_that_does_not_compile_costs_the_load_or_only_the_drafts(serve, monkeypatch):
    engine, build, refused = serve(draft="suffix"), Executor.build, []

    def build_unless(executor, shape, draft=None):
        if shape.verify or not refused:
            refused.append(shape)
            raise MagError("kernel matmul failed to compile")
        build(executor, shape, draft)

    monkeypatch.setattr(Executor, "build", build_unless)
    assert ask(engine, [1]).finished.error == "kernel matmul failed to compile"
    assert (settle(engine).health, engine.snapshot.memory.held) == ("ok", 0)
    repeating = SamplingOptions(logit_bias={97: 100})
    assert ask(engine, [97] * 40, 40, repeating).tokens == [97] * 40
    assert any(shape.verify for shape in refused) and len(set(refused)) == len(refused)


def test_a_device_that_is_not_there_fails_the_load_by_name(serve):
    engine = serve(device="abacus")
    assert "unknown device 'abacus'" in ask(engine, [1]).finished.error
    assert state_of(engine) == "failed"


@pytest.mark.parametrize("method", ["mask", "accept", "nothing allowed"])
def test_a_failing_constraint_ends_only_its_own_request(serve, method):
    engine, broken = serve(), Script(b"abc")
    if method == "nothing allowed":
        broken.mask = lambda: np.zeros(1, np.int32)
    else:
        setattr(broken, method, lambda *_: 1 / 0)
    bad, good = inside(engine, lambda: (send(engine, [1], constraint=broken), send(engine, [2])))
    assert "the output constraint failed" in bad.finished.error
    assert good.finished.reason == "length" and engine.snapshot.error is None


def test_a_failing_sink_cancels_only_its_own_request(serve):
    engine = serve()
    send(engine, [1], 4000, on_events=lambda _: 1 / 0)
    until(lambda: [s.finish_reason for s in engine.snapshot.sessions] == ["cancelled"])
    assert ask(engine, [2]).finished.reason == "length"


def test_serving_a_model_s_headers_does_not_import_torch(local_model):
    script = (
        "import sys, pathlib; from mag.engine import Engine; from mag.library import LocalModel\n"
        "with Engine() as engine: engine.add_model(LocalModel('m', pathlib.Path(sys.argv[1])))\n"
        "assert engine.snapshot.models and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, local_model("llama").path], check=True)
