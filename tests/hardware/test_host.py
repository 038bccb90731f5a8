import pytest
from pydantic import TypeAdapter

from mag import hardware
from mag.hardware.cpu import Cache, describe_cpu
from mag.hardware.nvml import Nvml
from tests.support.machines import GIB, server_tree, write_tree

EVERY_CPU = frozenset(range(64))
CGROUP = "sys/fs/cgroup"


@pytest.fixture
def root(tmp_path):
    return server_tree(tmp_path)


def test_threads_are_physical_cores_within_the_affinity_mask(root):
    assert hardware.usable_threads(root, EVERY_CPU) == 32
    assert hardware.usable_threads(root, frozenset({0, 32, 1, 2})) == 3


@pytest.mark.parametrize(
    ("quota", "threads"),
    [
        ("200000 100000", 2),
        ("250000 100000", 2),
        ("10000 100000", 1),
        ("max 100000", 32),
        ("?", 32),
    ],
)
def test_a_quota_caps_the_threads(root, quota, threads):
    write_tree(root, {f"{CGROUP}/cpu.max": quota})
    assert hardware.usable_threads(root, EVERY_CPU) == threads


def test_the_limits_of_a_parent_group_hold(root):
    files = {
        "proc/self/cgroup": "0::/jobs/one",
        f"{CGROUP}/jobs/cpu.max": "400000 100000",
        f"{CGROUP}/jobs/memory.max": 8 * GIB,
        f"{CGROUP}/jobs/one/cpu.max": "max 100000",
        f"{CGROUP}/jobs/one/memory.max": "max",
    }
    write_tree(root, files)
    assert hardware.usable_threads(root, EVERY_CPU) == 4
    assert hardware.memory_limit(root) == 8 * GIB


def test_page_cache_is_not_taken_memory(root):
    assert hardware.available_memory(root) == 200 * GIB
    files = {
        f"{CGROUP}/memory.max": 8 * GIB,
        f"{CGROUP}/memory.current": 7 * GIB,
        f"{CGROUP}/memory.stat": f"anon {GIB}\nactive_file {2 * GIB}\ninactive_file {4 * GIB}",
    }
    assert hardware.available_memory(write_tree(root, files)) == 7 * GIB


def test_the_first_version_of_cgroups_is_read_too(root):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        f"{CGROUP}/cpu/cpu.cfs_quota_us": 300000,
        f"{CGROUP}/cpu/cpu.cfs_period_us": 100000,
        f"{CGROUP}/memory/memory.limit_in_bytes": 8 * GIB,
        f"{CGROUP}/memory/memory.usage_in_bytes": 5 * GIB,
        f"{CGROUP}/memory/memory.stat": f"total_inactive_file {3 * GIB}",
    }
    write_tree(root, files)
    assert hardware.usable_threads(root, EVERY_CPU) == 3
    assert (hardware.memory_limit(root), hardware.available_memory(root)) == (8 * GIB, 6 * GIB)


def test_sockets_caches_and_nodes(root):
    cpu = describe_cpu(root, EVERY_CPU)
    assert cpu.name == "Example CPU 9000"
    assert [(socket.cores, socket.threads) for socket in cpu.sockets] == [(16, 32), (16, 32)]
    assert cpu.sockets[1].caches == (Cache("L1d", 48 << 10, 16), Cache("L3", 32 << 20, 1))
    assert (cpu.numa_nodes[1].cpus, cpu.numa_nodes[1].memory_bytes) == ("16-31,48-63", 128 * GIB)


@pytest.mark.parametrize(
    ("cpuinfo", "units"),
    [
        ("flags : avx2 fma f16c avx512f", ("avx2",)),
        ("flags : avx2 fma f16c avx_vnni\nflags : avx2 fma f16c", ("avx2",)),
        ("flags : avx512f avx512bw avx512vl avx512dq avx512_vnni", ("avx512_vnni", "avx512")),
        ("Features : fp asimd asimddp", ("dotprod", "neon")),
        ("flags : sse2", ()),
    ],
)
def test_a_vector_unit_needs_all_its_flags_on_every_core(tmp_path, cpuinfo, units):
    assert hardware.vector_units(write_tree(tmp_path, {"proc/cpuinfo": cpuinfo})) == units


def test_a_machine_without_sysfs_is_still_described(tmp_path):
    machine = hardware.describe(tmp_path, Nvml(None))
    assert machine.cpu.usable_threads >= 1 and machine.memory_bytes > 0 and machine.gpus == ()
    reading = hardware.Sensors(tmp_path, Nvml(None)).sample().cpu
    assert (reading.celsius, reading.watts) == (None, None)


def test_this_machine_round_trips_through_json():
    machine, adapter = hardware.describe(), TypeAdapter(hardware.Machine)
    assert adapter.validate_json(adapter.dump_json(machine)) == machine


def test_cpu_sensors_follow_counters_that_wrap(root, monkeypatch):
    monkeypatch.setattr("mag.hardware.sensors.allowed_cpus", lambda: frozenset({0}))
    rapl, hwmon = "sys/class/powercap/intel-rapl", "sys/class/hwmon/hwmon"
    files = {
        "proc/stat": "cpu0 100 0 0 100 0 0 0 0\ncpu1 0 0 0 0 0 0 0 0",
        f"{rapl}:0/name": "package-0",
        f"{rapl}:0/energy_uj": 950_000_000,
        f"{rapl}:0/max_energy_range_uj": 1_000_000_000,
        f"{rapl}:1/name": "psys",
        f"{hwmon}0/name": "nvme",
        f"{hwmon}0/temp1_input": 90_000,
        f"{hwmon}1/name": "k10temp",
        f"{hwmon}1/temp1_input": 52_500,
    }
    sensors = hardware.Sensors(write_tree(root, files), Nvml(None), iter([10.0, 12.0]).__next__)
    later = {
        "proc/stat": "cpu0 175 0 0 125 0 0 0 0\ncpu1 0 0 0 900 0 0 0 0",
        f"{rapl}:0/energy_uj": 150_000_000,
    }
    write_tree(root, later)
    assert sensors.sample().cpu == hardware.Reading(0.75, 56 * GIB, 256 * GIB, 52.5, 100.0)
