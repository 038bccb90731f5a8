"""Wherever a model's parts are, it gives the logits of the model that is whole on one device."""

import errno

import psutil
import pytest

from mag import paths
from mag.engine.commands import Limit, Release, Unload
from mag.errors import MagError
from mag.kernels.planning import placement
from mag.kernels.planning.cost import Place
from mag.library import LocalModel
from tests.support.engines import (
    ask,
    assert_as_cold,
    assert_pages_add_up,
    assert_same_logits,
    inside,
    loaded_of,
    runner_of,
    settle,
    state_of,
    until,
    words,
)
from tests.support.forcing import impose_layout
from tests.support.models import tiny_model

LAYOUTS = {  # the layers' places in turn; device 1 is the second that is named
    "layers": [Place(0, 0), Place(1, 1)],
    "layers, the first away": [Place(1, 1), Place(0, 0)],
    "experts": [Place(0, 1)],
    "experts from below": [Place(0, 0, offloaded=True)],
    "experts from below the other": [Place(0, 1, offloaded=True), Place(1, 1, offloaded=True)],
}
PAIRS = ["cpu,cpu", *(pytest.param(d, marks=pytest.mark.gpu) for d in ("cuda,cpu", "cuda,cuda"))]
PROMPT = words(150) * 2


@pytest.fixture
def impose(monkeypatch):
    return lambda name: impose_layout(monkeypatch, LAYOUTS[name])


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("devices", PAIRS)
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("qwen35moe", name) for name in LAYOUTS),
        ("gemma4", "layers"),
        ("gpt_oss", "experts from below the other"),
        ("nemotron_h_moe", "layers"),
        ("qwen4exp", "layers"),
        ("qwen4exp", "experts from below the other"),
        ("glm4moelite", "layers"),
    ],
)
def test_a_layout_changes_no_logit(serve, impose, family, layout, devices):
    whole = ask(serve(family, kv="f16", disk=0), PROMPT, 30, logprobs=5)
    impose(layout)
    engine = serve(family, devices, kv="f16", draft="suffix")
    assert_same_logits(ask(engine, PROMPT, 30, logprobs=5), whole)
    assert not runner_of(engine).executor.split.whole and settle(engine).models[0].layout.lines


@pytest.mark.parametrize("devices", PAIRS)
@pytest.mark.parametrize("tier", [{"disk": 0}, {"ram": 10**9}], ids=["ram", "disk"])
def test_a_split_models_prefixes_pass_through_the_tiers(serve, devices, tier):
    engine = serve("qwen35", devices, **{"ram": 10**9} | tier)
    first = ask(engine, PROMPT)
    assert len(settle(engine).models[0].layout.lines) == 2
    engine.command(Release() if "disk" in tier else Unload())
    until(lambda: settle(engine).memory.evictable == 0)
    assert assert_as_cold(engine, [*PROMPT, *first.tokens, 40]).cached == len(PROMPT) + 7
    assert_pages_add_up(engine)
    engine.stop()
    assert ask(serve("qwen35"), [*PROMPT, *first.tokens, 40]).cached == 0  # its pages differ


def test_a_full_second_device_refuses_a_prompt_and_serves_the_next(serve, monkeypatch, caplog):
    monkeypatch.setattr(placement, "PLANNED_TOKENS", 64)
    engine = serve("llama", "cpu,cpu", ram=900_000, kv="f16")  # 400,000 of it are for scratch
    assert "prompt is too long" in ask(engine, words(4000)).finished.error
    assert "on cpu#2 its share of the RAM is" in caplog.text
    assert ask(engine, words(50)).finished.reason == "length"


def test_more_devices_than_layers_are_refused(serve):
    with pytest.raises(MagError, match="cannot be split over cpu,cpu,cpu: each needs a layer"):
        serve("llama", "cpu,cpu,cpu").load()


@pytest.fixture
def too_large(serve, tmp_path):
    """Starts an engine whose `--memory` holds about half of a model's experts."""
    settings = {"num_experts": 32, "moe_intermediate_size": 256, "num_hidden_layers": 6}
    settings["layer_types"] = ["linear_attention", "full_attention"] * 3
    local = LocalModel("large", tiny_model(tmp_path, "qwen35moe", settings=settings))

    def start(memory=None, **options):
        engine = serve(memory=memory, **options)
        engine.add_model(local)
        return engine

    whole = start()
    expected = ask(whole, PROMPT, 30, logprobs=5, reuse_prefix=False)
    memory = settle(whole).memory
    whole.stop()
    return start, memory.scratch + int(0.75 * memory.weights), expected


def mapped_bytes():
    maps = psutil.Process().memory_maps()
    return sum(m.rss for m in maps if m.path.startswith(str(paths.cache_dir() / "experts")))


def test_experts_come_from_disk_with_no_flag_and_their_cache_gives_way(too_large, caplog):
    start, memory, expected = too_large
    engine = start(memory)
    assert_same_logits(ask(engine, PROMPT, 30, logprobs=5), expected)
    layout = until(lambda: (shown := engine.snapshot.models[0].layout).expert_hits and shown)
    assert layout.lines == ("layers 1-6 on cpu, experts from disk",) and layout.expert_hits < 1
    assert "is slower: layers 1-6 on cpu, experts from disk" in caplog.text
    engine.command(Release())
    expert_cache = loaded_of(engine).expert_cache

    def full():
        return inside(
            engine,
            lambda: engine._core.manager.loader.budget.grow_expert_caches() or expert_cache.slots,
        )

    settle(engine)
    slots = full()
    assert 4 < slots < 24 and 0 < mapped_bytes() < 1.3 * (
        expert_cache.cache_bytes + expert_cache.least_bytes
    )
    assert ask(engine, words(4000), 1).finished.reason == "length"
    assert expert_cache.slots < slots and engine.snapshot.memory.held <= memory
    engine.command(Release())
    settle(engine)
    assert full() == slots
    engine.command(Limit(memory=10 * memory))
    until(lambda: expert_cache.slots == 32)


def test_damaged_expert_files_are_written_again_and_a_full_disk_is_named(too_large, monkeypatch):
    start, memory, expected = too_large
    engine = start(memory, disk=0)
    engine.load()
    engine.command(Unload())
    until(lambda: state_of(engine) == "unloaded")
    for path in (min(folder.iterdir()) for folder in (paths.cache_dir() / "experts").iterdir()):
        path.write_bytes(path.read_bytes()[:-100])

    def no_room(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(paths, "write_atomically", no_room)
        assert "No space left on device; they take" in ask(engine, PROMPT).finished.error
    assert_same_logits(ask(engine, PROMPT, 30, logprobs=5), expected)
