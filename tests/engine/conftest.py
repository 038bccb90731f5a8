import contextlib
import functools

import pytest

from mag.engine import Engine, EngineOptions
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.memory.pool import HostArena
from mag.kernels.runtime.step import Fence
from mag.library import LocalModel
from tests.support.engines import DEVICES, runner_of
from tests.support.forcing import draft_eagerly
from tests.support.models import tiny_model


class _LateFence(Fence):
    def __init__(self):
        self._waited = False

    def passed(self):
        return self._waited

    def wait(self):
        self._waited = True


@pytest.fixture(autouse=True)
def late_fences(monkeypatch):
    """The CPU reports a step only when waited for, so the runner queues ahead as on a GPU."""
    monkeypatch.setattr(CpuBackend, "fence", lambda self: _LateFence())


@pytest.fixture
def store_folder(tmp_path):
    return tmp_path / "prefixes"


@pytest.fixture(scope="session")
def local_model(tmp_path_factory):
    @functools.cache
    def local_model(family, seed=0):
        path = tiny_model(tmp_path_factory.mktemp("model"), family, seed=seed)
        return LocalModel(f"{family}-{seed}", path)

    return local_model


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["llama", "qwen35"])
def family(request):
    """One with attention alone, and a hybrid."""
    return request.param


@pytest.fixture
def serve(local_model, store_folder):
    """Starts engines, and stops them after the test."""
    with contextlib.ExitStack() as running:

        def serve(family="llama", device="cpu", **options):
            usual = {"tune": False, "activations": "f16", "sessions": 4, "store": store_folder}
            usual["draft"] = "off"  # whether drafts are made depends on the clock
            engine = Engine(EngineOptions(device, **usual | options))
            engine.add_model(local_model(family))
            return running.enter_context(engine)

        yield serve


@pytest.fixture
def eager(monkeypatch):
    draft_eagerly(monkeypatch)


@pytest.fixture
def cramped(serve):
    """Starts an engine whose `--memory` holds one session of so many tokens, and little more."""

    def cramped(family, tokens, **options):
        probe = serve(family, **options)
        probe.load()
        cache = runner_of(probe).cache
        room = cache.bytes_for(tokens // PAGE_TOKENS + 1, 1) + 3 * HostArena.granule
        memory = probe.snapshot.memory.held + room
        probe.stop()
        return serve(family, memory=memory, **options)

    return cramped
