"""A prompt's own log-probabilities, and one prefill for the requests that share a prompt."""

import functools

import pytest
import torch

from mag.engine import Engine, EngineOptions, InvalidRequestError, SamplingOptions, Scored, Token
from mag.engine.execution import scoring
from mag.engine.scheduling.scheduler import MOST_SCORED
from mag.kernels.runtime.executor import Executor
from mag.library import LocalModel
from tests.support import drafters
from tests.support.engines import (
    Reply,
    Script,
    ask,
    assert_as_cold,
    assert_pages_add_up,
    request,
    runner_of,
    send,
    words,
)
from tests.support.models import tiny_model
from tests.support.oracles import transformers_logits

PROMPT = words(600)
EXACT = {"kv": "f16", "quantize": "none"}
ROUNDING = 0.05  # a score of the wrong position or context is off by about 3


@pytest.fixture(scope="module")
def local_model(tmp_path_factory):
    """As folders, which transformers reads too."""

    @functools.cache
    def local_model(family):
        return LocalModel(family, tiny_model(tmp_path_factory.mktemp("model"), family, "hf"))

    return local_model


@pytest.fixture
def steps(monkeypatch):
    """Each step's shape, and its count of tokens."""
    seen, run = [], Executor.run

    def recording(self, rows, shape):
        seen.append((shape, sum(len(row.tokens) for row in rows)))
        run(self, rows, shape)

    monkeypatch.setattr(Executor, "run", recording)
    return seen


def scores_of(reply):
    return [t for event in reply.events if isinstance(event, Scored) for t in event.tokens]


def assert_as_transformers(engine, reply, prompt=PROMPT):
    expected = transformers_logits(engine.model().path, prompt).log_softmax(-1)[:-1]
    scores, kinds = scores_of(reply.wait()), list(map(type, reply.events))
    assert [token.id for token in scores] == prompt[1:]
    assert Scored not in kinds[kinds.index(Token) :]
    own = expected.gather(1, torch.tensor(prompt[1:])[:, None]).flatten().tolist()
    assert [token.logprob for token in scores] == pytest.approx(own, abs=ROUNDING)
    for token, row in zip(scores, expected, strict=True):
        ids, logprobs = zip(*token.alternatives, strict=True)
        assert logprobs == pytest.approx(row.topk(2).values.tolist(), abs=ROUNDING)
        assert logprobs == pytest.approx(row[list(ids)].tolist(), abs=ROUNDING)


@pytest.mark.parametrize("family", ["llama", "qwen35", "gemma4"])
def test_scores_are_those_of_transformers_whatever_is_cached(serve, family, device, steps):
    engine = serve(family, device, **EXACT)
    ask(engine, PROMPT[:150])
    for _ in ("a part is cached", "all is"):
        reply = ask(engine, PROMPT, prompt_logprobs=2, logprobs=5)
        assert_as_transformers(engine, reply)
        assert reply.cached == 0
    assert (
        max(shape.tokens for shape, _ in steps if getattr(shape, "every_token", 0)) <= MOST_SCORED
    )
    assert_as_cold(engine, PROMPT, reply)
    assert assert_as_cold(engine, PROMPT).cached == len(PROMPT) - 1
    assert_pages_add_up(engine)


@pytest.mark.parametrize("reuse_prefix", [True, False])
def test_a_preempted_prompt_scores_each_token_once(serve, family, reuse_prefix):
    engine, preempted_at, prompt = serve(family, **EXACT), [], words(1100)

    def preempt(reply):
        if scores_of(reply) and not preempted_at:
            runner_of(engine).suspend(seq := runner_of(engine).running[0])
            preempted_at.append(seq.num_scheduled)

    ask(engine, prompt)
    reply = send(engine, prompt, prompt_logprobs=2, reuse_prefix=reuse_prefix, on_events=preempt)
    assert_as_transformers(engine, reply, prompt)
    assert 0 < preempted_at[0] < len(prompt) - 1
    assert_pages_add_up(engine)


def test_scoring_takes_turns_with_other_requests(serve, family):
    engine = serve(family, **EXACT)
    decoding = send(engine, words(9, 1), 60, logprobs=5)
    prompts, replies = [PROMPT, words(300, 2), PROMPT[:200]], [Reply(), Reply(), Reply()]
    wishes = [{"prompt_logprobs": 2}, {"logprobs": 5}, {"prompt_logprobs": 2}]
    requests = [request(engine, p, **wish) for p, wish in zip(prompts, wishes, strict=True)]
    engine.submit_together(list(zip(requests, replies, strict=True)))
    assert_as_transformers(engine, replies[0])
    assert_as_transformers(engine, replies[2], prompts[2])
    assert not scores_of(assert_as_cold(engine, prompts[1], replies[1].wait()))
    assert len(decoding.tokens) == 60


@pytest.mark.parametrize("name", ["mtp-qwen35moe", "assistant", "dflash"])
def test_a_learned_drafter_in_the_graph_changes_no_score(tmp_path, name):
    pair, replies = drafters.PAIRS[name](tmp_path), []
    for draft in ("off", "mtp" if pair.kind == "mtp" else str(pair.gguf[1])):
        options = EngineOptions("cpu", draft=draft, tune=False, activations="f16", disk=0)
        with Engine(options) as engine:
            engine.add_model(LocalModel("target", pair.gguf[0]))
            replies.append(ask(engine, PROMPT[:300], prompt_logprobs=0))
    plain, drafted = ([token.logprob for token in scores_of(reply)] for reply in replies)
    assert len(plain) == 299 and drafted == pytest.approx(plain, abs=ROUNDING)


def test_without_memory_for_logits_a_prompt_is_scored_token_by_token(serve, monkeypatch, steps):
    monkeypatch.setattr(scoring, "_SHARE", 0)
    engine = serve(**EXACT)
    assert_as_transformers(engine, ask(engine, PROMPT[:70], 1, prompt_logprobs=2), PROMPT[:70])
    assert [count for _, count in steps][-70:] == [1] * 70


def test_one_token_has_no_score_and_alternatives_are_limited(serve):
    engine = serve()
    reply = ask(engine, [40], prompt_logprobs=0)
    assert len(reply.tokens) == 8 and not scores_of(reply)
    with pytest.raises(InvalidRequestError, match="prompt_logprobs"):
        ask(engine, [40], prompt_logprobs=21)


def test_scores_that_are_not_finite_fail_the_request(serve, monkeypatch):
    engine, logits = serve(), Executor.logits
    with monkeypatch.context() as patch:
        patch.setattr(Executor, "logits", lambda self: logits(self) * torch.nan)
        reply = ask(engine, PROMPT, prompt_logprobs=0)
    assert "not finite" in reply.finished.error and not scores_of(reply)
    assert_pages_add_up(engine)


@pytest.mark.parametrize("length", [2, 9, 300])
@pytest.mark.parametrize("first", [{}, {"prompt_logprobs": 0}])
def test_requests_sent_together_compute_their_prompt_once(serve, family, steps, length, first):
    """Each computes only the last token again, for its own logits. Six do not fit in one batch."""
    engine, prompt, replies = serve(family), words(length), [Reply() for _ in range(6)]
    engine.load()
    steps.clear()
    requests = [request(engine, prompt, 4, logprobs=5, **({} if i else first)) for i in range(6)]
    engine.submit_together(list(zip(requests, replies, strict=True)))
    assert [reply.cached for reply in replies] == [0] + [length - 1] * 5
    assert sum(count for _, count in steps) == length - 1 + 6 * 4
    cold = ask(engine, prompt, 4, reuse_prefix=False).tokens
    assert [reply.tokens for reply in replies] == [cold] * 6
    assert_pages_add_up(engine)


def test_a_request_may_add_stop_tokens(serve):
    reply = ask(serve(), [40], constraint=Script(b"ab|c"), stop_tokens=frozenset(b"|"))
    assert (reply.text, reply.finished.reason) == ("ab", "stop")


def test_a_text_limit_ends_a_reply_and_leaves_a_sound_cache(serve, family):
    class ThreeTokens:
        reached, seen = False, 0

        def push(self, text):
            self.seen += 1
            self.reached = self.seen >= 3
            return "" if self.reached else text

    engine, letters = serve(family), SamplingOptions(temperature=0, logit_bias={97: 100})
    reply = ask(engine, PROMPT[:50], 40, letters, text_limit=ThreeTokens())
    assert (reply.text, reply.finished.reason, len(reply.tokens)) == ("aa", "length", 3)
    assert assert_as_cold(engine, [*PROMPT[:50], *b"aaab"]).cached >= 49
