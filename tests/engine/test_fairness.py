"""The scheduling policy on a simulated device that counts microseconds, and then on the engine."""

import random
from collections import defaultdict
from itertools import pairwise

import pytest

from mag.engine.scheduling.fair_share import Client, victim
from mag.engine.scheduling.scheduler import PrefillPlan, Scheduler
from tests.support.engines import once_sampled, send, send_together, until, words

BUCKETS, DOUBLING = (32, 256, 1024, 4096), 53_000
SECOND = 1_000_000


class Asked:
    def __init__(self, client, at, cached, new, reply):
        self.client, self.at, self.left = Client(agent=client), at, reply
        self.arrival, self.num_scheduled, self.prefill = at, cached, PrefillPlan(cached + new)
        self.work = chunk_time(new, cached + new // 2)  # its prefill, on a device of its own
        self.tokens = []  # when each came
        self.preempted = set()  # after which of them

    @property
    def wait(self):
        return self.tokens[0] - self.at


def chunk_time(count, depth):
    """About what an H100 takes for the reference model."""
    return 6000 + 17 * count * (DOUBLING + depth) // DOUBLING


def decode_time(seqs):
    return 1500 + sum(200 + seq.num_scheduled // 200 for seq in seqs)


def simulate(requests, slots=64):
    """Runs them as `ModelRunner` does, and gives each client's chunks as (end, length) in time."""
    scheduler, chunks = Scheduler(BUCKETS, DOUBLING), defaultdict(list)
    coming = sorted(requests, key=lambda seq: -seq.at)
    now, waiting, running = 0, [], []
    while coming or waiting or running:
        now = now if waiting or running else max(now, coming[-1].at)
        while coming and coming[-1].at <= now:
            waiting.append(coming.pop())
        for seq in scheduler.fair_share.admission_order(waiting, running):
            if len(running) == slots:
                if not (greedy := victim(running, seq)):
                    break
                running.remove(greedy)
                greedy.preempted.add(len(greedy.tokens))
                waiting = sorted([*waiting, greedy], key=lambda seq: seq.arrival)
            waiting.remove(seq)
            running.append(seq)
        prefilling = [seq for seq in running if seq.num_scheduled < seq.prefill.end]
        sampling = [seq for seq in running if seq.num_scheduled >= seq.prefill.end]
        if planned := scheduler.plan(prefilling, decoding=len(sampling), brief=False):
            tokens = sum(count for _, count in planned)
            depth = sum(count * seq.num_scheduled for seq, count in planned) // tokens
            took = chunk_time(tokens, depth) + decode_time(sampling) - decode_time([])
            now += took
            scheduler.prefilled(tokens + len(sampling), depth, took / SECOND)
            for seq, count in planned:
                chunks[seq.client.agent].append((now, chunk_time(count, seq.num_scheduled)))
                seq.num_scheduled += count
            sampling += [seq for seq, _ in planned if seq.num_scheduled == seq.prefill.end]
        else:
            now += (took := decode_time(sampling))
            scheduler.decoded(took / SECOND)
        for seq in sampling:
            seq.tokens.append(now)
            seq.left -= 1
            if not seq.left:
                running.remove(seq)
    return chunks


def mixed_arrivals(seed, count=400):
    """Agents' warm turns, now and then a cold prompt, and one client that sends batches."""
    rng, now, requests = random.Random(seed), 0, []
    while len(requests) < count:
        now += rng.randrange(1, 1_500_000)
        client, kind = f"agent {rng.randrange(6)}", rng.random()
        if kind < 0.01:
            requests += [
                Asked("batch", now + n, 0, 8000, rng.randrange(20, 200)) for n in range(34)
            ]
        elif kind < 0.05:
            requests.append(Asked(client, now, 0, rng.randrange(20_000, 120_000), 50))
        else:
            sizes = rng.randrange(120_000), rng.randrange(20, 1000), rng.randrange(5, 100)
            requests.append(Asked(client, now, *sizes))
    return requests


@pytest.mark.parametrize("slots", [16, 64])
@pytest.mark.parametrize("seed", range(4))
def test_under_seeded_arrivals_nobody_starves_and_no_reply_stalls(seed, slots):
    requests = mixed_arrivals(seed)
    simulate(requests, slots)
    assert all(seq.left == 0 for seq in requests)
    gaps = [
        after - before
        for seq in requests
        for done, (before, after) in enumerate(pairwise(seq.tokens), 1)
        if done not in seq.preempted
    ]
    assert max(gaps) < 150_000
    agents = [seq for seq in requests if seq.client.agent != "batch"]
    warm = sorted(seq.wait for seq in agents if seq.work < SECOND // 10)
    assert warm[len(warm) // 2] < SECOND // 5 and warm[-1] < 2 * SECOND
    assert all(seq.wait < 8 * seq.work for seq in agents if seq.work >= SECOND // 10)


@pytest.mark.parametrize("slots", [16, 64])
@pytest.mark.parametrize("prompt", [200, 16_000])
def test_a_request_behind_another_clients_batch_hardly_waits(prompt, slots):
    batch = [Asked("batch", n, 0, prompt, 2000) for n in range(34)]
    simulate([*batch, other := Asked("other", SECOND, 0, 2000, 10)], slots)
    assert other.wait < 400_000


def test_clients_get_equal_time_however_many_requests_each_sends():
    many = [Asked("many", n, 0, 10_000, 1) for n in range(30)]
    chunks = simulate([*many, Asked("deep", 40, 100_000, 50_000, 1)])
    end = chunks["deep"][-1][0]
    had = {name: sum(took for at, took in own if at <= end) for name, own in chunks.items()}
    assert had["many"] == pytest.approx(had["deep"], rel=0.15)


def test_a_client_earns_no_credit_while_it_is_away():
    early, late = Asked("early", 0, 0, 200_000, 1), Asked("late", 5 * SECOND, 0, 200_000, 1)
    chunks = simulate([early, late])["early"]
    assert max(after - before for (before, _), (after, _) in pairwise(chunks)) < SECOND


def test_on_the_engine_a_second_client_takes_a_slot_and_no_reply_changes(serve, family):
    engine, prompts, other = serve(family, sessions=2), [words(30, n) for n in range(5)], []
    expected = [reply.tokens for reply in send_together(engine, prompts, 200, reuse_prefix=False)]

    def look(_):
        if not other:
            ended = once_sampled(1, lambda _: other.append([reply.ended for reply in batch]))
            other.append(send(engine, words(20, 9), 4, agent="other", on_events=ended))

    batch = []
    batch += send_together(engine, prompts, 200, agent="batch", on_events=once_sampled(3, look))
    assert [reply.tokens for reply in batch] == expected
    assert not any(until(lambda: other[1:])[0])
