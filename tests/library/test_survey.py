import json
import math
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest

from bench import reference_model
from mag import library
from mag.bench import results
from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.hardware.nvml import Nvml
from mag.kernels.planning.device import DeviceProfile
from mag.kernels.runtime.executor import Executor
from mag.library import catalog, stand_in
from mag.library.device import Surroundings, find_device
from mag.library.summary import ModelSummary
from mag.library.summary_cache import catalog_summaries, summary_of
from mag.library.survey import Plan, recommend, survey
from mag.models import trace
from mag.tui import fit
from tests.support.convert import write_gguf
from tests.support.full_size import NAMES, SOURCES, catalog_id, full_size_config
from tests.support.homes import make_home
from tests.support.logits import loaded
from tests.support.machines import GIB, FakeNvml, card, pretend_torch
from tests.support.models import edit_json, tiny_model
from tests.support.processes import mag

H100 = DeviceProfile("gpu", "H100", 77 * GIB, 3.03e12, "measured", "cuda:0")
HOST = DeviceProfile("cpu", "CPU", 115 * GIB, 100e9, "measured", "cpu")
LEAN = "IQ4_XS", "MXFP4"  # 4.25 bits a weight


@pytest.fixture(scope="module")
def mag_folder(tmp_path_factory):
    """Shared, so that the catalog is traced once."""
    return make_home(tmp_path_factory.mktemp("mag"))


@pytest.fixture(autouse=True)
def home(tmp_path, mag_folder, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MAG_HOME", str(mag_folder))
    monkeypatch.setenv("MAG_DEVICE", "cpu")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "home/ollama"))
    for name in ("XDG_CACHE_HOME", "LLAMA_CACHE", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


def expected(name, quant=None, agents=1, kv="k8v4"):
    entry = catalog.entries()[name]
    return catalog_summaries(entry, agents, kv, "q8")[entry.quants.index(quant)]


@pytest.mark.parametrize("family", ["qwen35moe", "gemma4", "gemma4moe", "nemotron_h_moe", "lfm2"])
def test_a_stand_in_costs_what_the_model_itself_does(tmp_path, family):
    checkpoint = open_checkpoint(tiny_model(tmp_path, family, "hf"))
    entry = catalog.CatalogEntry("tiny", "org/tiny", checkpoint.config.values)
    (made,) = stand_in.summaries(entry, 3, "k8v4", "q8")
    real = ModelSummary.of(trace(checkpoint), 3, "k8v4")
    assert made == replace(real, cost=made.cost, growth=made.growth)
    assert made.growth == pytest.approx(real.growth, rel=0.02)
    made, real = made.cost, real.cost
    assert made == replace(real, rest=made.rest, layers=made.layers)
    close = {name: getattr(made.total, name) for name in ("dense", "dense_read")}
    assert made.total == real.total._replace(**close)
    for name, value in close.items():  # its routers are 16-bit, and it repeats constants
        assert value == pytest.approx(getattr(real.total, name), rel=0.02)


@pytest.mark.parametrize("family", ["qwen35", "gemma4", "nemotron_h"])
def test_an_agents_memory_is_what_the_executor_lays_out(tmp_path, family):
    """With windows, shared keys and recurrent state."""
    path = tiny_model(tmp_path, family)
    cost = ModelSummary.of(trace(open_checkpoint(path)), 1, "k8v4").cost
    with loaded(path) as model:
        executor = Executor(
            model.backend, model.graph, model.weights, kv="k8v4", context=64, slots=1
        )
        executor.close()
    assert cost.total.page == executor.pages.item_bytes
    assert cost.total.state == executor.states.item_bytes


def test_windows_shared_keys_and_per_layer_rows_bound_a_step():
    cost, head = expected("gemma-4-e2b", "UD-Q4_K_XL").cost, 14 / 8  # bytes a column of K and V
    assert cost.total.attention(32768).bytes == head * (7 * 512 * 32768 + 28 * 256 * 512)
    assert cost.total.page == head * 3 * 512 * 64
    assert cost.row_bytes < 100_000  # the logits are not made for each token of a prompt
    assert 0.48 < cost.total.dense_read / cost.weight_bytes < 0.51


def test_the_catalogs_sizes_agree_with_its_shapes():
    entries = catalog.entries().values()
    assert sum(expected(e.id, e.quants[0]).parameters > 1e9 for e in entries) >= 18
    for entry in entries:
        if entry.bytes:
            assert 2 * expected(entry.id).parameters == pytest.approx(entry.bytes, rel=0.001)
        for quant, size in entry.files.items():
            summary, nominal = expected(entry.id, quant), int(re.search(r"\d", quant)[0])
            bits = 8 * summary.cost.weight_bytes / summary.parameters
            if entry.id == "qwen3.8-flash-next":  # its n-grams, as the published headers have them
                size -= 54_400_261_120 if nominal > 4 else 28_800_138_240
            # The UD-IQ mixes hold many experts in the type below their name's.
            least = nominal + (-0.25 if "UD-IQ" in quant else 0.25 if quant in LEAN else 0.49)
            assert 0.95 * size < summary.cost.weight_bytes < size, (entry.id, quant)
            assert least < bits < (8.53 if quant == "Q8_0" else nominal + 3.6), (entry.id, quant)


@pytest.mark.parametrize("source", SOURCES)
def test_the_catalogs_settings_say_as_much_as_a_whole_config(source):
    spellings = {"full_attn_idxs", "sliding_window_pattern", "hybrid_override_pattern"}
    compared = 0
    for name in NAMES:
        if not (entry := catalog.entries().get(catalog_id(name))):
            continue
        config = full_size_config(name, source)
        config = config | config.get("text_config", {}) | {"model_type": config["model_type"]}
        config.setdefault("tie_word_embeddings", config.get("tie_embedding"))
        for key in entry.config.keys() & config.keys() | entry.config.keys() - spellings:
            if key != "block_auto_adjust_ff_dim" or key in config:
                assert entry.config[key] == config[key], (name, key)
        whole = replace(entry, config=config)
        assert stand_in.summaries(whole, 1, "k8v4", "q8") == catalog_summaries(
            entry, 1, "k8v4", "q8"
        )
        compared += 1
    assert compared == 17


def stored_bytes(tensors):
    blocks = gguf.GGML_QUANT_SIZES
    return sum(math.prod(t.shape) // blocks[t.kind][0] * blocks[t.kind][1] for t in tensors)


def with_flash_nexts_types(tensor):
    """UD-Q4_K_XL has the experts' down matrices in Q5_1, and in five layers in Q8_0."""
    if "ffn_down_exps" not in tensor.name:
        return tensor
    fine = int(tensor.name.split(".")[1]) < 5
    return tensor._replace(kind=gguf.GGMLQuantizationType["Q8_0" if fine else "Q5_1"])


@pytest.mark.parametrize("name", [n for n in reference_model.MODELS if n != "qwen4-35b-a3b"])
def test_the_reference_files_have_the_real_sizes(name):
    """Qwen4-35B-A3B's shapes are assumed, and there is no published file to compare with."""
    entry, tensors = catalog.entries()[name], reference_model.MODELS[name](False).tensors
    summary = expected(name, entry.quants[0])
    if name == "qwen3.8-flash-next":
        table = [t for t in tensors if t.name == "per_layer_token_embd.weight"]
        assert stored_bytes(table) == pytest.approx(28_800_138_240, rel=1e-5)
        tensors = [with_flash_nexts_types(t) for t in tensors if t is not table[0]]
    assert sum(math.prod(t.shape) for t in tensors) == pytest.approx(summary.parameters, rel=1e-5)
    if name == "glm-4.7-flash":  # whose published types are unknown: its speed must not flatter
        assert summary.cost.weight_bytes < stored_bytes(tensors) < 1.1 * summary.cost.weight_bytes
    else:
        assert stored_bytes(tensors) == pytest.approx(summary.cost.weight_bytes, rel=0.015)


def test_a_table_of_ngrams_takes_no_memory():
    """The published 16-bit file has two bytes for each weight and each number of the table."""
    entry = catalog.entries()["qwen3.8-flash-next"]
    whole = replace(entry, files={"BF16": 354_029_930_496}, table_bits={"BF16": 16})
    (summary,) = stand_in.summaries(replace(whole, fine_trunk=False), 1, "k8v4", "q8")
    assert summary.cost.weight_bytes == pytest.approx(2 * summary.parameters, rel=0.001)


def test_estimates_agree_with_the_figures_of_an_h100():
    cost = expected("qwen3.6-35b-a3b", "UD-Q4_K_XL", kv="k8v8").cost
    for context, measured in ((4096, 712), (65536, 592), (196608, 450)):
        assert cost.decode_rate(H100, context) == pytest.approx(measured, rel=0.05)
    assert cost.memory_bytes(H100, 0) / 2**20 == pytest.approx(21594 + 716 + 612, rel=0.02)


def test_offloaded_experts_agree_with_the_figure_of_an_h100():
    cost = expected("qwen3.6-35b-a3b", "UD-Q4_K_XL").cost
    capped = replace(H100, memory_bytes=8 * GIB, link=40.96e9)  # as listed for PCIe 5 x16
    layout = Surroundings((), HOST).lay_out(cost, capped, 4096)
    assert layout.lines() == ["layers 1-40 on cuda:0, experts from RAM"]
    assert 1 / layout.decode_seconds == pytest.approx(75.2, rel=0.05)


@pytest.mark.parametrize("device", [H100, HOST], ids=["gpu", "cpu"])
@pytest.mark.parametrize("agents", [1, 3])
def test_the_solver_and_the_listing_agree_on_every_whole_model(device, agents):
    """On its speed, and to the byte on whether it fits."""
    around, context = Surroundings((), HOST), 5000
    for entry in catalog.entries().values():
        cost = expected(entry.id, entry.quants[0], agents).cost
        needed = cost.memory_bytes(device, context)
        enough, short = (replace(device, memory_bytes=needed + more) for more in (1, -1))
        layout = around.lay_out(cost, enough, context)
        assert layout.whole and cost.longest_context(enough, context) == context
        assert 1 / layout.decode_seconds == pytest.approx(cost.decode_rate(device, context))
        split = around.lay_out(cost, short, context)
        assert not (split and split.whole) and cost.longest_context(short, context) < context


def test_like_cards_that_hold_a_model_together_keep_like_room_for_context():
    for name in ("gemma-4-26b-a4b", "qwen3.6-35b-a3b"):
        for quant in catalog.entries()[name].quants:
            cost = expected(name, quant).cost
            each = replace(H100, memory_bytes=cost.weight_bytes)
            layout = Surroundings((each,), HOST).lay_out(cost, each, 16384)
            assert abs(layout.spare[0] - layout.spare[1]) < cost.weight_bytes / 10


def test_a_summary_comes_back_from_its_file_as_it_was_made(tmp_path):
    path = tiny_model(tmp_path, "gemma4moe")
    made, kept = (summary_of(path, 2, "k8v4", "q8") for _ in range(2))
    assert kept == made and kept.cost.decode_rate(H100, 99) == made.cost.decode_rate(H100, 99)


def test_the_longest_context_is_where_memory_ends():
    cost = expected("qwen3.6-27b", "UD-Q4_K_XL", agents=4).cost
    device = replace(H100, memory_bytes=23 * GIB)
    longest = cost.longest_context(device, 262144)
    assert cost.memory_bytes(device, longest) <= 23 * GIB < cost.memory_bytes(device, longest + 1)


@pytest.mark.parametrize(
    ("gib", "bandwidth", "plan", "best"),
    [
        (31, 1.6e12, Plan(32768), "qwen3.8-27b:UD-Q4_K_XL"),
        (31, None, Plan(32768), "qwen3.8-27b:UD-Q4_K_XL"),
        (31, 2.5e11, Plan(32768), "qwen3.6-35b-a3b:UD-Q4_K_XL"),
        (11, 4e11, Plan(32768), "qwen3.5-9b:UD-Q4_K_XL"),
        (31, 1e9, Plan(32768), "qwen3.5-0.8b:Q4_K_M"),
        (1, 1.6e12, Plan(32768), None),
        (23, 9e11, Plan(32768), "qwen3.8-27b:UD-Q4_K_XL"),
        (77, 3e12, Plan(32768), "qwen3.8-flash-next:UD-IQ4_XS"),
        (47, 1.6e12, Plan(32768), "qwen3.8-27b:UD-Q4_K_XL"),  # not Flash-Next in 1 bit, which fits
    ],
)
def test_the_recommendation(gib, bandwidth, plan, best):
    found = survey(replace(H100, memory_bytes=gib * GIB, bandwidth=bandwidth), plan, {})
    assert (found.recommended and found.recommended.model) == best


def test_a_split_model_is_recommended_only_if_it_is_abler_and_brisk():
    listings = survey(H100, Plan(32768), {}).listings
    small, able, finer = (
        next(one for one in listings if one.model == name)
        for name in ("qwen3.5-9b:UD-Q4_K_XL", "qwen3.8-27b:UD-Q4_K_XL", "qwen3.8-27b:UD-Q5_K_XL")
    )
    split = replace(able, fits=False, draws_on="RAM", decode_tok_s=30.0)
    assert recommend([small, split]) == split
    assert recommend([small, split, finer]) == finer
    for worse in ({"decode_tok_s": 15.0}, {"decode_tok_s": None}, {"draws_on": "disk"}):
        assert recommend([small, replace(split, **worse)]) == small
    assert recommend([able, finer]) == able
    assert recommend([able, here := replace(finer, path="here")]) == here


def test_ranks_follow_scores_whose_sources_are_given():
    listed = json.loads(mag("models", "--json").stdout)["models"]
    scored = {one["model"].partition(":")[0]: one for one in listed if one["score"]}
    assert all(one["rank"] is None for one in listed if not one["score"])
    best_first = sorted(scored.items(), key=lambda item: -item[1]["score"]["percent"])
    assert [one["rank"] for _, one in best_first] == [*range(1, len(scored) + 1)]
    page = (Path(__file__).parents[2] / "docs/catalog.md").read_text()
    for name, one in best_first:
        row = re.escape(f"| {one['rank']} | `{name}` | {one['score']['percent']} | ")
        label = re.search(row + r"(\[.+\]) \|", page)[1]
        assert f"{label}: {one['score']['source']}\n" in page


def test_a_downloaded_variant_with_a_lower_case_name_is_listed_once(tmp_path, hub):
    entry = catalog.entries()["gpt-oss-20b"]
    (name,) = entry.file_names("mxfp4")
    hub.repositories[entry.repo] = {name: tiny_model(tmp_path).read_bytes()}
    library.resolve(entry.id)
    here = [one.model for one in survey(H100, Plan(1024), {}).listings if one.path]
    assert here == ["gpt-oss-20b:mxfp4"]


@pytest.mark.parametrize(
    ("cards", "ram", "draws_on"), [((16, 16), 64, "GPUs"), ((10,), 64, "RAM"), ((10,), 8, "disk")]
)
def test_a_model_that_fits_by_a_layout_is_runnable(cards, ram, draws_on):
    first, *others = (
        replace(H100, memory_bytes=gib * GIB, id=f"cuda:{i}", link=40e9)
        for i, gib in enumerate(cards)
    )
    around = Surroundings(
        tuple(others), DeviceProfile("cpu", "CPU", ram * GIB, 40e9, "measured", "cpu")
    )
    listings = {one.name: one for one in survey(first, Plan(32768), {}, around).listings}
    moe, small = listings["qwen3.6-35b-a3b:UD-Q4_K_XL"], listings["smollm2-135m"]
    assert (moe.fits, moe.runnable, moe.draws_on) == (False, True, draws_on)
    assert moe.layout[0].startswith("layers 1-") and 0 < moe.decode_tok_s < 700
    assert small.runnable and not small.layout
    assert listings["qwen3.6-27b:UD-Q8_K_XL"].runnable == (ram > 8)


def test_a_gpus_bandwidth_comes_from_its_bus_and_clock(monkeypatch):
    pretend_torch(monkeypatch, cuda=(13, 0))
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
    studio = tiny_model(home / "moved/org/repo", shard_tensors=12)
    (home / ".lmstudio").mkdir()
    edit_json(home / ".lmstudio/settings.json", downloadsFolder=str(home / "moved"))
    twin = tiny_model(home / ".cache/llama.cpp")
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
    here = [one for one in found.listings if one.path]
    assert [(one.model, one.found_in, one.path) for one in here] == [
        ("tiny-llama", "LM Studio", str(studio)),
        (str(twin), "llama.cpp", str(twin)),
        ("tiny-qwen3", "llama.cpp", str(llama)),
        ("tiny:1b", "Ollama", str(tags / "1b")),
    ]
    assert [str(library.resolve(one.model).path) for one in here] == [one.path for one in here]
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
    with pytest.raises(MagError, match=r"did you mean qwen3\.6-27b\?"):
        library.remove("qwen3.6-27")
    assert library.remove("qwen3.6-27b") == (model.id, len(data))
    for typed, meant in {"qwen36-27b": "qwen3.6-27b", "gemma4-26b": "gemma-4-26b-a4b"}.items():
        with pytest.raises(MagError, match=f"did you mean {meant}[?]"):
            library.resolve(typed)


@pytest.mark.parametrize("name", ["gemma-4-e2b", "qwen3.5-122b-a10b", "qwen3.8-flash-next"])
def test_a_drafter_is_fetched_once_and_is_no_model(tmp_path, hub, name):
    drafter = catalog.entries()[name].drafter
    data = write_gguf(tmp_path / "d.gguf", {"general.architecture": "dflash"}).read_bytes()
    loose = {"config.json": b"{}", "model.safetensors": b"weights"}
    hub.repositories[drafter.repo] = {drafter.file: data} if drafter.file else loose
    assert library.resolve_drafter(drafter, download=False) is None
    path = library.resolve_drafter(drafter)
    assert (path.read_bytes() == data) if drafter.file else (path / "model.safetensors").exists()
    asked = len(hub.requests)
    assert library.resolve_drafter(drafter) == path and len(hub.requests) == asked
    found = survey(H100, Plan(32768), {})
    assert not found.problems and not any(one.path for one in found.listings)
    library.remove(drafter.repo)
    assert library.resolve_drafter(drafter, download=False) is None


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


def test_a_benchmark_through_one_backend_says_nothing_of_another(home):
    settings = {"kv": "k8v8", "weights": "Q8_0", "device": "vulkan:1"}
    setup = results.RunSetup("tiny-llama", device="H100", settings=settings)
    rows = ({"depth": 1000, "sessions": 1, "decode_tok_s": 246.0},)
    results.save(results.Run("0", "speed", 0, 1, "done", {}, setup, (), rows))
    cards = (
        DeviceProfile("gpu", "H100", GIB, None, "estimated", n) for n in ("vulkan:0", "cuda:0")
    )
    assert [bool(fit.measured(each, Plan(1000, 1, "k8v8"))) for each in cards] == [True, False]


def test_only_a_matching_benchmark_counts_as_measured(home):
    tiny_model(home / ".cache/llama.cpp")
    device, settings = find_device("cpu", None).name, {"kv": "k8v8", "weights": "Q8_0"}
    good = results.RunSetup("tiny-llama", device=device, settings=settings)
    others = (
        replace(good, device="another"),
        replace(good, settings=settings | {"kv": "f16"}),
        replace(good, settings=settings | {"compute_limit": 50}),
    )
    for n, setup in enumerate((good, *others)):
        rows = ({"depth": 1000, "sessions": 2, "decode_tok_s": 246.0 + n},)
        results.save(results.Run(str(n), "speed", n, 1, "done", {}, setup, (), rows))
    rows = ({"depth": 1000, "sessions": 2, "decode_tok_s": 10.0},)
    results.save(results.Run("9", "speed", 9, 1, "disturbed", {}, good, (), rows, (), 1))

    def listed(context):
        report = json.loads(mag("models", "--json", "--agents", 2, "--context", context).stdout)
        assert report["version"] == 1
        return SimpleNamespace(**report["models"][-1])

    assert ((near := listed(1024)).decode_tok_s, near.decode_source) == (123, "measured")
    assert listed(4096).decode_source == "estimated"


def test_weights_count_as_mlx_holds_them_and_are_not_laid_out(tmp_path):
    mac, host = find_device("mlx", 26 * GIB), find_device("cpu", 26 * GIB)
    mac, host = (replace(device, memory_bytes=26 * GIB) for device in (mac, host))
    eight = ModelSummary.of(trace(open_checkpoint(tiny_model(tmp_path))), 1, "k8v4")
    assert eight.cost_on(host) == eight.cost
    growth = eight.cost_on(mac).weight_bytes / eight.cost.weight_bytes
    assert growth == pytest.approx(9 / 8.5, abs=0.01)

    def listed(device):
        found = survey(device, Plan(32768, 1, "k8v4", "q8"), {}).listings
        return next(each for each in found if each.model == "qwen3.6-35b-a3b:UD-Q4_K_XL")

    assert listed(host).fits and not listed(mac).runnable
