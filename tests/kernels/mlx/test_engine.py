"""The engine's own tests of caching, tiers, batching and drafting, on MLX."""

import gc
import inspect

import mlx.core as mx
import pytest

from mag.engine.commands import Unload
from mag.kernels.backends.mlx.backend import MlxBackend
from tests.engine import test_generation, test_prefixes, test_tiers
from tests.engine.conftest import eager, local_model, serve, store_folder  # noqa: F401
from tests.engine.speculative import test_exactness, test_learned
from tests.engine.speculative.test_learned import guesses, start  # noqa: F401
from tests.support.engines import ask, inside, state_of, until, words

PLAIN = [
    (test_generation.test_batching_and_queueing_change_no_reply, {"family": "llama"}),
    (test_generation.test_penalties_and_bias_reach_the_sampler, {}),
    (test_generation.test_a_constraint_binds_its_own_session_only, {}),
    (test_prefixes.test_each_turn_resumes_at_the_last_token_of_the_reply, {}),
    (test_prefixes.test_attention_resumes_at_any_token_and_leaves_the_old_branch_whole, {}),
    (test_prefixes.test_steps_queued_past_a_stop_token_leave_its_snapshot_alone, {}),
    (test_tiers.test_a_prefix_comes_back_from_ram, {"family": "lfm2"}),
    (test_tiers.test_a_session_resumes_after_an_unload_and_after_a_restart, {}),
]
DRAFTING = [
    (
        test_exactness.test_a_rejection_at_every_position_changes_nothing,
        {"family": "gemma4", "sampling": test_exactness.SAMPLED},
    ),
    (test_exactness.test_sessions_verify_together_and_end_apart, {}),
    (test_exactness.test_a_stop_token_among_the_drafts_ends_the_reply_and_leaves_its_state, {}),
    (
        test_learned.test_replies_and_drafts_are_the_same_cold_cached_and_after_a_restart,
        {"name": "dflash2"},
    ),
    (
        test_learned.test_a_drafter_that_is_right_is_accepted_up_to_the_end_of_the_context,
        {"rigged": test_learned.rigged_mtp},
    ),
]


def each(tests):
    return pytest.mark.parametrize(("test", "given"), tests, ids=[t.__name__[5:] for t, _ in tests])


@pytest.fixture(autouse=True)
def compiled_as_on_a_mac(monkeypatch):
    monkeypatch.setitem(MlxBackend.__init__.__kwdefaults__, "compiled", True)


@pytest.fixture
def run(request):
    """Calls a test with its fixtures, by default on a hybrid."""

    def run(test, given):
        given = {"device": "mlx", "family": "qwen35"} | given
        names = inspect.signature(test).parameters
        assert "device" in names
        test(**{n: given[n] if n in given else request.getfixturevalue(n) for n in names})

    return run


@each(PLAIN)
def test_plain_steps(run, test, given):
    run(test, given)


@each(DRAFTING)
@pytest.mark.usefixtures("eager")
def test_drafting(run, test, given):
    run(test, given)


def test_an_unload_gives_back_all_that_mlx_held(serve):  # noqa: F811
    engine = serve("qwen35", "mlx", disk=0)
    gc.collect()
    before = mx.get_active_memory()
    ask(engine, words(70))
    loaded = inside(engine, mx.get_active_memory) - before
    engine.command(Unload())
    until(lambda: state_of(engine) == "unloaded")
    left = inside(engine, lambda: mx.get_active_memory() + mx.get_cache_memory()) - before
    assert left < loaded / 100
