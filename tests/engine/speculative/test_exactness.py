"""Whatever is drafted, a reply is the one that plain steps give."""

import itertools

import pytest

from mag.engine import SamplingOptions
from mag.engine.commands import Release
from mag.engine.speculative.draft_model import DraftModel
from mag.engine.speculative.drafter import Drafter
from mag.errors import MagError
from mag.formats.tokenizer import Tokenizer
from mag.kernels.ir.graph import Shape
from tests.support.engines import (
    GREEDY,
    Script,
    ask,
    assert_as_cold,
    assert_pages_add_up,
    end_of_turn,
    runner_of,
    send_together,
    settle,
    words,
)

pytestmark = pytest.mark.usefixtures("eager")

SAMPLED = SamplingOptions(temperature=1.5, top_k=40, presence_penalty=0.5, seed=3)
either_sampling = pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])


class Oracle(Drafter):
    """Knows the replies, and spoils each draft one place later than the one before."""

    name = "oracle"

    def __init__(self, replies, length, spoil):
        self._replies, self._length = replies, length
        self._wrong = itertools.cycle(range(length + 1) if spoil else [length])

    def grades(self, seq):
        return [0] * self._length

    def draft(self, seqs, counts):
        wrong, drafts = next(self._wrong), []
        for seq, count in zip(seqs, counts, strict=True):
            ahead = [*self._replies[tuple(seq.prompt)][seq.output_tokens :], *[40] * count]
            drafts.append([token ^ (i == wrong) for i, token in enumerate(ahead[:count])])
        return drafts


def foretell(engine, replies, length=6, spoil=True):
    runner_of(engine).speculator.drafters = [Oracle(replies, length, spoil)]


def draft_stats(engine):
    totals = settle(engine).totals
    return totals.drafted_tokens, totals.accepted_tokens


@either_sampling
@pytest.mark.parametrize("family", ["llama", "qwen35", "gemma4", "nemotron_h", "lfm2", "qwen4exp"])
def test_a_rejection_at_every_position_changes_nothing(serve, family, device, sampling):
    """In 4-bit KV, a rounding can tip a value into the next code, and that can change a sample."""
    # Most of its greedy replies have a tie within 0.3% of the logits' spread. This one has 6%.
    seed = 558 if family == "qwen4exp" and sampling is GREEDY else 0
    engine, prompt = serve(family, device, kv="f16"), words(50, seed)
    plain = ask(engine, prompt, 90, sampling, logprobs=2)
    foretell(engine, {tuple(prompt): plain.tokens})
    drafted = ask(engine, prompt, 90, sampling, logprobs=2)
    assert drafted.tokens == plain.tokens and drafted.finished.reason == "length"
    scores = [[token.logprob for token in reply.sampled] for reply in (drafted, plain)]
    assert scores[0] == pytest.approx(scores[1], abs=0.05)
    made, accepted = draft_stats(engine)
    assert 0.4 * made < accepted < 0.6 * made and made > 100
    runner_of(engine).speculator.drafters = []
    assert assert_as_cold(engine, [*prompt, *plain.tokens, 50]).cached == 139


def test_sessions_verify_together_and_end_apart(serve, family, device):
    """On a GPU, batching or a rounding into 4-bit KV can turn a near tie, so both are taken out.

    `tests/parity/test_batching.py` compares the logits there, with 4-bit KV too. A verify step
    rounds in its own way, so these prompts' replies have no tie within 0.2% of the logits' spread.
    """
    engine = serve(family, device, kv="k8v4" if device == "cpu" else "f16")
    prompts = [words(20, seed=4), words(50, seed=3), words(80, seed=4)]
    engine.load()
    runner_of(engine).speculator.drafters = []
    plain = [reply.tokens for reply in send_together(engine, prompts, 40, SAMPLED)]
    foretell(engine, dict(zip(map(tuple, prompts), plain, strict=True)))
    assert [reply.tokens for reply in send_together(engine, prompts, 40, SAMPLED)] == plain
    assert draft_stats(engine)[1] > 50
    assert_pages_add_up(engine)


def test_a_stop_token_among_the_drafts_ends_the_reply_and_leaves_its_state(serve, family, device):
    engine, prompt = serve(family, device), words(50)
    engine.load()
    script = [*words(20, seed=1), end_of_turn(engine)]
    foretell(engine, {tuple(prompt): script}, 15, spoil=False)
    reply = ask(engine, prompt, 60, constraint=Script(script))
    assert (
        reply.tokens == script and reply.finished.reason == "stop" and draft_stats(engine)[1] > 10
    )
    runner_of(engine).speculator.drafters = []
    assert assert_as_cold(engine, [*prompt, *script, 50]).cached == 70


def test_a_stop_string_among_the_drafts_ends_the_reply(serve, family):
    engine, prompt = serve(family), words(50)
    engine.load()
    script = engine.model().tokenizer.encode("one two three STOP four five", special=False)
    foretell(engine, {tuple(prompt): script}, 15, spoil=False)
    reply = ask(engine, prompt, 60, constraint=Script(script), stop_strings=("STOP",))
    assert reply.text == "one two three " and draft_stats(engine)[1] > 5
    runner_of(engine).speculator.drafters = []
    assert_as_cold(engine, [*prompt, *reply.tokens, 50])


def test_a_draft_that_a_constraint_forbids_is_rejected(serve):
    engine, prompt, script = serve(), words(50), words(20, seed=1)
    foretell(engine, {tuple(prompt): ask(engine, prompt, 20).tokens}, spoil=False)
    assert ask(engine, prompt, 20, constraint=Script(script)).tokens == script


def test_drafts_stop_at_the_end_of_the_context(serve, family):
    engine, prompt = serve(family, context=64), words(50)
    plain = ask(engine, prompt, None).tokens
    foretell(engine, {tuple(prompt): plain}, 15, spoil=False)
    assert ask(engine, prompt, None).tokens == plain and len(plain) == 14


def test_forced_tokens_are_drafted(serve):
    engine, script = serve(draft="suffix"), words(40, seed=1)
    assert ask(engine, words(9), 40, constraint=Script(script)).tokens == script
    session = settle(engine).sessions[0]
    assert session.drafter == "grammar" and session.accepted_tokens == session.drafted_tokens > 25


@either_sampling
def test_a_model_that_drafts_for_itself_is_always_right(serve, local_model, family, sampling):
    sampling = SamplingOptions(sampling.temperature, seed=3)  # a drafter applies no penalties
    engine, prompt = serve(family, draft=str(local_model(family).path)), words(300)
    engine.load()
    speculator = runner_of(engine).speculator
    speculator.drafters = speculator.drafters[-1:]
    for turn in range(2):
        reply = ask(engine, prompt, 40, sampling)
        assert reply.tokens == ask(serve(family), prompt, 40, sampling).tokens
        made, accepted = draft_stats(engine)
        assert accepted == made > 20 * (turn + 1)
        prompt = [*prompt, *reply.tokens, *words(5)]


def test_a_smaller_model_recovers_from_rejections(serve, local_model, family, monkeypatch):
    """It is the model itself, so each draft must be right until the test spoils it."""
    hot, prompts = SamplingOptions(temperature=2, seed=1), [words(30, seed=i) for i in range(2)]
    plain = {tuple(p): ask(serve(family), p, 60, hot).tokens for p in prompts}
    draft, right = DraftModel.draft, []

    def spoilt(self, seqs, counts):
        drafts = draft(self, seqs, counts)
        for seq, own in zip(seqs, drafts, strict=True):
            right.append(own == plain[tuple(seq.prompt)][seq.output_tokens :][: len(own)])
            own[len(right) % len(own)] ^= 1
        return drafts

    monkeypatch.setattr(DraftModel, "draft", spoilt)
    engine = serve(family, draft=str(local_model(family).path))
    assert [reply.tokens for reply in send_together(engine, prompts, 60, hot)] == [*plain.values()]
    assert len(right) > 15 and all(right)
    assert settle(engine).memory.weights == 2 * runner_of(engine).executor.runtime.weight_bytes
    engine.command(Release())
    assert settle(engine).memory.evictable == 0


def test_a_model_with_another_vocabulary_is_refused(serve, local_model, monkeypatch):
    tokens = iter([[1], [2]])
    monkeypatch.setattr(Tokenizer, "encode", lambda *_, **__: next(tokens))
    with pytest.raises(MagError, match="vocabularies differ"):
        serve(draft=str(local_model("llama", seed=1).path))


def test_no_verifying_step_is_built_while_a_prompt_is_read(serve, monkeypatch):
    engine, prompt = serve(), words(50)
    plain = ask(engine, prompt, 200).tokens
    foretell(engine, {tuple(prompt): plain}, spoil=False)
    runner, phases = runner_of(engine), []
    compile = runner.executor.compile

    def watched(shape, draft=None):
        if isinstance(shape, Shape):
            phases.append({seq.phase for seq in runner.running})
        return compile(shape, draft)

    monkeypatch.setattr(runner.executor, "compile", watched)
    runner.speculator.drafters[0]._replies[tuple(long := words(1500, seed=1))] = []
    assert send_together(engine, [prompt, long], 200)[0].tokens == plain
    assert phases and not any("prefill" in seen for seen in phases)
