"""The stages of a split model work at once, and no reply changes for that."""

import pytest

from mag.engine import SamplingOptions
from mag.kernels.runtime.launches.overlap import StageQueue
from mag.library import LocalModel
from tests.engine.test_any_order import Agents
from tests.support.engines import (
    Script,
    ask,
    assert_pages_add_up,
    inside,
    runner_of,
    send,
    settle,
    words,
)
from tests.support.models import FAMILIES, tiny_model

PAIRS = ["cpu,cpu", *(pytest.param(d, marks=pytest.mark.gpu) for d in ("cuda,cpu", "cuda,cuda"))]


@pytest.fixture
def together(monkeypatch):
    """For each step that enters the first stage, the rows of the steps that the others have."""
    seen, submit = [], StageQueue.submit

    def recorded(queue, flight):
        submit(queue, flight)
        seen.append([other.rows for other in queue._held if other])

    monkeypatch.setattr(StageQueue, "submit", recorded)
    return seen


@pytest.mark.parametrize("devices", PAIRS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompts_chunks_follow_each_other_through_the_stages(
    serve, together, caplog, family, devices
):
    prompt, options = words(1500 if devices == "cpu,cpu" else 4000), {"kv": "f16", "disk": 0}
    whole = ask(serve(family, devices.partition(",")[0], **options), prompt, 6)
    assert ask(serve(family, devices, **options), prompt, 6).tokens == whole.tokens
    if family == "gemma4":  # its later layers read the KV of earlier ones
        alike = len(set(devices.split(","))) == 1  # only those would have gained
        assert not together and ("take turns" in caplog.text) == alike
    elif devices == "cpu,cpu":
        assert sum(len(steps) == 2 for steps in together) >= 3


@pytest.mark.parametrize("stages", [2, 3])
def test_many_sessions_decode_in_groups_also_under_constraints(
    serve, together, tmp_path, family, stages
):
    layers = {"num_hidden_layers": 6, "layer_types": ["linear_attention", "full_attention"] * 3}
    deep = tiny_model(
        tmp_path, family, settings=layers if family == "qwen35" else {"num_hidden_layers": 6}
    )
    results = []
    for devices in ("cpu", ",".join(["cpu"] * stages)):
        engine = serve(family, devices, kv="f16", disk=0, sessions=16)
        engine.add_model(LocalModel("deep", deep))
        engine.load()

        def start(engine=engine):
            return [
                send(
                    engine,
                    words(20 + 90 * (i % 4), i),
                    30 + 3 * i,
                    SamplingOptions(temperature=i % 2, seed=i, repetition_penalty=1 + i % 3 / 9),
                    constraint=Script(words(25, i)) if i % 3 == 0 else None,
                )
                for i in range(14)
            ]

        results.append([reply.tokens for reply in inside(engine, start)])
        assert_pages_add_up(engine)
    assert results[0] == results[1] and runner_of(engine).executor.split.even
    decoding = [s for s in together if all(len(row.tokens) == 1 for rows in s for row in rows)]
    assert sum(len(steps) == stages for steps in decoding) > 30


@pytest.mark.parametrize("draft", ["off", "suffix"])
@pytest.mark.usefixtures("eager")
def test_any_order_of_events_with_steps_in_flight(serve, together, family, draft, monkeypatch):
    class Unwatched(Agents):  # asking for log-probabilities would empty the stages at each step
        def submit(self, opening=()):
            prompt = [*opening, *self._more(), *self._more()][:1200]
            marks = (self.random.randrange(len(prompt) + 1),)
            reply = send(self.engine, prompt, self.random.randint(1, 200), resume_points=marks)
            self.sent.append((prompt, reply))

    monkeypatch.setattr("mag.engine.execution.micro_batches._LEAST_GROUP", 1 + (draft != "off"))
    engine = serve(family, "cpu,cpu", kv="f16", ram=10**9, draft=draft, sessions=6)
    agents = Unwatched(engine, 5)
    agents.run(80, monkeypatch)
    inside(engine, agents.resume)
    whole = serve(family, kv="f16", disk=0)
    for prompt, reply in agents.sent:
        assert reply.finished.reason in ("length", "cancelled", "stop")
        if count := len(reply.tokens):
            cold = ask(whole, prompt + reply.tokens[:-1], 1, logprobs=2, reuse_prefix=False)
            scores = dict(cold.sampled[0].alternatives)
            assert scores.get(reply.tokens[count - 1], -9) > max(scores.values()) - 0.01
    assert settle(engine).error is None and sum(len(steps) == 2 for steps in together) > 50
    assert_pages_add_up(engine)
