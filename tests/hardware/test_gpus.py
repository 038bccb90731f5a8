from types import SimpleNamespace

import pytest

from mag import hardware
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
