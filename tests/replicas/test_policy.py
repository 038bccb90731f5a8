"""The routing policy, by itself and in a simulation."""

import numpy as np

from bench.routing import Simulation
from mag.replicas.policy import PrefixIndex, ReplicaCosts, Router, blocks_of

A, B = BOTH = "ab"


def prompt(*parts, salt=""):
    """Each part is a seed and a count of tokens."""
    tokens = [
        np.random.default_rng(seed).integers(1000, size=n, dtype=np.int32) for seed, n in parts
    ]
    joined = np.concatenate(tokens)
    return blocks_of(joined, salt), len(joined)


def serve(router, request, among=BOTH, *, end=True, cached=None):
    assignment = router.assign(*request, among)
    router.prefilled(assignment, request[1] - assignment.uncached if cached is None else cached)
    if end:
        router.finish(assignment, request[0])
    return assignment


def new_router(transfer_rate=50_000):
    return Router(ReplicaCosts(transfer_rate, prefill_rate=10_000, reply_seconds=0.2))


def test_a_turn_waits_for_its_replica_until_that_costs_more_than_a_move():
    router, history = new_router(), (1, 64_000)
    serve(router, prompt(history), B)
    places = []
    for other in range(12):
        assignment = router.assign(*prompt(history, (2, 500)), BOTH)
        places.append((assignment.replica, assignment.source, len(assignment.moving)))
        router.finish(assignment)
        serve(router, prompt((100 + other, 64)), B, end=False)
    assert places[:7] == [(B, None, 0)] * 7  # 1.28 s to move, against 0.2 s for each reply
    assert places[8:] == [(A, B, 64_000)] * 4


def test_agents_that_share_a_system_prompt_spread_and_each_stays():
    router, system = new_router(), (1, 8192)
    first = [serve(router, prompt(system, (n, 20_000)), end=False) for n in range(2, 10)]
    assert sorted(each.replica for each in first) == [A] * 4 + [B] * 4
    assert [each.uncached for each in first[1:]] == [20_000] * 7
    for n, earlier in enumerate(first, 2):
        router.finish(earlier)
        turn = serve(router, prompt(system, (n, 20_000), (0, 900)), end=False)
        assert (turn.replica, turn.source) == (earlier.replica, None)


def test_forks_wait_for_a_prefill_that_is_under_way_and_spread_once_it_is_done():
    router, history = new_router(), (1, 32_000)
    leader = router.assign(*prompt(history), BOTH)
    assert {router.assign(*prompt(history, (n, 64)), BOTH).replica for n in range(2, 8)} == {A}
    router.prefilled(leader, 0)
    late = router.assign(*prompt(history, (9, 64)), BOTH)
    assert (late.replica, late.source, late.uncached) == (B, A, 64)


def test_the_same_tokens_under_another_salt_are_no_prefix():
    router = new_router()
    serve(router, prompt((1, 6400), salt="ann"), B)
    assignment = router.assign(*prompt((1, 6400), salt="bob"), BOTH)
    assert (assignment.source, assignment.uncached) == (None, 6400)


def test_the_prefixes_of_a_replica_that_has_gone_are_looked_for_in_the_store():
    router = new_router()
    serve(router, prompt((1, 6400)), B)
    router.remove(B)
    assignment = router.assign(*prompt((1, 6400), (2, 10)), A)
    assert (assignment.source, assignment.moving) == (None, range(6400))


def test_conversations_stop_moving_where_their_prefixes_do_not_arrive():
    router, moves = new_router(transfer_rate=1e9), []
    for n in range(5):
        serve(router, prompt((100 + n, 64)), A, end=False)
    for n in range(30):
        serve(router, prompt((n, 32_000)), A)
        moves.append(serve(router, prompt((n, 32_000), (99, 64)), cached=0).replica == B)
    assert moves[0] and not any(moves[5:])


def test_an_index_forgets_the_ends_of_the_oldest_prefixes_first():
    index, old, new = PrefixIndex(15), prompt((1, 640))[0], prompt((2, 640))[0]
    index.add(old)
    index.add(new)
    assert (index.match(old), index.match(new)) == (320, 640)


def test_in_a_simulation_it_keeps_the_cache_of_one_replica_and_an_even_load():
    outcome = Simulation("mag", replicas=8, agents=200).run()
    assert outcome.best_cached - outcome.cached < 0.005
    assert outcome.imbalance < 1.15 and outcome.moved < 0.25
