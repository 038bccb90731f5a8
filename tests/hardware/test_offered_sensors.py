"""The sensors of a card that a backend numbers in its own way, found by its PCI address."""

import time
from types import SimpleNamespace

import pytest

from mag import hardware
from mag.engine import Snapshot
from mag.engine.governor import governor
from mag.hardware.gauge import Gauge, gauge_of
from mag.kernels.backends import select
from tests.hardware.test_offered_cards import (  # noqa: F401
    ARC,
    B580,
    BUILT_IN,
    RADEON,
    TURING,
    XTX,
    pytestmark,
    rig,
)
from tests.support.machines import GIB, write_tree

XE = {
    "hwmon/hwmon4/name": "xe",
    "hwmon/hwmon4/temp2_input": 64000,
    "hwmon/hwmon4/temp3_input": 80000,  # of its memory
    "hwmon/hwmon4/power1_max": 0,
    "hwmon/hwmon4/power2_max": 190_000_000,
}
I915 = {
    "hwmon/hwmon1/name": "i915_gt0",
    "hwmon/hwmon1/energy1_input": 5,
    "hwmon/hwmon4/name": "i915",
    "hwmon/hwmon4/temp1_input": 64000,
    "hwmon/hwmon4/power1_max": 0,
    "hwmon/hwmon4/power1_rated_max": 190_000_000,
}
PACKAGE = {
    "sys/class/hwmon/hwmon0/name": "coretemp",
    "sys/class/hwmon/hwmon0/temp1_input": 58000,
    "sys/class/powercap/intel-rapl:0/name": "package-0",
    "sys/class/powercap/intel-rapl:0/energy_uj": 0,
}


class Watched:
    """The first GPU's sensors and gauge, on a clock that the test moves."""

    def __init__(self, rig, device="auto"):  # noqa: F811
        self.now, machine = 100.0, select.machine_for(device)
        self.gpu = machine.gpu_of("vulkan:0")
        self._sensors = hardware.Sensors(rig.root, None, lambda: self.now, machine.gpus)
        self.gauge = gauge_of(self.gpu, rig.root, clock=lambda: self.now)

    def after(self, seconds):
        self.now += seconds
        return self._sensors.sample().gpus[self.gpu.index]


@pytest.mark.parametrize(
    ("files", "energy", "asleep"),
    [
        (XE, "hwmon/hwmon4/energy2_input", "tile0/gt0/gtidle/idle_residency_ms"),
        (I915, "hwmon/hwmon4/energy1_input", "drm/card1/gt/gt0/rc6_residency_ms"),
    ],
    ids=["xe", "i915"],
)
def test_an_intel_card(rig, files, energy, asleep):  # noqa: F811
    inner = {"max_link_speed": "2.5 GT/s PCIe", "max_link_width": 1}
    counters = {energy: 7_000_000, asleep: 9000}
    folder = rig.on_bus("0x8086", ARC, files | inner | counters, "0000:01:00.0/0000:02:01.0")
    write_tree(folder.parents[1], {"max_link_speed": "16.0 GT/s PCIe", "max_link_width": 8})
    rig.offer(B580, ARC, gib=12)
    card = Watched(rig)
    assert (card.gpu.power_limit_watts, card.gpu.pcie_generation, card.gpu.pcie_width) == (
        190,
        4,
        8,
    )
    assert card.after(0.001) == hardware.Reading(None, None, 12 * GIB, 64, None)

    write_tree(folder, {energy: 307_000_000, asleep: 9500})
    reading = card.after(1.999)
    assert (reading.busy, reading.watts, card.gauge.watts()) == pytest.approx((0.75, 150, 150))
    assert card.gauge.celsius() == 64 and not card.gauge.with_cpu

    write_tree(folder, {energy: 0, asleep: 0})  # the driver was loaded again
    assert (card.after(1).watts, card.gauge.watts()) == (None, None)


def test_an_intel_card_under_an_old_kernel_has_no_degrees_and_not_the_cpus(rig):  # noqa: F811
    write_tree(rig.root, PACKAGE)
    rig.on_bus("0x8086", ARC, {"hwmon/hwmon4/name": "xe"})
    rig.offer(B580, ARC)
    gauge = select.open_gauge("vulkan:0")
    assert (gauge.celsius(), gauge.watts(), gauge.pressure()) == (None, None, None)


def test_intels_built_in_graphics_has_the_packages_sensors_and_the_ram(rig):  # noqa: F811
    write_tree(rig.root, PACKAGE)
    rig.on_bus("0x8086", BUILT_IN)
    rig.offer("Intel(R) Graphics (LNL)", BUILT_IN, kind="integrated")
    card = Watched(rig)
    write_tree(rig.root, {"sys/class/powercap/intel-rapl:0/energy_uj": 50_000_000})
    assert card.after(2) == hardware.Reading(None, 56 * GIB, 256 * GIB, 58, 25)
    assert (card.gauge.celsius(), card.gauge.watts(), card.gauge.with_cpu) == (58, 25, True)
    assert card.gpu.unified_memory and card.gpu.memory_bytes is None


@pytest.mark.parametrize("version", [110000, None], ids=["listed by ROCm", "not listed"])
def test_an_amd_card(rig, version):  # noqa: F811
    rig.amd(100306, "0000:0a:00.0", vram=0.5, files={"hwmon/hwmon2/temp1_input": 40000})
    files = {"hwmon/hwmon3/temp1_input": 61000, "hwmon/hwmon3/power1_average": 210_000_000}
    rig.amd(version, files=files | {"gpu_busy_percent": 40})
    rig.offer(XTX, RADEON, gib=24)
    card = Watched(rig)
    assert card.after(1) == hardware.Reading(0.4, GIB // 4, 24 * GIB, 61, 210)
    assert (card.gauge.celsius(), card.gauge.watts()) == (61, 210)


def test_an_nvidia_card_that_the_backend_numbers_otherwise(rig):  # noqa: F811
    rig.nvidia(TURING), rig.nvidia(TURING, Temperature=lambda sensor: 51)
    rig.adapters[:2] = rig.adapters[1::-1]
    card = Watched(rig)
    assert card.after(1) == hardware.Reading(0.79, 2 * GIB, 32 * GIB, 51, 412)
    assert [select.open_gauge(f"vulkan:{n}").celsius() for n in (0, 1)] == [51, 74]


def test_a_software_device_has_the_cpus(rig):  # noqa: F811
    write_tree(rig.root, PACKAGE)
    card = Watched(rig, "vulkan")
    assert card.after(1).celsius == card.gauge.celsius() == 58


@pytest.mark.parametrize(("with_cpu", "watts"), [(True, 30), (False, 60)])
def test_the_draw_of_one_package_counts_once(monkeypatch, with_cpu, watts):
    def open_gauge(device):
        gauge = Gauge()
        gauge.watts, gauge.with_cpu = lambda: 30, with_cpu and device != "cpu"
        return gauge

    monkeypatch.setattr(governor, "open_gauge", open_gauge)
    own, counted = governor.Governor(None, None), []
    own.set({"power": 100})
    own.follow(["vulkan:0", "cpu"])
    own._stopped = SimpleNamespace(wait=lambda _: time.sleep(0.001) or bool(counted))
    own._count_energy = lambda draw, *_: counted.append(draw)
    own._watch(Snapshot)
    assert counted == [watts] == [own.status()[0].watts]
