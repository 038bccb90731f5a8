"""The engine's own tests of caching, tiers, batching and drafting, on MLX."""

import inspect

import pytest

from mag.kernels.mlx.backend import MlxBackend
from tests.engine import test_generation, test_prefixes, test_residency, test_tiers
from tests.engine.conftest import eager, local_model, serve, store_folder  # noqa: F401
from tests.engine.drafting import test_exactness, test_learned
from tests.engine.drafting.test_learned import guesses, start  # noqa: F401
from tests.engine.test_prefixes import fed  # noqa: F401

PLAIN = [
    (test_generation.test_batching_and_queueing_change_no_reply, {}),
    (test_generation.test_penalties_and_bias_reach_the_sampler, {}),
    (test_generation.test_a_constraint_binds_its_own_session_only, {}),
    (test_prefixes.test_each_turn_resumes_at_the_last_token_of_the_reply, {}),
    (test_prefixes.test_attention_resumes_at_any_token_and_leaves_the_old_branch_whole, {}),
    (test_prefixes.test_steps_queued_past_a_stop_token_leave_its_checkpoint_alone, {}),
    (test_prefixes.test_requests_that_arrive_together_compute_their_opening_once, {}),
    (test_tiers.test_a_prefix_comes_back_from_ram, {}),
    (test_tiers.test_a_session_resumes_after_an_unload_and_after_a_restart, {"family": "gemma4"}),
    (test_residency.test_ten_loads_and_unloads_leave_memory_level, {}),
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


@pytest.fixture
def run(request, monkeypatch):
    """Calls a test with its fixtures, by default on a hybrid, and with compiled steps."""
    monkeypatch.setitem(MlxBackend.__init__.__kwdefaults__, "compiled", True)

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
