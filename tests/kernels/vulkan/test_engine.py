"""Some of the engine's own tests, and a real model's reply, on Vulkan."""

import gc
import inspect

import pytest

from mag.engine.commands import Unload
from tests.engine import test_generation, test_prefixes, test_tiers
from tests.engine.conftest import eager, local_model, serve, store_folder  # noqa: F401
from tests.engine.speculative import test_exactness
from tests.support.engines import ask, loaded_of, state_of, until, words

pytestmark = pytest.mark.vulkan
TESTS = [
    test_generation.test_penalties_and_bias_reach_the_sampler,
    test_generation.test_a_constraint_binds_its_own_session_only,
    test_prefixes.test_each_turn_resumes_at_the_last_token_of_the_reply,
    test_tiers.test_a_prefix_comes_back_from_ram,
    test_tiers.test_a_session_resumes_after_an_unload_and_after_a_restart,
    test_exactness.test_sessions_verify_together_and_end_apart,
]


@pytest.mark.parametrize("test", TESTS, ids=lambda test: test.__name__[5:])
def test_the_engine(request, test):
    if test.__module__ == test_exactness.__name__:
        request.getfixturevalue("eager")
    given, names = {"device": "vulkan", "family": "qwen35"}, inspect.signature(test).parameters
    assert "device" in names
    test(**{name: given.get(name) or request.getfixturevalue(name) for name in names})


def test_a_hybrid_has_64_slots_and_holds_no_state_for_idle_ones(serve):  # noqa: F811
    engine = serve("qwen35", "vulkan", sessions=64)
    engine.load()
    executor = loaded_of(engine).executor
    assert executor.slots == 64
    assert executor.states.backed_bytes == executor.states.vacant_bytes == 0


def test_an_unload_gives_all_memory_back(backend, serve):  # noqa: F811
    engine, memory = serve("qwen35", "vulkan", disk=0), backend._gpu.memory
    gc.collect()
    backend.idle()
    before = memory.held_bytes
    ask(engine, words(70))
    assert memory.held_bytes > before
    engine.command(Unload())
    until(lambda: state_of(engine) == "unloaded")
    until(lambda: memory.held_bytes <= before)
