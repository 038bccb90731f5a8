"""When a GPU's cache is offered the CPU, and what the layout, status and governor make of it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from mag.engine import EngineOptions
from mag.engine.placement import placer
from mag.errors import MagError
from mag.kernels.backends import select
from mag.kernels.backends.cpu.mapped_experts import MappedExperts
from mag.kernels.checks.cases import CASES
from mag.kernels.planning import placement
from mag.kernels.planning.cost import Place
from mag.tui import wording
from tests.kernels.test_placement import MOE, card, host
from tests.support.engines import ask, loaded_of, settle, until, words

SLOW_LINK = [card(7, link=6e9)], host(threads=16, bandwidth=80e9)


@pytest.fixture
def cache_that_shares(monkeypatch):
    """The CPU's own cache stands in for a GPU's. It finds the speedup that a test sets."""

    class Cache(MappedExperts):
        takes_worker, found, offers = True, 3.0, []

        def share_with(self, worker, missed):
            self.offers.append(missed)
            self.cpu_speedup = self.found

        def cpu_counts(self):
            return self.counts()[1] // 2, 0

    monkeypatch.setattr("mag.kernels.backends.cpu.backend.MappedExperts", Cache)
    return Cache


@pytest.fixture
def start(serve, monkeypatch, cache_that_shares):
    def solve(cost, gpus, host, context, **_):
        places = [Place(0, 0, offloaded=True)] * len(cost.layers)
        layout = placement._Problem(cost, [*gpus, host], context).judge(places)
        return replace(layout, caches=[0.25, 0]).sped_up(0)

    monkeypatch.setattr(placement, "solve", solve)
    return lambda: serve("qwen35moe", "cpu,cpu", disk=0)


def test_status_and_governor_count_the_cpu_that_helps(start, cache_that_shares):
    engine = start()
    ask(engine, words(4))
    shown = until(lambda: (it := engine.snapshot.models[0].layout).experts_on_cpu and it)
    assert cache_that_shares.offers == [0.75]
    assert shown.lines[0].endswith(", some computed on cpu#2")
    assert shown.experts_on_cpu == pytest.approx((1 - shown.expert_hits) / 2, abs=0.02)
    assert wording.layout(shown)[-1].endswith("% on the CPU")
    planned = loaded_of(engine).placement.layout
    assert shown.expected_tokens_per_second == 1 / planned.sped_up(3).decode_seconds
    assert list(engine._core.governor.status()[1]) == ["cpu", "cpu#2"]


@pytest.mark.parametrize("cause", ["variable", "compiler", "calibration"])
def test_without_the_cpu_the_model_loads_as_ever(
    start, cache_that_shares, monkeypatch, caplog, cause
):
    def refuse():
        raise MagError("the CPU kernels need a C compiler")

    if cause == "variable":
        monkeypatch.setenv("MAG_CPU_SHARE", "0")
    elif cause == "compiler":
        monkeypatch.setattr(select.spec_of("cpu"), "expert_worker", refuse)
    else:
        cache_that_shares.found = 0
    engine = start()
    assert ask(engine, words(4)).finished.reason == "length"
    shown = settle(engine).models[0].layout
    assert shown.experts_on_cpu is None and "computed" not in shown.lines[0]
    assert list(engine._core.governor.status()[1]) == ["cpu"]
    assert bool(cache_that_shares.offers) == (cause == "calibration")
    assert ("experts, since the CPU kernels need" in caplog.text) == (cause == "compiler")


@pytest.mark.parametrize(("found", "streams"), [(8, True), (1.2, False), (0, False)])
def test_a_layout_counts_on_the_cpu_only_as_far_as_a_trial_shows(
    cache_that_shares, monkeypatch, found, streams
):
    loads, cache_that_shares.found = [], found
    layers = [CASES["experts-k"].op] * 40
    monkeypatch.setattr(placer, "_offloaded_at_home", lambda graph, layout: layers)
    monkeypatch.setattr(cache_that_shares, "load", lambda self, _: loads.append(len(self._stacks)))
    plain = placement.solve(MOE, *SLOW_LINK, 16384)
    assert not plain.streams
    model = SimpleNamespace(id="a model")
    layout = placer.Placer(EngineOptions("cpu"), "auto")._assisted(model, None, plain)
    assert loads == [3] and bool(layout) == streams
    if streams:
        assert layout.lines() == ["layers 1-40 on cuda:0, experts from RAM, some computed on cpu"]
        assert layout.seconds < plain.seconds and layout.devices[0].assist == 7 * 6e9
