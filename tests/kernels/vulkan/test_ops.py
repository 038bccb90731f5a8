"""Kernels against their references. `mag doctor` checks every case with its default."""

from contextlib import closing

import pytest
import torch

from mag.kernels.backends.vulkan.packing import BandLayout
from mag.kernels.checks.cases import CASES, harness_for, scripts
from mag.kernels.checks.limits import limit
from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS, Sampling
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.examples import frequencies, wide
from mag.kernels.ir.ops.packed_rotation import PackedRotation
from mag.kernels.ir.reference import ReferenceSession
from mag.kernels.ir.weights import Weight
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import load_weights
from mag.kernels.runtime.step import Row
from tests.support import not_finite, sampler, sparse
from tests.support.backends import VULKAN_WHOLE, vulkan
from tests.support.triton import FULL_SIZE

pytestmark = pytest.mark.vulkan
SOME = "linear-q6k", "experts-biased", "attention-k8v4"


def some_of(names, some):
    return [pytest.param(name, marks=() if name in some else VULKAN_WHOLE) for name in names]


def wrong_candidates(backend, case, plan, chosen=lambda config: True):
    wrong, tried = [], 0
    for shape, counts in plan:
        with closing(harness_for(backend, case, shape, counts)) as harness:
            configs = list(filter(chosen, backend.candidates(case.op, shape, case.kv)))
            for config in configs:
                harness.compile(config)
            errors = [(harness.error(config), shape, config) for config in configs]
        wrong += [each for each in errors if not each[0] <= limit(backend, case)]
        tried += len(errors)
    assert tried
    return wrong


@pytest.mark.parametrize("name", some_of([n for n, case in CASES.items() if case.op.heavy], SOME))
def test_every_candidate_matches_the_reference(backend, name):
    plan = [(Shape(2, 1), [[1, 1], [0, 1]]), (Shape(1, 128), [[77], [128]])]
    assert wrong_candidates(backend, CASES[name], plan) == []


@VULKAN_WHOLE
@pytest.mark.parametrize("name", FULL_SIZE)
def test_every_candidate_matches_the_reference_at_a_models_size(backend, name):
    if backend.abilities.adapter.kind == "software":
        pytest.skip("takes hours without a GPU")
    plan = [
        (Shape(1, 1), [[1]] * 40),
        (Shape(1, 8, True, True), [[5], [8]] * 6),
        (Shape(1, 1024), [[1024], [700], [333]]),
    ]
    assert wrong_candidates(backend, FULL_SIZE[name], plan) == []


@pytest.mark.parametrize(
    "name", ["linear-q8", "linear-q4k", "linear-iq2xs", "linear-merged", "experts-gelu", "heads-q5"]
)
def test_integer_dot_products_match_the_reference(name):
    backend, plan = vulkan(activations="auto"), [(Shape(2, 1), [[1, 1], [0, 1]])]
    assert wrong_candidates(backend, CASES[name], plan, lambda config: config == {"dots": 1}) == []


def test_f16_activations_are_never_rounded_to_8_bits(backend):
    offered = (
        config
        for case in CASES.values()
        for shape, _ in scripts(backend, case)
        for config in backend.candidates(case.op, shape, case.kv)
    )
    assert not any("dots" in config for config in offered)


@pytest.mark.parametrize("name", ["linear-q8", "experts-k", "embed-q8", "linear-bias-fused"])
def test_the_least_that_a_device_may_offer_is_enough(name, monkeypatch):
    """Matrices span several buffers, and arguments do not fit the push constants."""
    bands = BandLayout.part_bands
    monkeypatch.setattr(BandLayout, "part_bands", lambda own, _: bands(own, 4 * own.band_bytes))
    matrices = [weight for weight in CASES[name].op.find(Weight) if len(weight.shape) > 1]
    assert any(BandLayout.of(weight).part_bands(0) for weight in matrices)
    small = vulkan(push_bytes=64, shared_bytes=32 << 10, fragment=None)
    plan = [(Shape(1, 1), [[1]]), (Shape(1, 32), [[19]])]
    for shape, counts in plan:
        default = small.candidates(CASES[name].op, shape, "f16")[0]
        assert wrong_candidates(small, CASES[name], [(shape, counts)], default.__eq__) == []


@pytest.mark.parametrize("name", some_of(not_finite.NAMES, not_finite.ONE_OF_EACH))
def test_an_op_hands_a_nan_on(backend, name):
    assert not_finite.faults(backend, name) == []


@pytest.mark.parametrize("spoilt", [False, True])
def test_the_indexer_breaks_ties_and_hands_on_a_nan(backend, spoilt):
    sparse.check_choices(backend, spoilt)


def test_sparse_attention_reads_only_what_was_chosen(backend):
    sparse.check_reading_only_the_chosen(backend)


def test_rope_is_exact_at_any_depth(backend):
    """A driver's own sine need not be, past pi."""
    x, positions, shape = wide(128), ops.Value(1, "index"), Shape(1, 32)
    op = PackedRotation(wide(128), x, positions, frequencies(64))
    graph = Graph((op,), wide(32))
    given = {x: torch.ones(32, 128), positions: (1.6 ** torch.arange(32.0)).int()[:, None] - 1}
    weights = load_weights(backend, graph)
    with closing(Executor(backend, graph, weights, kv="f16", context=PAGE_TOKENS, slots=1)) as it:
        it.tables.open(0, 0, Sampling())
        probe = it.runtime.probe([op], shape, op.inputs, op.outputs)
        got = probe.run([Row(0, [0] * 32, False)], {v: t[None] for v, t in given.items()})[op.out]
        assert (got[0] - op.reference(ReferenceSession(), given)[op.out]).abs().max() < 5e-7


@pytest.mark.parametrize("name", sampler.SETTINGS)
def test_samples_match_the_reference(backend, name):
    sampler.check_samples(backend, name)
    sampler.check_verified_samples(backend, name)


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_halt_their_session(backend, fill):
    sampler.check_broken_logits(backend, fill)
