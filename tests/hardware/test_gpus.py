from types import SimpleNamespace

import pytest

from mag import hardware
from mag.hardware.amdgpu import AmdGpus
from mag.hardware.gpu import NvLink
from mag.hardware.nvml import Nvml
from tests.support.machines import GIB, FakeNvml, card, server_tree, write_tree


@pytest.fixture
def look(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    root = write_tree(
        server_tree(tmp_path, 1, 1), {"sys/bus/pci/devices/0000:1b:00.0/numa_node": 1}
    )

    def look(*cards, driver=True):
        nvml = Nvml(FakeNvml(*cards, driver=driver))
        return hardware.describe(root, nvml).gpus, hardware.Sensors(root, nvml).sample().gpus

    return look


def test_no_driver_means_no_gpus(look):
    assert look(card(0), driver=False) == ((), ())


def test_a_card_with_its_links_and_sensors(look):
    linked = card(
        1,
        NvLinkState=lambda port: port < 4,
        NvLinkRemotePciInfo=lambda port: SimpleNamespace(busId=b"00000000:2B:00.0"),
    )
    (gpu,), (reading,) = look(linked)
    assert (gpu.capability, gpu.pcie_generation, gpu.pcie_width) == ("sm_120", 5, 16)
    assert (gpu.nvlinks, gpu.numa_node) == ((NvLink("0000:2b:00.0", 4),), 1)
    assert reading == hardware.Reading(0.79, 2 * GIB, 32 * GIB, 74, 412.0)


def test_a_card_listed_twice_is_one_and_twins_are_two(look):
    gpus, _ = look(card(0), card(0), card(1))
    assert [gpu.uuid for gpu in gpus] == ["GPU-00aa", "GPU-11aa"]


@pytest.mark.parametrize(
    ("setting", "cards"),
    [
        ("2, 0", [2, 0]),
        ("GPU-11", [1]),
        ("1,7,0", [1]),
        ("GPU-", []),
        ("", []),
        ("-1", []),
        ("0,0", []),
    ],
)
def test_cuda_visible_devices_chooses_and_orders(look, monkeypatch, setting, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    gpus, readings = look(card(0), card(1), card(2))
    assert [(gpu.index, int(gpu.uuid[4])) for gpu in gpus] == list(enumerate(cards))
    assert [reading.memory_used_bytes for reading in readings] == [(n + 1) * GIB for n in cards]


@pytest.mark.parametrize("memory", [None, SimpleNamespace(total=0, used=0)])
def test_a_card_without_memory_of_its_own_shares_the_hosts(look, memory):
    (gpu,), (reading,) = look(card(0, MemoryInfo=memory, PowerUsage=None))
    assert gpu.unified_memory and gpu.memory_bytes is None
    assert (reading.memory_total_bytes, reading.watts, reading.celsius) == (256 * GIB, None, 74)


def test_a_card_that_answers_nothing_is_kept(look):
    (gpu,), (reading,) = look({})
    assert (gpu.name, gpu.capability, reading.busy) == ("NVIDIA GPU", None, None)


def test_a_mig_slice_has_its_own_memory_and_its_cards_heat(look, monkeypatch):
    slices = [
        {"UUID": f"MIG-{n}", "MemoryInfo": SimpleNamespace(total=n * GIB, used=0)} for n in (5, 10)
    ]
    parent = card(0, MaxMigDeviceCount=7, MigDeviceHandleByIndex=dict(enumerate(slices)).get)
    assert look(parent)[0][0].uuid == "MIG-5"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-10")
    (gpu,), (reading,) = look(parent)
    assert (gpu.mig, gpu.memory_bytes, reading.celsius, reading.busy) == (True, 10 * GIB, 74, None)


@pytest.fixture
def amd(tmp_path, monkeypatch):
    """A CPU's node, a Radeon card and a Strix Halo."""
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    nodes, radeon = "sys/class/kfd/kfd/topology/nodes", "sys/class/drm/renderD128/device"
    files = {
        f"{nodes}/0/properties": "simd_count 0\ngfx_target_version 0",
        f"{nodes}/1/properties": "gfx_target_version 110000\ndrm_render_minor 128\nunique_id 255",
        f"{nodes}/2/properties": "gfx_target_version 110501\ndrm_render_minor 129",
        f"{radeon}/product_name": "Radeon RX 7900 XTX",
        f"{radeon}/mem_info_vram_total": 24 * GIB,
        f"{radeon}/mem_info_vram_used": GIB,
        f"{radeon}/gpu_busy_percent": 40,
        f"{radeon}/max_link_speed": "16.0 GT/s PCIe",
        f"{radeon}/max_link_width": 16,
        f"{radeon}/hwmon/hwmon3/temp1_input": 61000,
        f"{radeon}/hwmon/hwmon3/temp2_input": 75000,
        f"{radeon}/hwmon/hwmon3/power1_average": 210_000_000,
        f"{radeon}/hwmon/hwmon3/power1_cap": 339_000_000,
        "sys/class/drm/renderD129/device/mem_info_vram_total": GIB // 2,
        "sys/class/drm/renderD129/device/mem_info_gtt_total": 64 * GIB,
    }
    return write_tree(server_tree(tmp_path), files)


def test_amd_cards_and_their_sensors_come_from_sysfs(amd):
    nvml = Nvml(AmdGpus(amd))
    radeon, halo = hardware.describe(amd, nvml).gpus
    assert (radeon.name, radeon.capability) == ("Radeon RX 7900 XTX", "gfx1100")
    assert (radeon.memory_bytes, radeon.pcie_generation, radeon.power_limit_watts) == (
        24 * GIB,
        4,
        339,
    )
    assert (halo.name, halo.memory_bytes, halo.unified_memory) == ("AMD gfx1151", None, True)
    readings = hardware.Sensors(amd, nvml).sample()
    first, second = readings.gpus
    assert (first.busy, first.celsius, first.watts, first.memory_used_bytes) == (0.4, 61, 210, GIB)
    assert second.celsius is None and second.memory_total_bytes == readings.cpu.memory_total_bytes


@pytest.mark.parametrize(
    ("variable", "value", "seen"),
    [
        ("HIP", "1", ["gfx1151"]),
        ("ROCR", "GPU-00000000000000ff,7,1", ["gfx1100"]),
        ("CUDA", "", []),
    ],
)
def test_rocms_variables_hide_cards(amd, monkeypatch, variable, value, seen):
    monkeypatch.setenv(f"{variable}_VISIBLE_DEVICES", value)
    assert [gpu.capability for gpu in hardware.describe(amd, Nvml(AmdGpus(amd))).gpus] == seen
