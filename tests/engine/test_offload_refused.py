"""Where RAM cannot be pinned for experts, as under WSL2, the CPU runs them and the load says so."""

import platform
from types import SimpleNamespace

import pytest

from mag.engine.placement import placer
from mag.errors import OutOfMemoryError
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.checks.cases import CASES
from mag.kernels.planning import placement
from mag.kernels.planning.cost import Place
from tests.kernels.test_placement import MOE, card, host
from tests.support.backends import VULKAN
from tests.support.engines import ask, assert_same_logits, settle, words

pytest.importorskip("triton")

from mag.kernels.backends.triton.backend import TritonBackend
from mag.kernels.backends.triton.moe.offload import layer_bytes

WSL, MIB = "6.6.87.2-microsoft-standard-WSL2", 1 << 20


class CappedDriver:
    def __init__(self, cap):
        self.cap, self.held, self.calls = cap, {}, 0

    def pin(self, size):
        self.calls += 1
        if sum(self.held.values()) + size > self.cap:
            raise OutOfMemoryError("the GPU is out of memory")
        self.held[self.calls] = size
        return self.calls

    def unpin(self, address):
        del self.held[address]


@pytest.mark.parametrize(
    ("system", "release", "spare", "fault"),
    [
        ("Linux", WSL, 512 * MIB, ""),
        ("Linux", WSL, -1, "WSL2 does not let"),
        ("Linux", WSL, MIB, "WSL2 does not let"),  # later copies need buffers too
        ("Windows", "11", -1, "Windows does not let"),
        ("Linux", "6.8.0-45-generic", -1, ""),
    ],
)
def test_pinning_is_tried_out_only_where_it_is_capped(monkeypatch, system, release, spare, fault):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "release", lambda: release)
    layers = [CASES["experts-k"].op] * 3
    driver = CappedDriver(sum(map(layer_bytes, layers)) + spare)
    found = TritonBackend.offload_fault(SimpleNamespace(_memory=driver), layers)
    assert found.startswith(fault) and bool(found) == bool(fault)
    assert not driver.held and bool(driver.calls) == ("generic" not in release)


def test_a_small_card_then_leaves_experts_to_the_cpu():
    assert Place(0, 0, offloaded=True) in placement.solve(MOE, [card(7)], host(), 16384).places
    layout = placement.solve(MOE, [card(7)], host(), 16384, from_ram=False)
    assert set(layout.places) == {Place(0, 0), Place(0, 1)}


def test_the_load_says_so_and_gives_the_same_logits(serve, monkeypatch, caplog):
    def solve(cost, gpus, host, context, from_ram, **_):
        place = Place(0, 0, offloaded=True) if from_ram else Place(0, 1)
        return placement._Problem(cost, [*gpus, host], context).judge([place] * len(cost.layers))

    prompt = words(100)
    whole = ask(serve("qwen35moe", kv="f16", disk=0), prompt, 10, logprobs=5)
    monkeypatch.setattr(placer.placement, "solve", solve)
    monkeypatch.setattr(CpuBackend, "offload_fault", lambda self, layers: "WSL2 does not let")
    engine = serve("qwen35moe", "cpu,cpu", kv="f16")
    assert_same_logits(ask(engine, prompt, 10, logprobs=5), whole)
    assert "the GPU cannot read its experts from RAM, since WSL2 does not let" in caplog.text
    assert settle(engine).models[0].layout.lines[0].endswith("experts on cpu#2")


@pytest.mark.parametrize("device", [VULKAN, pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("last", [Place(0, 1), Place(1, 1)])
def test_the_cpu_takes_a_part_that_nobody_named_it_for(serve, monkeypatch, device, last):
    def solve(cost, gpus, host, context, **_):
        places = [*[Place(0, 0)] * (len(cost.layers) - 1), last]
        return placement._Problem(cost, [*gpus, host], context).judge(places)

    prompt, options = words(40), {"kv": "f16", "disk": 0, "draft": "off", "context": 64}
    whole = ask(serve("qwen35moe", **options), prompt, 4, logprobs=5)
    monkeypatch.setattr(placer.placement, "solve", solve)
    monkeypatch.setattr(placer.ModelCost, "memory_bytes", lambda *_: 1 << 60)
    engine = serve("qwen35moe", device, **options)
    assert ask(engine, prompt, 4, logprobs=5).tokens == whole.tokens
    assert settle(engine).models[0].layout.lines[-1].endswith("on cpu")
