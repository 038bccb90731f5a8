"""Replies: what is sampled, how it is streamed, and how it ends."""

import pytest

from mag.engine import SamplingOptions, Started, Usage
from mag.kernels.ir import reference
from mag.kernels.ir.control import PREVIOUS
from mag.kernels.runtime.executor import Executor
from tests.support.engines import (
    Script,
    ask,
    assert_pages_add_up,
    assert_same_logits,
    end_of_turn,
    inside,
    once_sampled,
    runner_of,
    send,
    send_together,
    words,
)


def test_a_reply_follows_the_reference(serve, family, device):
    engine, prompt = serve(family, device, kv="f16"), words(300)
    reply = ask(engine, prompt, 12, logprobs=3)
    logits = reference.ReferenceSession().forward(engine.model().graph, prompt + reply.tokens)
    for token, scores in zip(reply.sampled, logits[299:].log_softmax(-1), strict=False):
        assert token.logprob == pytest.approx(float(scores[token.id]), abs=0.05)
        assert token.logprob == pytest.approx(float(scores.max()), abs=0.05)
        assert len(token.alternatives) == 3 and token.alternatives[0] == (token.id, token.logprob)
    assert reply.events[0] == Started(0)
    assert (reply.finished.reason, reply.finished.usage) == ("length", Usage(300, 0, 12))


def test_batching_and_queueing_change_no_reply(serve, family, device):
    engine = serve(family, device)
    prompts = [words(length, seed=length) for length in (1, 63, 64, 65, 300, 700)]
    alone = [ask(engine, prompt, 70, logprobs=5, reuse_prefix=False) for prompt in prompts]
    for together, single in zip(send_together(engine, prompts, 70, logprobs=5), alone, strict=True):
        assert_same_logits(together, single)
    assert_pages_add_up(engine)


def test_a_seed_repeats_a_reply_and_none_does_not(serve):
    engine, prompt = serve(), words(20)
    first, again, other, free, free_again = (
        ask(engine, prompt, 40, SamplingOptions(temperature=2, seed=seed)).tokens
        for seed in (1, 1, 2, None, None)
    )
    assert first == again != other and free != free_again


def test_penalties_and_bias_reach_the_sampler(serve, device):
    engine, prompt = serve("llama", device), words(20)
    assert ask(engine, prompt, 5, SamplingOptions(0, logit_bias={7: 100})).tokens == [7] * 5
    fresh = ask(engine, prompt, 60, SamplingOptions(0, presence_penalty=1000)).tokens
    assert len(set(fresh)) == len(fresh) > 30


def test_a_stop_token_ends_the_reply_without_text(serve, family, device):
    engine = serve(family, device)
    script = [*b"done", end_of_turn(engine)]
    reply = ask(engine, words(10), 50, constraint=Script(script))
    assert (reply.tokens, reply.text, reply.finished.reason) == (script, "done", "stop")
    assert reply.finished.usage.output_tokens == 5


def test_text_comes_in_whole_characters_and_without_its_stop_string(serve):
    engine, script = serve(), "aé😀 EN END tail".encode()
    reply = ask(engine, words(10), 50, constraint=Script(script), stop_strings=("END",))
    assert [token.text for token in reply.sampled if token.text] == ["a", "é", "😀", " ", "EN "]
    assert (reply.finished.reason, reply.finished.stop_string) == ("stop_string", "END")


def test_what_was_held_back_comes_with_the_end(serve):
    reply = ask(serve(), words(10), 3, constraint=Script(b"aEN"), stop_strings=("END",))
    assert (reply.text, reply.finished.text, reply.finished.reason) == ("aEN", "EN", "length")


def test_a_constraint_binds_its_own_session_only(serve, device):
    engine = serve("qwen35", device)
    alone = ask(engine, words(30), 20, logprobs=5, reuse_prefix=False)
    free, bound = inside(
        engine,
        lambda: (
            send(engine, words(30), 20, logprobs=5),
            send(engine, words(30, 1), 9, constraint=Script(b"only this")),
        ),
    )
    assert bound.text == "only this"
    assert_same_logits(free, alone)


def test_a_reply_ends_where_the_context_does(serve):
    reply = ask(serve(context=100), words(90), None)
    assert (len(reply.tokens), reply.finished.reason) == (10, "length")


def test_a_cancelled_reply_ends_at_once_and_frees_its_slot(serve, family):
    engine = serve(family, sessions=1)
    reply = ask(engine, words(10), 3000, on_events=once_sampled(5, lambda r: r.handle.cancel()))
    assert reply.finished.reason == "cancelled" and len(reply.tokens) < 10
    reply.handle.cancel()
    assert ask(engine, words(10, 1)).finished.reason == "length"
    assert_pages_add_up(engine)


def test_decode_steps_are_queued_ahead_and_never_past_the_limit(serve, monkeypatch):
    monkeypatch.setattr(
        "mag.engine.scheduling.scheduler.MOST_AHEAD", 3
    )  # however fast this machine is
    engine, ahead, run = serve(), [], Executor.run

    def counted(executor, rows, shape):
        ahead.append(len(runner_of(engine)._steps))
        run(executor, rows, shape)

    monkeypatch.setattr(Executor, "run", counted)
    ask(engine, words(10), 20)
    assert len(ahead) == 20 and ahead[2:] == [2] * 18


def test_a_long_prompt_does_not_stall_a_decoding_session(serve, monkeypatch):
    engine, steps, run = serve(), [], Executor.run

    def noted(executor, rows, shape):
        prefills = any(len(row.tokens) > 1 for row in rows)
        steps.append("P" * prefills + "d" * any(PREVIOUS in row.tokens for row in rows))
        run(executor, rows, shape)

    monkeypatch.setattr(Executor, "run", noted)
    prefilling = []
    start = once_sampled(3, lambda _: prefilling.append(send(engine, words(2000, 1), 1)))
    decoder = ask(engine, words(10), 1000, on_events=start)
    assert prefilling[0].finished.reason == decoder.finished.reason == "length"
    assert steps.count("Pd") >= 8 and "P" not in steps[1:]


def test_fed_tokens_are_seeded_and_never_stop(serve):
    engine = serve()
    stopping = SamplingOptions(0, logit_bias={end_of_turn(engine): 100})
    assert len(ask(engine, words(10), 30, stopping, feed_seed=1).tokens) == 30
    one, again, two = (ask(engine, words(10), 30, feed_seed=s).tokens for s in (1, 1, 2))
    assert one == again != two
