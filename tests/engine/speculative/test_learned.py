"""Learned drafters in the real engine."""

import contextlib

import numpy as np
import pytest

from mag.engine import Engine, EngineOptions, SamplingOptions
from mag.engine.speculative.learned import LearnedDrafter
from mag.library import LocalModel
from tests.support import drafters
from tests.support.engines import (
    ask,
    assert_pages_add_up,
    runner_of,
    send_together,
    settle,
    words,
)
from tests.support.models import tiny_model

pytestmark = pytest.mark.usefixtures("eager")

SAMPLED = SamplingOptions(temperature=1.5, top_k=40, seed=3)


@pytest.fixture
def start(store_folder):
    """Starts an engine in which the learned drafter has no rivals."""
    with contextlib.ExitStack() as running:

        def start(target, draft, device="cpu", **options):
            usual = {"tune": False, "activations": "f16", "sessions": 4, "store": store_folder}
            engine = Engine(EngineOptions(device, draft=str(draft), **usual | options))
            engine.add_model(LocalModel("target", target))
            running.enter_context(engine).load()
            speculator = runner_of(engine).speculator
            speculator.drafters = [d for d in speculator.drafters if isinstance(d, LearnedDrafter)]
            return engine

        yield start


@pytest.fixture
def guesses(monkeypatch):
    """The first token of each draft, by the position at which it was made."""
    draft, made = LearnedDrafter.draft, {}

    def noted(self, seqs, counts):
        drafts = draft(self, seqs, counts)
        made.update(
            (seq.num_scheduled, own[0]) for seq, own in zip(seqs, drafts, strict=True) if own
        )
        return drafts

    monkeypatch.setattr(LearnedDrafter, "draft", noted)
    return made


@pytest.mark.parametrize("name", ["mtp-qwen35moe", "assistant", "dflash", "dflash2", "dspark"])
def test_replies_and_drafts_are_the_same_cold_cached_and_after_a_restart(
    start, guesses, tmp_path, name, device
):
    pair = drafters.PAIRS[name](tmp_path)
    target, draft = pair.gguf[0], "mtp" if pair.kind == "mtp" else pair.gguf[1]
    plain = start(target, "off", device)
    first = words(300)
    second = [*first, *ask(plain, first, 10, SAMPLED).tokens, 50]
    want = ask(plain, second, 24, SAMPLED).tokens
    plain.stop()

    def drafts_for_second(engine, cached, **fields):
        guesses.clear()
        reply = ask(engine, second, 24, SAMPLED, **fields)
        assert reply.tokens == want and reply.cached in cached
        return dict(guesses)

    engine = start(target, draft, device)
    assert ask(engine, first, 10, SAMPLED).cached == 0  # what was saved lacks the drafter's part
    warm = drafts_for_second(engine, [309])
    cold = drafts_for_second(engine, [0], reuse_prefix=False)
    assert settle(engine).sessions[0].drafter == pair.kind
    assert_pages_add_up(engine)
    engine.stop()
    restarted = drafts_for_second(start(target, draft, device), range(256, 311))
    for other in (warm, restarted):
        shared = cold.keys() & other.keys()
        assert len(shared) > 10 and all(cold[at] == other[at] for at in shared)


def silence_layers(metadata, tensors):
    """The next token then depends on the last alone."""
    for name, w in tensors.items():
        if any(part in name for part in ("attn_output", "ssm_out", "ffn_down")):
            tensors[name] = np.zeros_like(w)


def rigged_mtp(folder):
    def pass_the_token_on(metadata, tensors):
        silence_layers(metadata, tensors)
        tensors["blk.2.nextn.enorm.weight"] = np.ones(64, np.float32)
        tensors["blk.2.nextn.eh_proj.weight"] = np.eye(64, 128, dtype=np.float32)
        tensors["blk.2.nextn.shared_head_norm.weight"] = tensors["output_norm.weight"]

    return drafters.mtp(folder, "qwen35", pass_the_token_on).gguf[0], "mtp"


def rigged_dspark(folder):
    """Its bias is the whole of the target's logits, but for a factor."""
    own = {}

    def note_tensors(metadata, tensors):
        silence_layers(metadata, tensors)
        own.update(tensors)

    target = tiny_model(folder, "qwen3", kind="F32", edit=note_tensors)
    config = drafters.block_config("dspark", markov_rank=64)
    weights = {n: np.zeros(shape, np.float32) for n, shape in drafters.block_shapes(config).items()}
    settings, tensors = drafters.block_gguf(config, weights)
    tensors["markov_w1.weight"] = own["token_embd.weight"] * own["output_norm.weight"]
    tensors["markov_w2.weight"] = own["output.weight"]
    return target, drafters.write_drafter(folder / "dspark.gguf", "dflash", settings, tensors)


@pytest.mark.parametrize("rigged", [rigged_mtp, rigged_dspark])
def test_a_drafter_that_is_right_is_accepted_up_to_the_end_of_the_context(
    start, tmp_path, rigged, device
):
    (target, draft), prompts = rigged(tmp_path), [words(20 + 25 * i, seed=i) for i in range(3)]
    want = [
        r.tokens for r in send_together(start(target, "off", device, context=128), prompts, None)
    ]
    engine = start(target, draft, device, context=128)
    assert [reply.tokens for reply in send_together(engine, prompts, None)] == want
    totals = settle(engine).totals
    assert totals.accepted_tokens == totals.drafted_tokens > sum(map(len, want)) / 2
    assert_pages_add_up(engine)
