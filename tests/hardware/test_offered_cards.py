"""Cards that a backend reaches through its own driver: which are used, and what is said."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from mag.bench import describe
from mag.cli import doctor
from mag.engine import EngineOptions, Snapshot
from mag.engine.governor import labels
from mag.engine.placement import placer
from mag.errors import MagError
from mag.hardware.amdgpu import free_set_aside
from mag.kernels.backends import select
from mag.kernels.backends.vulkan import spec
from mag.library.device import find_device, find_surroundings
from mag.library.ratings import rated_bandwidth
from mag.replicas.places import find_places
from mag.tui import topology
from tests.support.cards import Rig
from tests.support.machines import GIB, write_tree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the machines are sysfs trees")

ARC, BUILT_IN, RADEON = "0000:03:00.0", "0000:00:02.0", "0000:c3:00.0"
B580, XTX = "Intel(R) Arc(tm) B580 Graphics (BMG G21)", "AMD Radeon RX 7900 XTX (RADV NAVI31)"
HALO = "Radeon 8060S Graphics (RADV STRIX_HALO)"
ADA, TURING = (8, 9), (7, 5)
APT = "run `sudo apt install libvulkan1 mesa-vulkan-drivers`"


@pytest.fixture
def rig(tmp_path, monkeypatch):
    return Rig(tmp_path, monkeypatch)


def said(device="auto"):
    return " | ".join(map(str, select.machine_for(device).passed_over))


def failures():
    findings = doctor._passed_over(select.machine_for(), "auto")
    return [finding.mend for finding in findings if finding.mend]


def devices(device="auto"):
    return [gpu.device for gpu in select.machine_for(device).gpus]


def arc(rig, **changes):
    rig.on_bus("0x8086", ARC)
    rig.offer(B580, ARC, **{"gib": 12} | changes)


def test_the_driver_is_not_started_where_it_is_not_needed(rig):
    def ask(device):
        select.machine_for(device), labels.labels_of(device), find_device(device, None)
        select.open_gauge(labels.labels_of(device)[0])

    ask("auto")  # with no GPU at all
    arc(rig)
    rig.nvidia(ADA)
    ask("cpu")
    rig.torch(cuda=(13, 0))
    ask("auto"), ask("cuda:0,cpu")
    assert rig.enumerations == 0 and select.usable_devices() == devices() == ["cuda:0"]


def test_a_working_rocm_card_stays_with_rocm(rig):
    rig.torch(rocm=(7, 2))
    rig.amd(110000)
    rig.offer(XTX, RADEON)
    assert select.usable_devices() == devices() == ["cuda:0"] and not rig.enumerations


@pytest.mark.parametrize("version", [110000, 100301, None], ids=["known", "unknown", "unlisted"])
@pytest.mark.parametrize("build", [{}, {"cuda": (13, 0)}])
def test_an_amd_card_that_torch_cannot_use_is_used_and_listed_once(rig, version, build):
    rig.torch(**build)
    rig.amd(version)
    rig.offer(XTX, RADEON, gib=24)
    assert select.usable_devices() == devices() == ["vulkan:0"]
    assert (said(), failures()) == ("", [])


def test_an_old_nvidia_card_is_used_without_a_word(rig):
    rig.torch(cuda=(13, 0))
    rig.nvidia(TURING)
    assert select.usable_devices() == devices() == ["vulkan:0"] and said() == ""


def test_a_new_nvidia_card_is_used_and_the_better_build_is_named(rig, monkeypatch, caplog):
    rig.nvidia(ADA)
    words = "runs as vulkan:0, without its fastest kernels, since torch is built for the CPU"
    monkeypatch.setattr(
        select, "open_backend", lambda name, _: Mock(device_name=name, unproven=False)
    )
    assert placer.Placer(EngineOptions(device="auto"), "auto").home.device_name == "vulkan:0"
    assert words in caplog.text and failures() == []
    assert "+cu130" in list(doctor._passed_over(select.machine_for(), "auto"))[-1].found
    assert "Not at its best" in "".join(map("".join, topology.tree(select.machine_for())))


def test_a_software_device_is_used_only_by_name(rig):
    rig.on_bus("0x8086", ARC)
    assert select.usable_devices() == ["cpu"] and devices() == []
    assert find_device("vulkan", None).id == labels.known_label("vulkan", ["cpu"]) == "vulkan:0"
    with pytest.raises(MagError, match="no device 'vulkan:1': the devices are cpu, vulkan:0"):
        labels.known_label("vulkan:1", ["cpu"])
    with pytest.raises(MagError, match=r"no vulkan:1: 1 GPUs .* `mag hardware --device vulkan`"):
        find_device("vulkan:1", None)


def test_auto_takes_discrete_cards_by_size_and_leaves_the_integrated_one(rig):
    arc(rig)
    rig.amd(110000)
    rig.offer(XTX, RADEON, gib=24)
    rig.on_bus("0x8086", BUILT_IN)
    rig.offer("Intel(R) Graphics (LNL)", BUILT_IN, kind="integrated", gib=128)
    order = ["vulkan:1", "vulkan:0"]
    assert select.usable_devices() == [place.device for place in find_places("auto", None)] == order
    others = find_surroundings("auto", None, None).gpus
    assert [find_device("auto", None).id, *(gpu.id for gpu in others)] == order
    assert [place.free_bytes() for place in find_places("auto", 2)] == [24 * GIB - GIB // 4, None]


@pytest.mark.parametrize(("fragment", "used"), [(True, "vulkan:0"), (None, "cpu")])
def test_an_integrated_gpu_needs_matrix_units(rig, fragment, used):
    rig.on_bus("0x8086", BUILT_IN)
    rig.offer("Intel(R) Graphics", BUILT_IN, kind="integrated", fragment=fragment)
    assert select.usable_devices() == [used] and devices() == ["vulkan:0"] and said() == ""


def test_strix_halo_with_an_old_driver_is_not_left_in_silence(rig):
    rig.amd(110501, vram=0.5)
    rig.offer(HALO, RADEON, kind="integrated", fragment=None)
    assert select.usable_devices() == ["cpu"]
    assert failures()[0] == "update the graphics driver; or install a ROCm build of torch"


@pytest.mark.parametrize(
    ("value", "used"), [("", ["cpu"]), ("1", ["vulkan:1"]), ("0,1", ["vulkan:0", "vulkan:1"])]
)
def test_a_card_that_a_variable_hides_is_not_taken_by_another_way(rig, monkeypatch, value, used):
    rig.nvidia(TURING), rig.nvidia(TURING)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert select.usable_devices() == used and ("hides it" in said()) == (used == ["cpu"])
    assert find_device("vulkan:0", None).id == "vulkan:0"


def test_so_it_is_with_hips_variable(rig, monkeypatch):
    rig.amd(110000)
    rig.offer(XTX, RADEON)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    assert select.usable_devices() == ["cpu"] and "hides it" in said() and failures() == []


@pytest.mark.parametrize("address", [True, False])
def test_one_card_is_not_used_through_two_backends(rig, address):
    rig.torch(cuda=(13, 0))
    rig.nvidia(ADA)
    arc(rig)
    if not address:
        rig.adapters[0].pci_address = None
    for ask in (find_device, lambda names, _: placer.Placer(EngineOptions(device=names), "auto")):
        with pytest.raises(MagError, match="cuda:0 and vulkan are the same card"):
            ask("cuda:0,vulkan", None)
    assert devices("cuda:0,vulkan:1") == ["cuda:0", "vulkan:1", "vulkan:2"]
    assert devices("vulkan:0") == ["vulkan:0", "vulkan:1", "vulkan:2"]
    assert find_surroundings("cuda:0,vulkan:1", None, None).gpus[0].name == B580


def test_a_replica_of_a_cluster_gets_its_card_by_the_name_that_works(rig):
    rig.torch(cuda=(13, 0))
    rig.nvidia(ADA), rig.nvidia(TURING)
    assert select.device_at(0) == "cuda:0" and not rig.enumerations
    assert select.device_at(1) == "vulkan:1"


@pytest.mark.parametrize(
    ("system", "fix"),
    [
        (["linuxmint", "debian"], APT),
        (["arch"], "run `sudo pacman -S vulkan-icd-loader vulkan-intel`"),
        (["gentoo"], "install Vulkan's loader, and Mesa's driver for Intel"),
    ],
)
def test_a_card_without_a_driver_gets_the_command(rig, monkeypatch, system, fix):
    rig.on_bus("0x8086", ARC)
    monkeypatch.setattr(spec, "_system_names", lambda: system)
    monkeypatch.setattr(spec, "_adapters", Mock(side_effect=MagError("no loader")))
    assert said() == f"the Intel GPU at {ARC} is not used, since no Vulkan driver shows it: {fix}"
    assert failures() == [fix]


def test_an_amd_card_without_a_driver_gets_one_line_with_both_ways(rig):
    rig.amd(110000)
    assert said() == (
        "AMD gfx1100 (cuda:0) is not used, since torch is built for the CPU, and no Vulkan driver "
        f"shows it: {APT}; or install a ROCm build of torch"
    )


def test_a_chip_with_no_graphics_driver_is_sent_to_rocm(rig):
    rig.amd(90010)
    assert said().endswith("torch is built for the CPU: install a ROCm build of torch")


def test_built_in_graphics_without_a_driver_is_no_failure(rig):
    rig.on_bus("0x8086", BUILT_IN)
    assert APT in said() and failures() == []
    arc(rig)
    assert said() == ""


def test_a_container_without_the_device_is_told_so(rig):
    rig.on_bus("0x8086", ARC)
    (rig.root / "dev/dri/renderD128").unlink()
    assert "pass --device /dev/dri" in said() and failures() == []


def test_a_card_that_its_driver_cannot_run_is_refused_with_the_reason(rig):
    arc(rig, obstacle="its driver lacks shaderFloat16")
    words = r"\(vulkan:0\) is not used, since its driver lacks shaderFloat16: update the driver"
    assert select.usable_devices() == ["cpu"] and said().count("is not used") == 1
    for ask in (select.open_backend, lambda name: find_device(name, None)):
        with pytest.raises(MagError, match=words):
            ask("vulkan:0")


def test_auto_does_not_take_a_card_whose_compiler_is_missing(rig, monkeypatch):
    arc(rig)
    monkeypatch.setattr(spec, "find_spec", lambda name: name != "slangtorch")
    assert select.usable_devices() == ["cpu"] and failures()[0].endswith(" slangtorch`")


def test_a_benchmark_names_the_card_and_its_driver(rig):
    arc(rig)
    engine = SimpleNamespace(snapshot=Snapshot(device="vulkan:0"))
    served = SimpleNamespace(id="m", quant="Q8_0", context=64)
    target = SimpleNamespace(served=served, options=EngineOptions(device="auto"), engine=engine)
    setup = describe.after(target, describe.local(target), compared_kv=False)
    assert (setup.device, setup.settings["device"]) == (B580, "vulkan:0")
    assert setup.versions["driver"] == "Mesa 26.2" and B580 in setup.hardware["summary"]


def test_a_discrete_cards_estimate(rig):
    arc(rig)
    found = find_device("auto", None)
    assert (found.name, found.kind, found.unified) == (B580, "gpu", False)
    assert (found.memory_bytes, found.bandwidth) == (int(0.97 * 12 * GIB), 0.9 * 456e9)


@pytest.mark.parametrize(
    ("ram", "set_aside", "borrowed", "room"),
    [
        (128, 1, 64, 0.97 * 65),  # the driver's limit holds
        (128, 1, 128, 0.9 * 128 + 0.97),  # the RAM does
        (32, 96, 16, 0.97 * 112),
    ],
)
def test_unified_memory_counts_once(rig, ram, set_aside, borrowed, room):
    write_tree(rig.root, {"proc/meminfo": f"MemTotal: {ram << 20} kB\nMemAvailable: 1 kB"})
    rig.amd(110501, vram=set_aside, gtt=borrowed)
    rig.offer(HALO, RADEON, kind="integrated", gib=set_aside + borrowed)
    found = find_device("auto", None)
    assert found.unified and found.memory_bytes == pytest.approx(room * GIB)
    assert found.bandwidth == 0.9 * 256e9


def test_what_is_free_of_the_firmwares_share_is_read(rig):
    rig.amd(110501, vram=96)
    assert free_set_aside(RADEON, rig.root) == 96 * GIB - GIB // 4
    assert free_set_aside("0000:00:02.0", rig.root) == free_set_aside(None, rig.root) == 0


@pytest.mark.parametrize(
    ("name", "rated"),
    [
        (XTX, 960e9),
        ("AMD Radeon RX 7900 XT", 800e9),
        ("Intel(R) Arc(TM) A750 Graphics", 512e9),
        ("AMD Radeon Graphics (RADV GFX1151)", 256e9),
        ("AMD Radeon RX 7600M XT", None),
        ("Intel(R) Arc(tm) A770M Graphics", None),
        ("AMD Radeon RX 9070 GRE", None),
    ],
)
def test_a_rating_is_for_that_very_model(name, rated):
    assert rated_bandwidth(name) == rated
