"""Whole steps through the executor."""

import pytest
import torch

from mag.kernels.backends.cpu.build import runnable
from mag.kernels.checks.cases import CASES
from mag.kernels.checks.limits import limit
from mag.kernels.ir import ops, reference
from mag.kernels.ir.control import VERIFY_TOKENS
from mag.kernels.ir.graph import Shape, Tracer
from mag.kernels.ir.ops.examples import matrix
from mag.kernels.ir.ops.norm import random_norm
from mag.kernels.ir.weights import Q8
from mag.kernels.runtime.step import Row
from tests.support.mixed_steps import check_mixing, check_sharing
from tests.support.steps import (
    GRAPH,
    GRAPHS,
    TEXT,
    check_block_sees_the_past,
    check_chunks,
    check_drafting_ahead,
    check_feedback,
    check_halting,
    check_verifying,
    errors,
    executor_on,
    read,
)


@pytest.mark.parametrize("kv", ["f16", "k8v8", "k8v4"])
@pytest.mark.parametrize(("activations", "bound"), [("f16", 2e-3), ("auto", 0.05)])
def test_a_model_matches_the_reference(backends, kv, activations, bound):
    got = read(executor_on(backends(activations=activations), kv), TEXT[:150], 64)
    want = reference.ReferenceSession(kv).forward(GRAPH, TEXT[:150])
    # The median, since rounding may send a token to another expert.
    assert got.isfinite().all() and errors(got, want).median() < bound


def test_fusion_changes_no_result(backends):
    fused, plain = (executor_on(backends(activations="f16")) for _ in range(2))
    plain.ops.fusions[Shape(1, 64, True)] = frozenset()
    assert errors(read(plain, TEXT[:50], 50), read(fused, TEXT[:50], 50)).max() < 1e-3


@pytest.mark.parametrize("kv", ["f16", "k8v4"])
@pytest.mark.parametrize(("chunk", "threads"), [(1, 5), (3, 4), (100, 2)])
def test_chunk_size_and_threads_change_no_result(backends, kv, chunk, threads):
    """Long enough for short steps to split attention over the context."""
    whole = read(executor_on(backends(None, "f16", 1), kv), TEXT[:900], 256)
    parts = read(executor_on(backends(None, "f16", threads), kv), TEXT[:900], chunk)
    assert errors(parts, whole)[600:].quantile(0.95) < 1e-3


def test_a_session_is_not_affected_by_the_rest_of_its_batch(backends):
    alone, together = (executor_on(backends(activations="f16"), "k8v4") for _ in range(2))
    lengths = (700, 5, 70)
    for executor in (alone, together):
        for slot, length in enumerate(lengths):
            read(executor, TEXT[slot : slot + length], 256, slot)
    for rows in (
        [Row(2, [7]), Row(0, [8]), Row(1, [9])],
        [Row(1, TEXT[:9]), Row(0), Row(2, TEXT[:2])],
    ):
        together.forward(rows)
        logits = together.logits()[:, 0].clone()
        tokens = together.sample().result()
        for row, got, token in zip(rows, logits, tokens, strict=True):
            alone.forward([row])
            assert errors(got, alone.logits()[0, 0]) < 1e-3
            assert alone.sample().result() == [token]


def test_decoding_feeds_each_sampled_token_back(backends):
    check_feedback(backends(activations="f16"))


@pytest.mark.parametrize("cause", ["stop", "limit"])
def test_a_halted_session_is_left_alone(backends, cause):
    check_halting(backends(), cause)


@pytest.mark.parametrize("name", GRAPHS)
def test_verifying_drafts_gives_the_tokens_of_plain_steps(backends, name):
    check_verifying(backends(), name)


@pytest.mark.parametrize(
    ("name", "kv", "start"),
    [("hybrid", "k8v4", 250), ("hybrid", "f16", 760), ("windowed", "k8v8", 505)],
)
@pytest.mark.parametrize("instruction_set", runnable())
def test_verifying_gives_the_very_logits_of_decoding(backends, instruction_set, name, kv, start):
    """The step crosses a place where attention cuts the context."""
    executor = executor_on(backends(instruction_set), kv, graph=GRAPHS[name])
    tokens = TEXT[start : start + VERIFY_TOKENS - 1]
    read(executor, TEXT[:start], 256)
    executor.run([Row(0, tokens)], executor.shapes.verifying(1, len(tokens)))
    verified = executor.logits()[0, : len(tokens)].clone()
    assert torch.equal(verified, read(executor, tokens, 1))


@pytest.mark.parametrize("name", GRAPHS)
def test_long_and_short_steps_may_alternate(backends, name):
    check_chunks(backends(activations="f16"), name, 2e-3)


def test_a_drafter_reads_the_past_and_runs_ahead(backends):
    check_drafting_ahead(backends(activations="f16"), 2e-3)


def test_a_block_of_drafts_sees_only_the_past_of_a_window(backends):
    check_block_sees_the_past(backends(activations="f16"), 2e-3)


def test_a_closed_backend_starts_its_threads_again(backends):
    executor = executor_on(backends())
    before = read(executor, TEXT[:20], 20, slot=0)
    backends().close()
    assert read(executor, TEXT[:20], 20, slot=1).equal(before)


def test_verifying_stays_exact_where_the_cuts_of_the_context_move(backends):
    """With one thread and four key heads, runs of pages double in length after position 512."""
    t = Tracer()
    x = t.embed(matrix(Q8, 300, 256, gain=16.0))
    x = t.attention(x, x, x, kv_cache=ops.KVCache(4, 64), scale=0.02, frequencies=None)
    graph = t.finish(x, random_norm(256), matrix(Q8, 300, 256))
    executor, tokens = executor_on(backends(threads=1), "k8v4", graph=graph), TEXT[505:521]
    read(executor, TEXT[:505], 256)
    executor.run([Row(0, tokens)], executor.shapes.verifying(1, len(tokens)))
    verified = executor.logits()[0].clone()
    assert torch.equal(verified, read(executor, tokens, 1))


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("long", [3, 70])
def test_chunks_decoding_and_drafts_share_a_step(backends, name, long):
    check_mixing(backends(activations="f16"), name, 2e-3, long=long)


@pytest.mark.parametrize("name", ["attention-f16", "attention-k8v4", "attention-128"])
@pytest.mark.parametrize("pages", [2, 9])
def test_a_common_prefix_is_read_once(backends, name, pages):
    assert check_sharing(backends(), CASES[name], pages) < limit(backends(), CASES[name])
