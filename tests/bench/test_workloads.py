import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mag.bench import WORKLOADS, Benchmark, Local, history, prose, quality, recall, text
from mag.bench.client import TimedReply, decode_rate, prefill_rate
from mag.bench.local import LocalClient
from mag.engine import Engine, EngineOptions
from mag.errors import MagError
from mag.kernels.runtime.executor import Executor
from mag.library import LocalModel
from tests.support.logits import mean_kl, reference_logits
from tests.support.models import tiny_model
from tests.support.processes import wait_for


def benchmark(engine, name, **given):
    return Benchmark(WORKLOADS[name], WORKLOADS[name].parse(given), Local(engine))


def measured(engine, name, **given):
    run = benchmark(engine, name, **given).run()
    assert all(list(row) == [column.key for column in run.columns] for row in run.rows)
    return run


def test_prose_fills_the_depth_and_takes_nothing_from_the_cache(engine):
    before = engine.snapshot.totals.cached_tokens
    run = measured(engine, "prose", depth="600,600", tokens=8)
    assert all(570 < row["prompt_tokens"] <= 610 and row["prefill_tok_s"] > 0 for row in run.rows)
    wait_for(lambda: all(session.state == "resting" for session in engine.snapshot.sessions))
    assert engine.snapshot.totals.cached_tokens == before


def test_a_reply_counts_as_copied_only_where_it_follows_the_passage():
    passage = "one two three four five six seven eight"
    assert prose.faithfulness(passage, "one two three four") == 1
    assert prose.faithfulness(passage, "here it is: one two three") == 0.5
    assert prose.faithfulness(passage, "eight six two") == prose.faithfulness(passage, "") == 0


def test_rates_leave_out_cached_tokens_first_tokens_and_idle_time():
    def reply(first, last):
        return TimedReply("", 100, 20, 11, sent=0, first=first, last=last)

    assert prefill_rate([reply(1, 3), reply(2, 3)]) == 160 / 2
    assert decode_rate([reply(1, 3), reply(2, 4), reply(9, 11)]) == 30 / 5
    assert decode_rate([reply(1, 1)]) is None


def test_agents_fork_grow_to_the_depth_and_share_memory(engine):
    alone = measured(engine, "agents", depth=2400, sessions=1, tokens=8).rows[0]
    team = measured(engine, "agents", depth=2400, sessions=4, tokens=8).rows[0]
    assert alone["fork_ttft_s"] is None and team["fork_ttft_s"] > 0 and team["cached"] > 0.8
    assert 0 < team["bytes_per_agent"] < alone["bytes_per_agent"]
    agents = engine.snapshot.sessions[-4:]
    assert [agent.turn for agent in agents] == [7, 6, 5, 4]
    assert all(2300 < agent.context_tokens < 2500 for agent in agents)


def test_under_load_more_agents_than_slots_all_keep_nine_tenths_cached(engine):
    before = engine.snapshot.totals.output_tokens
    [row] = measured(engine, "load", depth=1000, sessions=10, tokens=6).rows
    assert (row["sessions"], row["cached"]) == (10, 0.9)
    assert row["total_tok_s"] > 0 and 0 < row["median_ttft_s"] <= row["worst_ttft_s"]
    warming, histories, turns = 8, 10 * 1, 10 * 4 * 6
    assert engine.snapshot.totals.output_tokens - before == warming + histories + turns


def test_the_load_sends_each_history_once_for_several_numbers_of_agents(engine):
    before = engine.snapshot.totals.output_tokens
    rows = measured(engine, "load", depth=1000, sessions="1,3", tokens=6).rows
    assert [(row["sessions"], row["cached"]) for row in rows] == [(1, 0.9), (3, 0.9)]
    assert engine.snapshot.totals.output_tokens - before == 8 + 3 + (1 + 3) * 4 * 6


def test_each_kind_of_text_is_scored_apart(engine):
    kinds = ["prose", "code", "legal", "tools"]
    rows = measured(engine, "quality", depth=40, tokens=8, kv="k8v4", text=",".join(kinds)).rows
    assert [row["text"] for row in rows] == kinds and len({row["kl"] for row in rows}) == 4


def test_facts_are_spread_evenly_and_only_the_first_number_of_an_answer_counts():
    hidden = recall.facts(10, seed=1)
    stack = recall.haystack(text.Ruler(0, 4.0), 10_000, hidden)
    places = [stack.index(f"{key} is {value}.") / len(stack) for key, value in hidden.items()]
    assert places == pytest.approx([0.05 + i / 10 for i in range(10)], abs=0.02)
    assert recall.is_right("It is 1,234,567.", 1234567)
    assert not recall.is_right("7654321 or 1234567", 1234567)
    assert not recall.is_right("12345678", 1234567)


def test_recall_scores_each_kv_type_by_position_and_then_reloads_the_model(engine, monkeypatch):
    chat = LocalClient.chat

    async def forgets_the_opening(client, messages, *arguments, **options):
        reply = await chat(client, messages, *arguments, **options)
        known = messages[0].text[len(messages[0].text) // 3 :]
        fact = re.search(rf"{' '.join(messages[-1].text[:-1].split()[-2:])} is \d+", known)
        return TimedReply(**vars(reply) | {"text": fact[0] if fact else ""})

    monkeypatch.setattr(LocalClient, "chat", forgets_the_opening)
    engine.load()
    run = measured(engine, "recall", depth=3000, questions=3, kv="f16,k8v4")
    figures = [(row["kv"], row["early"], row["middle"], row["late"]) for row in run.rows]
    assert figures == [("f16", 0, 1, 1), ("k8v4", 0, 1, 1)] and "kv" not in run.setup.settings
    wait_for(lambda: engine.snapshot.model("tiny").state == "ready")


def test_kl_and_top_1_follow_their_definitions():
    p, q = torch.tensor([[0.75, 0.25], [0.75, 0.25]]), torch.tensor([[0.75, 0.25], [0.25, 0.75]])
    row = quality.compare(p.log(), q.log() + 3, [0, 0])
    assert row["kl"] == pytest.approx(math.log(3) / 4) and row["top1"] == 0.5
    assert row["perplexity_ratio"] == pytest.approx(math.sqrt(3))


def test_quality_finds_the_loss_that_the_reference_finds(tmp_path):
    path = tiny_model(tmp_path, "llama", "hf")
    with Engine(EngineOptions("cpu", quantize="q4", activations="f16", tune=False)) as engine:
        served = engine.add_model(LocalModel("tiny", path))
        run = measured(engine, "quality", depth=300, tokens=32, kv="f16")
    tokens = quality.tokens_of(served.tokenizer, "prose", 332)[:-1]
    exact, rough = (reference_logits(path, tokens, kind)[-32:] for kind in ("none", "q4"))
    assert run.rows[0]["kl"] == pytest.approx(mean_kl(exact, rough), rel=0.05)
    assert "16-bit activations and f16 KV" in run.notes[0]


def test_a_gguf_file_is_its_own_baseline_and_the_run_says_so(model):
    with Engine(EngineOptions("cpu", activations="f16", tune=False)) as engine:
        engine.add_model(LocalModel("tiny", model))
        run = measured(engine, "quality", depth=100, tokens=16)
    f16, k8v8, k8v4 = (row["kl"] for row in run.rows)
    assert f16 == 0 < k8v8 < k8v4 and "baseline is tiny" in run.notes[0]


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("speed", {"depth": "1,x"}, "--depth must be"),
        ("speed", {"sessions": 0}, "--sessions must be"),
        ("speed", {"questions": 3}, "takes no --questions"),
        ("prose", {"depth": 4096}, "do not fit"),
        ("agents", {"depth": 512}, "at least 1056"),
        ("recall", {"kv": "f16,q2"}, "--kv must be"),
        ("quality", {"baseline": "./missing.gguf"}, "missing.gguf"),
    ],
)
def test_what_cannot_be_measured_is_refused_and_not_stored(engine, name, given, cause):
    with pytest.raises(MagError, match=cause):
        benchmark(engine, name, **given).run()
    assert history() == []


@pytest.mark.parametrize("name", ["speed", "prose"])
def test_cancelling_ends_the_requests_and_keeps_the_rows(engine, monkeypatch, name):
    job = benchmark(engine, name, depth="300,3000", tokens=8)
    step, reached, released = Executor.run, threading.Event(), threading.Event()

    def stalls(executor, rows, shape):
        if job.rows:
            reached.set()
            released.wait(60)
        step(executor, rows, shape)

    monkeypatch.setattr(Executor, "run", stalls)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job.run)
        assert reached.wait(60) and job.progress.share == 0.5
        job.cancel()
        run = running.result(30)
    released.set()
    assert run.state == "cancelled" and len(run.rows) == 1 and history() == [run]
    wait_for(lambda: any(s.finish_reason == "cancelled" for s in engine.snapshot.sessions))
