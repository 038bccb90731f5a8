import os
from types import SimpleNamespace

import pytest

from mag.hardware import describe_disk
from mag.hardware.gauge import GpuGauge, MacGauge
from tests.support.machines import write_tree


def gauge(energies):
    """Read at 0, 0.25, ... s. The card's own figure is 300 W."""
    answers = {"DeviceGetPowerUsage": lambda: 300_000}
    answers["DeviceGetTotalEnergyConsumption"] = iter(energies).__next__
    nvml = SimpleNamespace(ask=lambda name, card: answers[name]())
    return GpuGauge(nvml, None, iter(n / 4 for n in range(9)).__next__)


@pytest.mark.parametrize(
    ("energies", "watts"),
    [([0, 100_000, 150_000], [300, 400, 200]), ([None] * 3, [300] * 3), ([9, 9, 1], [300] * 3)],
    ids=["counter", "none", "stuck or reset"],
)
def test_gpu_power_comes_from_the_energy_counter_where_that_works(energies, watts):
    card = gauge(energies)
    assert [card.watts() for _ in energies] == watts


def test_a_folder_yet_to_be_made_is_on_its_parents_disk(tmp_path):
    number = tmp_path.stat().st_dev
    block = f"sys/dev/block/{os.major(number)}:{os.minor(number)}"
    files = {
        "proc/self/mounts": f"/dev/a / ext4 rw 0 0\n/dev/b {tmp_path.resolve()} xfs rw 0 0",
        f"{block}/queue/rotational": 0,
        f"{block}/device/model": "Example 990",
    }
    disk = describe_disk(tmp_path / "not/yet", write_tree(tmp_path / "root", files))
    assert (disk.device, disk.filesystem, disk.model) == ("/dev/b", "xfs", "Example 990")
    assert disk.rotational is False and 0 < disk.free_bytes <= disk.total_bytes


@pytest.mark.parametrize(("status", "pressure"), [(0, 2), (1, None)])
def test_a_mac_gives_thermal_pressure_and_no_degrees(status, pressure):
    def register(name, token):
        token.contents.value = 7 * (name == b"com.apple.system.thermalpressurelevel")
        return status

    def state(token, level):
        level.contents.value = 2
        return token.value != 7

    mac = MacGauge(SimpleNamespace(notify_register_check=register, notify_get_state=state))
    assert (mac.pressure(), mac.celsius()) == (pressure, None)
