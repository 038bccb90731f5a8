"""A mistake in a drafter only lowers acceptance, so its logits are compared with an oracle's."""

import contextlib
from dataclasses import replace

import pytest
import torch

from mag.formats import open_checkpoint
from mag.kernels.backends.select import open_backend
from mag.kernels.ir import ops
from mag.kernels.ir.control import NOTHING, PREVIOUS
from mag.kernels.runtime.step import Row
from mag.models import drafters, trace
from tests.support.drafter_oracles import oracle_of
from tests.support.drafters import PAIRS, mtp
from tests.support.engines import words
from tests.support.logits import DEVICES
from tests.support.steps import GREEDY, errors, executor_on, step

PROMPTS = words(122), words(3, seed=1)  # past the windows and near a page's end; and near the start
CHUNKS = 70, 1, 7, 44


def attached(kind, target, drafter):
    graph = trace(open_checkpoint(target, "none")).graph
    return drafters.attach(
        drafters.TargetModel("it", graph), kind, open_checkpoint(drafter, "none")
    )


def scoring(executor, draft):
    """A function for the logits behind two sessions' guesses, and the bonus if there is one."""
    picks = [op for op in draft.ops if isinstance(op, ops.Argmax)]
    groups = [op.logits for op in picks], [op.bonus for op in picks if op.bonus]
    keeping = replace(draft, picks=(*groups[0], *groups[1]))

    def scores():
        executor.draft([0, 1], keeping)
        step = executor._built[executor.shapes.drafting(2, draft), keeping]
        kept = dict(zip(keeping.picks, step.results(), strict=True))
        return [torch.cat([kept[value].cpu() for value in group], 1) for group in groups if group]

    return scores


def read_prompts(executor):
    """Each session's tokens, with the first one sampled."""
    texts = []
    for slot, prompt in enumerate(PROMPTS):
        executor.tables.open(slot, 0, GREEDY)
        at = 0
        for size in CHUNKS:
            if chunk := prompt[at : (at := at + size)]:
                sampled = step(executor, Row(slot, chunk, at >= len(prompt)))
        texts.append(prompt + sampled)
    return texts


def rounds(executor):
    """The sessions' tokens after the prompts, after verified steps, and after a plain one."""
    plain = read_prompts(executor)
    for _ in range(8):
        for text, token in zip(plain, step(executor, Row(0), Row(1)), strict=True):
            text.append(token)
    texts = read_prompts(executor)
    yield texts
    for accepted in ((0, 3), (3, 1)):
        rows = []
        for slot, right in enumerate(accepted):
            ahead = plain[slot][len(texts[slot]) :][:3]
            rows.append(Row(slot, [PREVIOUS, *(t ^ (i == right) for i, t in enumerate(ahead))]))
        executor.run(rows, shape := executor.shapes.verifying(2, 4))
        sampled = executor.sample().result()
        for slot, right in enumerate(accepted):
            kept = [t for t in sampled[slot * shape.tokens :][: shape.tokens] if t != NOTHING]
            assert kept == plain[slot][len(texts[slot]) :][: right + 1]
            texts[slot] += kept
        yield texts
    yield [[*text, t] for text, t in zip(texts, step(executor, Row(0), Row(1)), strict=True)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PAIRS)
@torch.no_grad()
def test_guesses_are_the_oracles_in_both_formats(pairs, name, device):
    pair, known = pairs(name), {}
    oracle = oracle_of(pair)
    for files in (pair.gguf, pair.hf):
        with contextlib.closing(open_backend(device, "f16")) as backend:
            executor = executor_on(backend, graph=attached(pair.kind, *files))
            *shorter, draft = executor.graph.drafts
            scores = scoring(executor, draft)
            for texts in rounds(executor):
                made, got = executor.draft([0, 1], draft), scores()
                for slot, (text, guesses) in enumerate(zip(texts, made, strict=True)):
                    if (key := (*text, *guesses)) not in known:
                        known[key] = oracle(text, guesses)
                    logits, bonus = known[key]
                    assert len(guesses) == draft.length == len(logits)
                    for ours, theirs in zip(got, (logits, bonus), strict=False):
                        assert errors(ours[slot], theirs).max() < 0.01
                    assert_best(guesses, logits, bonus, 16 if pair.kind == "dflash2" else None)
            for each in shorter[::3]:
                assert executor.draft([0, 1], each) == [own[: each.length] for own in made]
            executor.close()


@torch.no_grad()
def test_a_head_with_an_indexer_makes_the_oracles_first_guess_past_its_budget(tmp_path):
    pair = mtp(tmp_path, "qwen4exp")
    oracle = oracle_of(pair)
    with contextlib.closing(open_backend("cpu", "f16")) as backend:
        executor = executor_on(backend, graph=attached(pair.kind, *pair.hf))
        draft = executor.graph.drafts[0]
        for texts in rounds(executor):
            (logits,) = scoring(executor, draft)()
            assert errors(logits[0], oracle(texts[0], [0])[0]).max() < 0.01
        executor.close()


def assert_best(guesses, logits, bonus, among):
    """But for near ties."""
    least = logits.topk(among or logits.shape[1]).values[:, -1:]
    chosen, scores = torch.tensor(guesses)[:, None], logits + bonus
    rivals = scores.masked_fill(logits < least + 0.05, -torch.inf).amax(1, keepdim=True)
    assert (logits.gather(1, chosen) > least - 0.05).all()
    assert (scores.gather(1, chosen) > rivals - 0.05).all()
