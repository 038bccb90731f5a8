"""Shares and limits between people: on the simulated device, in counts, and on the engine."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mag.engine import InvalidRequestError, QueueFullError
from mag.engine.person import OWNER, Person
from mag.engine.pooling.queue import PoolingQueue, PoolingRequest
from mag.engine.scheduling.fair_share import Client, FairShare, victim
from mag.engine.scheduling.quota import Quota
from tests.engine.test_fairness import SECOND, Asked, simulate
from tests.support.engines import inside, runner_of, send, send_together, words

ALICE, BOB, CAROL = (Person(name, name, in_team=True) for name in ("alice", "bob", "carol"))


def asked(person, agent="", at=0, prompt=100, reply=1):
    seq = Asked(agent, at, 0, prompt, reply)
    seq.client = Client(person, f"{person.name}/{agent}")
    return seq


def prefill_times(requests, until):
    """Each client's, for as long as the client `until` was waiting."""
    chunks = simulate(requests)
    end = chunks[until][-1][0]
    return {name: sum(took for at, took in own if at <= end) for name, own in chunks.items()}


@pytest.mark.parametrize("weight", [0.5, 1, 3])
def test_prefill_time_goes_by_weight_however_many_agents_names_one_uses(weight):
    many = [asked(replace(ALICE, weight=weight), str(n), n, 100_000) for n in range(30)]
    had = prefill_times([*many, asked(BOB, "", 40, 200_000)], "bob/")
    bobs = had.pop("bob/")
    assert sum(had.values()) / bobs == pytest.approx(weight, rel=0.1)


def test_a_persons_agents_share_that_persons_time():
    many = [asked(ALICE, "many", n, 50_000) for n in range(20)]
    others = [asked(ALICE, "one", 30, 150_000), asked(BOB, "", 31, 400_000)]
    had = prefill_times([*many, *others], "alice/one")
    assert had["alice/many"] == pytest.approx(had["alice/one"], rel=0.1)
    assert had["bob/"] == pytest.approx(2 * had["alice/one"], rel=0.1)


@pytest.mark.parametrize("weight", [1, 100])
def test_a_request_behind_another_persons_many_agents_hardly_waits(weight):
    batch = [asked(replace(ALICE, weight=weight), str(n), n, 200, 2000) for n in range(40)]
    simulate([*batch, other := asked(BOB, "", SECOND, 2000, 10)], slots=16)
    assert other.wait < 400_000


def settled(waiting, running, slots):
    """Admits and preempts as `ModelRunner` does, until nothing changes. Counts by person."""
    fair_share = FairShare()
    for _ in range(1000):
        seq = next(iter(fair_share.admission_order(waiting, running)), None)
        if seq and len(running) < slots:
            waiting.remove(seq)
            running.append(seq)
        elif seq and (greedy := victim(running, seq)):
            running.remove(greedy)
            waiting = sorted([*waiting, greedy], key=lambda seq: seq.arrival)
        else:
            return Counter(seq.client.person.name for seq in running)
    raise AssertionError("they preempt each other for ever")


@pytest.mark.parametrize(
    ("bob", "slots"),
    [(BOB, 8), (replace(BOB, weight=3), 12), (replace(BOB, weight=3, max_running=2), 2)],
)
def test_slots_that_one_person_holds_are_shared_by_weight_up_to_a_limit(bob, slots):
    hers = [asked(ALICE, str(n), n) for n in range(40)]
    his = [asked(bob, "", 40 + n) for n in range(40)]
    assert settled(hers[16:] + his, hers[:16], 16) == {"alice": 16 - slots, "bob": slots}


@given(
    st.lists(st.sampled_from([0.01, 0.5, 1, 2, 3, 100]), min_size=4, max_size=4),
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abc")), min_size=1, max_size=40),
    st.integers(1, 16),
)
def test_preemption_comes_to_rest_with_a_slot_for_everyone_if_there_are_enough(
    weights, requests, slots
):
    people = [Person(str(n), str(n), weight) for n, weight in enumerate(weights)]
    seqs = [asked(people[n], agent, at) for at, (n, agent) in enumerate(requests)]
    counts = settled(seqs[slots:], seqs[:slots], slots)
    assert len(counts) == min(slots, len({n for n, _ in requests}))


def test_short_of_memory_the_person_with_the_most_gives_way():
    hers = [asked(ALICE, str(n), n) for n in range(3)]
    assert victim([*hers, asked(BOB, "", 3), asked(BOB, "", 4)]) is hers[-1]


@pytest.mark.parametrize("weight", [1, 3])
@pytest.mark.parametrize("length", [16, 256])
def test_tokens_to_embed_go_by_weight_whatever_the_requests_and_their_inputs(weight, length):
    queue, tokens, bob = PoolingQueue(), Counter(), Client(replace(BOB, weight=weight))
    for n in range(20):
        inputs = [np.zeros(length)] * 1000
        queue.requests.append(PoolingRequest(None, inputs, n, Client(ALICE, str(n))))
    queue.requests.append(PoolingRequest(None, [np.zeros(16)] * 5000, 20, bob))
    for _ in range(50):
        for request, taken in queue.take(512, [512]):
            tokens[request.client.person] += len(taken)
    assert tokens[BOB] / tokens[ALICE] == pytest.approx(weight, rel=0.1)


def filled(quota, person):
    for count in range(1000):
        try:
            quota.take(person, 1)
        except QueueFullError as error:
            return count, str(error)
    raise AssertionError("it has no end")


def test_nobody_in_a_team_can_fill_the_queue():
    quota = Quota(256)
    count, message = filled(quota, ALICE)
    assert count == 192 and "192 of your requests" in message and "other people" in message
    assert [filled(quota, each)[0] for each in (BOB, replace(OWNER, in_team=True))] == [48, 12]
    quota.take(CAROL, 1)
    assert filled(Quota(256), OWNER)[0] == 256


def test_a_limit_on_requests_counts_each_reply_and_only_its_persons():
    quota, alice = Quota(256), replace(ALICE, max_requests=3)
    with pytest.raises(InvalidRequestError, match="4 replies"):  # trying again cannot help
        quota.take(alice, 4)
    quota.take(alice, 2)
    with pytest.raises(QueueFullError, match="alice's key is 3 at once"):
        quota.take(alice, 2)
    quota.take(BOB, 100)
    quota.give_back(alice)
    assert filled(quota, alice)[0] == 2


def test_on_the_engine_limits_hold_and_others_pass(serve):
    engine, alice = serve(), replace(ALICE, max_running=2, max_requests=5)
    counts = []

    def look(_):
        counts.append(Counter(seq.request.person for seq in runner_of(engine).running))

    def submit():
        hers = [send(engine, words(30, n), 20, person=alice, on_events=look) for n in range(5)]
        with pytest.raises(QueueFullError):
            send(engine, words(30), person=alice)
        return [*hers, send(engine, words(30, 9), 20, person=BOB)]

    assert {reply.finished.reason for reply in inside(engine, submit)} == {"length"}
    assert max(count[alice] for count in counts) == 2 and counts[0][BOB] == 1
    again = send_together(engine, [words(30, n) for n in range(5)], person=alice)
    assert {reply.finished.reason for reply in again} == {"length"}
