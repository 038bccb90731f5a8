"""The scheduler against a simulated device."""

import math

import pytest

from mag.engine.scheduling.fair_share import Client
from mag.engine.scheduling.scheduler import DECODE_SHARE, DECODER_WAIT, PrefillPlan, Scheduler

BUCKETS = (32, 256, 1024, 4096)
DECODE = 0.002


class Prompt:
    def __init__(self, arrival, length, done=0, marks=()):
        self.client = Client(agent="one")
        self.arrival, self.num_scheduled = arrival, done
        self.prefill = PrefillPlan(length, list(marks))


def simulate(seqs, *, decoding, doubling=math.inf):
    """Each step's seq (`None` for decoding), tokens and seconds."""
    scheduler, steps = Scheduler(BUCKETS, doubling), []
    while waiting := [seq for seq in seqs if seq.num_scheduled < seq.prefill.end]:
        chunks = scheduler.plan(waiting, decoding=decoding, brief=False)
        for seq, count in chunks:
            seconds = 0.008 + count * 3e-5 * (1 + seq.num_scheduled / doubling)
            scheduler.prefilled(count, seq.num_scheduled, seconds)
            seq.num_scheduled += count
            seq.prefill.marks = [mark for mark in seq.prefill.marks if mark > seq.num_scheduled]
            steps.append((seq.arrival, count, seconds))
        if not chunks:
            scheduler.decoded(DECODE)
            steps.append((None, 1, DECODE))
    return steps


def test_a_lone_prompt_takes_the_largest_chunks_and_is_cut_at_its_marks():
    steps = simulate([Prompt(0, 10_000, marks=[5000, 9999])], decoding=0)
    assert [count for _, count, _ in steps] == [4096, 904, 4096, 903, 1]


def test_decoders_wait_briefly_at_any_depth_and_get_their_share_of_the_time():
    steps = simulate([Prompt(0, 200_000)], decoding=1, doubling=30_000)
    assert max(seconds for _, _, seconds in steps) < 1.1 * DECODER_WAIT
    assert {1023, 255} <= {count for _, count, _ in steps}
    decoding = sum(seconds for seq, _, seconds in steps if seq is None)
    assert decoding / sum(seconds for _, _, seconds in steps) == pytest.approx(
        DECODE_SHARE, abs=0.03
    )


@pytest.mark.parametrize("prompts", [4, 32])
def test_the_more_prompts_wait_the_fewer_steps_only_decode(prompts):
    steps = simulate([Prompt(n, 400_000) for n in range(prompts)], decoding=8)[:300]
    decoding = sum(seconds for seq, _, seconds in steps if seq is None)
    assert decoding / sum(seconds for _, _, seconds in steps) == pytest.approx(
        DECODE_SHARE / prompts, rel=0.1
    )


def test_a_warm_turn_overtakes_a_cold_prompt_without_starving_it():
    seqs = [Prompt(0, 50_000), *(Prompt(n, 60_200, done=60_000) for n in range(1, 6))]
    order = [seq for seq, _, _ in simulate(seqs, decoding=0)]
    assert order[:10] == [0, 1, 0, 2, 0, 3, 0, 4, 0, 5]


def test_equal_prompts_are_read_one_after_the_other():
    order = [r for r, _, _ in simulate([Prompt(n, 16_384) for n in range(3)], decoding=0)]
    assert order == sorted(order)


@pytest.mark.parametrize("decoding", [0, 7, 40])
def test_short_chunks_share_a_step_as_far_as_it_stays_short(decoding):
    scheduler = Scheduler(BUCKETS, math.inf)
    for count in (1024, 1024, 4096, 4096):
        scheduler.prefilled(count, 0, CHUNK_SECONDS[count])
    seqs = [Prompt(0, 300), Prompt(1, 5000), Prompt(2, 100)]
    chunks = scheduler.plan(seqs, decoding=decoding, brief=False)
    assert chunks == [(seqs[0], 300), (seqs[2], 100), (seqs[1], 624 - decoding)]


def test_a_step_has_four_chunks_at_most():
    scheduler = Scheduler(BUCKETS, math.inf)
    assert len(scheduler.plan([Prompt(n, 2) for n in range(9)], decoding=0, brief=False)) == 4


@pytest.mark.parametrize(("seconds", "ahead"), [(0.0001, 16), (0.002, 12), (0.05, 3)])
def test_quick_steps_queue_further_ahead_unless_a_prompt_is_being_read(seconds, ahead):
    scheduler = Scheduler(BUCKETS, math.inf)
    scheduler.decoded(seconds)
    assert scheduler.steps_ahead == ahead
    scheduler.plan([Prompt(0, 100)], decoding=1, brief=False)
    assert scheduler.steps_ahead == 3


CHUNK_SECONDS = {32: 0.011, 256: 0.026, 1024: 0.043, 4096: 0.160}  # an H200's, at 60,000 tokens


@pytest.mark.parametrize("earlier", [[], [32], [256], [4096], [32, 4096], [32, 256, 4096]])
@pytest.mark.parametrize("stalls_at", [None, 0, 1, 2, 10])
def test_chunks_grow_to_the_largest_that_fits_whatever_came_before(earlier, stalls_at):
    scheduler, seq, counts = Scheduler(BUCKETS, math.inf), Prompt(0, 10**6), []
    for count in earlier:
        scheduler.prefilled(count, 0, CHUNK_SECONDS[count])
    while len(counts) < 20:
        if chunks := scheduler.plan([seq], decoding=1, brief=False):
            scheduler.prefilled(
                rows := chunks[0][1] + 1, 0, CHUNK_SECONDS[rows] + (len(counts) == stalls_at)
            )
            counts.append(chunks[0][1])
        else:
            scheduler.decoded(DECODE)
    assert counts[5:] == [1023] * 15 and max(counts) == 1023


def test_chunks_that_seemed_to_take_no_time_are_measured_again():
    scheduler, seq, counts = Scheduler(BUCKETS, math.inf), Prompt(0, 10**6), []
    for count, seconds in [(4096, 0.16), (4096, 0.16), (1024, 1e-5), (1024, 1e-5), (1024, 1e-5)]:
        scheduler.prefilled(count, 0, seconds)
    while len(counts) < 20:
        if chunks := scheduler.plan([seq], decoding=1, brief=False):
            scheduler.prefilled(rows := chunks[0][1] + 1, 0, CHUNK_SECONDS[rows])
            counts.append(chunks[0][1])
    assert counts[4:] == [1023] * 16
