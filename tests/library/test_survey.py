import json
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from mag import library
from mag.bench import results
from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.hardware.nvml import Nvml
from mag.library import catalog
from mag.library.device import Device, find_device
from mag.library.estimate import Demand
from mag.library.stand_in import stand_in
from mag.library.survey import Plan, survey
from mag.models import trace
from tests.support.convert import write_gguf
from tests.support.machines import GIB, FakeNvml, card
from tests.support.models import edit_json, shared_file, tiny_model
from tests.support.processes import mag

H100 = Device("gpu", "H100", 77 * GIB, 3.03e12, "measured")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MAG_HOME", str(tmp_path / "mag"))
    monkeypatch.setenv("MAG_DEVICE", "cpu")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "home/ollama"))
    for name in ("XDG_CACHE_HOME", "LLAMA_CACHE", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


def expected(entry, quant=None, agents=1):
    model, repeats = stand_in(entry, quant, "q8")
    return Demand.of(model, agents, "k8v4", repeats)


def test_a_stand_in_demands_what_the_model_itself_does(tmp_path):
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * 2
    settings = {"num_hidden_layers": 8, "layer_types": kinds}
    checkpoint = open_checkpoint(tiny_model(tmp_path, "qwen35moe", "hf", settings=settings))
    shape = catalog.Dimensions(
        "qwen35moe", 4096, 264, 8, 64, (2, 1, 64), 96, (4, 2, 32), (2, 4, 32)
    )
    real = Demand.of(trace(checkpoint), 3, "k8v4")
    made = expected(catalog.Entry("tiny", "org/tiny", shape), agents=3)
    for name, value in asdict(real).items():
        alike = value if isinstance(value, str) else pytest.approx(value, rel=0.001)
        assert getattr(made, name) == alike, name


@pytest.mark.parametrize("entry", catalog.entries().values(), ids=catalog.entries())
def test_the_catalogs_sizes_agree_with_its_shapes(entry):
    if entry.bytes:
        assert 2 * expected(entry).parameters == pytest.approx(entry.bytes, rel=0.001)
    for quant, size in entry.files.items():
        demand, bits = expected(entry, quant), int(quant.removeprefix("UD-")[1])
        assert 0.95 * size < demand.weight_bytes < 1.001 * size
        assert bits + 0.5 <= 8 * demand.weight_bytes / demand.parameters < bits + 3.5
    assert expected(entry, entry.quants[0]).family == entry.shape.family


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3-8B",
        "Qwen3.5-0.8B",
        "Qwen3.5-4B",
        "Qwen3.6-27B",
        "Qwen3.6-35B-A3B",
        "Qwen3.5-122B-A10B",
    ],
)
def test_the_catalogs_shapes_are_the_published_ones(name):
    config = json.loads(shared_file(f"configs/{name}.json").read_text())
    config |= config.get("text_config", {})

    def values(*keys):
        return [config[key] for key in keys if key in config]

    assert catalog.entries()[name.lower()].shape == replace(
        catalog.entries()[name.lower()].shape,
        context=config["max_position_embeddings"],
        vocabulary=config["vocab_size"],
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        tied=config["tie_word_embeddings"],
        attention=values("num_attention_heads", "num_key_value_heads", "head_dim"),
        mlp=values("intermediate_size", "shared_expert_intermediate_size")[0],
        experts=values("num_experts", "num_experts_per_tok", "moe_intermediate_size") or (),
        delta=values("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim") or (),
    )


def test_estimates_agree_with_the_figures_of_an_h100():
    demand = expected(catalog.entries()["qwen3.6-35b-a3b"], "UD-Q4_K_XL")
    for context, measured in ((4096, 551), (65536, 490), (196608, 401)):
        assert demand.decode_rate(H100, context) == pytest.approx(measured, rel=0.05)
    assert demand.memory_bytes(H100, 0) / 2**20 == pytest.approx(21594 + 716 + 612, rel=0.02)


def test_the_longest_context_is_where_memory_ends():
    demand = expected(catalog.entries()["qwen3.6-27b"], "UD-Q4_K_XL", agents=4)
    device = replace(H100, memory_bytes=23 * GIB)
    longest = demand.longest_context(device)
    assert (
        demand.memory_bytes(device, longest) <= 23 * GIB < demand.memory_bytes(device, longest + 1)
    )


@pytest.mark.parametrize(
    ("gib", "bandwidth", "plan", "best"),
    [
        (31, 1.6e12, Plan(32768), "qwen3.6-35b-a3b:UD-Q4_K_XL"),
        (31, None, Plan(32768), "qwen3.6-35b-a3b:UD-Q4_K_XL"),
        (31, 1.6e12, Plan(262144, agents=4), "qwen3.5-4b:UD-Q5_K_XL"),
        (31, 1e9, Plan(32768), "qwen3.5-0.8b:Q4_K_M"),
        (1, 1.6e12, Plan(32768), None),
    ],
)
def test_the_recommendation(gib, bandwidth, plan, best):
    found = survey(replace(H100, memory_bytes=gib * GIB, bandwidth=bandwidth), plan, {})
    assert (found.recommended and found.recommended.model) == best


def test_a_gpus_bandwidth_comes_from_its_bus_and_clock():
    known = card(0, MemoryBusWidth=5120, MaxClockInfo=lambda kind: {2: 2619}[kind])
    silent = card(1, MemoryBusWidth=None, MaxClockInfo=None, MemoryInfo=None)
    nvml = Nvml(FakeNvml(known, silent))
    device = find_device("auto", 8 * GIB, nvml)
    assert device.bandwidth == pytest.approx(3.03e12, rel=0.01) and device.memory_bytes == 8 * GIB
    unified = find_device("cuda:1", None, nvml)
    assert unified.bandwidth is None and unified.memory_bytes > 0
    with pytest.raises(MagError, match="no cuda:2"):
        find_device("cuda:2", None, nvml)


def test_other_programs_files_are_found_past_bad_ones(tmp_path, home):
    studio = tiny_model(home / ".lmstudio/models/org/repo", shard_tensors=12)
    write_gguf(studio.with_name("vision-f16.gguf"), {"general.architecture": "clip"})
    llama = tiny_model(home / ".cache/llama.cpp", "qwen3")
    llama.with_name("cut.gguf").write_bytes(llama.read_bytes()[:64])
    llama.with_name("link.gguf").symlink_to("absent")
    (blob := home / f"ollama/blobs/sha256-{'a' * 64}").parent.mkdir(parents=True)
    shutil.copy(tiny_model(tmp_path, "granite"), blob)
    (tags := home / "ollama/manifests/host/library/tiny").mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'a' * 64}"}
    edit_json(tags / "1b", layers=[layer])
    edit_json(tags / "odd", layers=[1])
    found = survey(H100, Plan(1024), {})
    assert [(one.name, one.found_in, one.model) for one in found.listings if one.path] == [
        ("tiny-llama", "LM Studio", str(studio)),
        ("tiny-qwen3", "llama.cpp", str(llama)),
        ("tiny:1b", "Ollama", str(blob)),
    ]
    assert len(found.problems) == 2 and "cut.gguf is damaged" in found.problems[0]
    assert survey(H100, Plan(1024), {}) == found
    tiny_model(tmp_path, "qwen35").replace(llama)
    assert "qwen35" in [one.family for one in survey(H100, Plan(1024), {}).listings if one.path]


def test_a_catalog_id_is_fetched_at_its_revision_listed_and_removed(tmp_path, hub):
    entry = catalog.entries()["qwen3.6-27b"]
    (name,), data = entry.file_names("UD-Q4_K_XL"), tiny_model(tmp_path).read_bytes()
    hub.repositories[entry.repo] = {name: data, "Qwen3.6-27B-Q4_K_M.gguf": data}
    model = library.resolve("Qwen3.6-27B")
    assert model.path.name == "Qwen3.6-27B-UD-Q4_K_XL.gguf" and entry.revision in hub.requests[0]
    assert library.resolve("qwen3.6-27b:q4_k_xl", download=False) == model
    (here,) = (one for one in survey(H100, Plan(1024), {}).listings if one.path)
    assert (here.model, here.files) == ("qwen3.6-27b:UD-Q4_K_XL", (name,))
    assert library.remove("qwen3.6-27b") == (model.id, len(data))
    with pytest.raises(MagError, match=r"did you mean qwen3\.6-27b\?"):
        library.resolve("qwen36-27b")


def test_the_command_needs_neither_torch_nor_the_network(hub):
    script = (
        "import sys; from mag.cli.app import app\n"
        "app(['models', '--agents', '2', '--memory', '4GiB'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert all(name in done.stdout for name in catalog.entries()) and not hub.requests
    assert "For 2 agents at 32,768 tokens" in done.stdout and "Recommended: mag " in done.stdout
    assert mag("models", "--agents", 0).returncode == 2


def test_only_a_matching_benchmark_counts_as_measured(home):
    tiny_model(home / ".cache/llama.cpp")
    device, settings = find_device("cpu", None).name, {"kv": "k8v4", "weights": "Q8_0"}
    good = results.Setup("tiny-llama", device=device, settings=settings)
    others = (
        replace(good, device="another"),
        replace(good, settings=settings | {"kv": "f16"}),
        replace(good, settings=settings | {"compute_limit": 50}),
    )
    for n, setup in enumerate((good, *others)):
        rows = ({"depth": 1000, "sessions": 2, "decode_tok_s": 246.0 + n},)
        results.save(results.Run(str(n), "speed", n, 1, "done", {}, setup, (), rows))

    def listed(context):
        report = json.loads(mag("models", "--json", "--agents", 2, "--context", context).stdout)
        assert report["version"] == 1
        return SimpleNamespace(**report["models"][-1])

    assert ((near := listed(1024)).decode_tok_s, near.decode_source) == (123, "measured")
    assert listed(4096).decode_source == "estimated"
