import codecs
import functools
import gc
import os
import random
import re
import signal
import sys
from pathlib import Path

import hypothesis
import pytest

from mag.hardware import bandwidth, usable_threads
from tests.support.homes import keep_kernels, lasting_kernels, make_home

if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported

os.environ["USE_HUB_KERNELS"] = "NO"  # as an oracle, transformers runs only its own plain code

# Sockets need it. Python remembers a first lookup that fails, as it may among a test's patches.
codecs.lookup("idna")

# No test is timed, and each draws the same inputs in every run.
hypothesis.settings.register_profile(
    "mag", deadline=None, derandomize=True, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("mag")


@pytest.fixture(scope="session", autouse=True)
def mag_home(tmp_path_factory):
    """Keeps tests away from the user's settings, tuning and caches."""
    for name in [name for name in os.environ if name.startswith("MAG_")]:
        if not name.startswith("MAG_TEST_"):
            del os.environ[name]
    home = make_home(tmp_path_factory.mktemp("home"), lasting := lasting_kernels())
    os.environ["MAG_HOME"] = str(home)
    yield home
    keep_kernels(home, lasting)


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    """A `MAG_HOME` for this test alone, in which no kernel needs compiling again."""
    home = make_home(tmp_path / "mag-home")
    monkeypatch.setenv("MAG_HOME", str(home))
    return home


@pytest.fixture(scope="session", autouse=True)
def signals_reach_children():
    """`nohup` and `&` ignore signals, and children would inherit that. A handler they do not."""
    for number in signal.Signals:
        wanted = number.name in ("SIGHUP", "SIGINT", "SIGQUIT")
        if wanted and signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def ram_measured_once():
    """Each load over several devices would fill hundreds of megabytes again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bandwidth, "of_ram", functools.cache(bandwidth.of_ram))
        yield


@pytest.fixture(scope="module", autouse=True)
def earlier_objects_frozen():
    """Each unload collects garbage, and would look at all that earlier modules have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers whichever tests ran before it."""
    random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for a server or a clock."""
    return usable_threads() + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays, so no collection of garbage need look at it, as each unload would."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)  # at 700, a quarter of a workbench test goes to collecting
        gc.enable()


def pytest_collection_modifyitems(items):
    """Long tests go first, so that no worker is left alone with one at the end."""
    for item in items:
        slow = any(
            map(item.get_closest_marker, ("gpu", "amd", "vulkan", "weights", "peer", "long"))
        )
        if slow and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(1200))
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("amd") and not os.environ.get("MAG_TEST_AMD"):
        pytest.skip("takes minutes: set MAG_TEST_AMD=1")
    if marks := list(item.iter_markers("vulkan")):
        wanted = ("all",) if any(mark.kwargs.get("whole") for mark in marks) else ("1", "all")
        if os.environ.get("MAG_TEST_VULKAN") not in wanted:
            pytest.skip(f"run MAG_TEST_VULKAN={wanted[0]} make test-vulkan")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Vulkan's validation layer prints what it finds."""
    report = yield
    found = item.get_closest_marker("vulkan") and re.search(
        r"Validation (Error|Warn).*", report.capstdout, re.S
    )
    if report.passed and found:
        report.outcome, report.longrepr = "failed", found[0][:3000]
    return report
