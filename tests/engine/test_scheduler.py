"""The scheduler against a simulated device."""

import math
from dataclasses import dataclass, field

import pytest

from mag.engine.scheduling.scheduler import DECODE_SHARE, DECODER_WAIT, Scheduler

BUCKETS = (32, 256, 1024, 4096)
DECODE = 0.002


@dataclass
class Reader:
    number: int
    goal: int
    fed: int = 0
    marks: list[int] = field(default_factory=list)


def simulate(readers, *, decoding, doubling=math.inf):
    """Each step's reader (`None` for decoding), tokens and seconds."""
    scheduler, steps = Scheduler(BUCKETS, doubling), []
    while waiting := [reader for reader in readers if reader.fed < reader.goal]:
        if chunk := scheduler.plan(waiting, decoding=decoding, brief=False):
            reader, count = chunk
            seconds = 0.008 + count * 3e-5 * (1 + reader.fed / doubling)
            scheduler.prefilled(count, reader.fed, seconds)
            reader.fed += count
            reader.marks = [mark for mark in reader.marks if mark > reader.fed]
            steps.append((reader.number, count, seconds))
        else:
            scheduler.decoded(DECODE)
            steps.append((None, 1, DECODE))
    return steps


def test_a_lone_prompt_takes_the_largest_chunks_and_is_cut_at_its_marks():
    steps = simulate([Reader(0, 10_000, marks=[5000, 9999])], decoding=False)
    assert [count for _, count, _ in steps] == [4096, 904, 4096, 903, 1]


def test_decoders_wait_briefly_at_any_depth_and_get_their_share_of_the_time():
    steps = simulate([Reader(0, 200_000)], decoding=True, doubling=30_000)
    assert max(seconds for _, _, seconds in steps) < 1.1 * DECODER_WAIT
    assert {1024, 256} <= {count for _, count, _ in steps}
    decoding = sum(seconds for reader, _, seconds in steps if reader is None)
    assert decoding / sum(seconds for _, _, seconds in steps) == pytest.approx(
        DECODE_SHARE, abs=0.03
    )


def test_a_warm_turn_overtakes_a_cold_prompt_without_starving_it():
    readers = [Reader(0, 50_000), *(Reader(n, 60_200, fed=60_000) for n in range(1, 6))]
    order = [reader for reader, _, _ in simulate(readers, decoding=False)]
    assert order[:10] == [0, 1, 0, 2, 0, 3, 0, 4, 0, 5]


def test_equal_prompts_are_read_one_after_the_other():
    order = [r for r, _, _ in simulate([Reader(n, 16_384) for n in range(3)], decoding=False)]
    assert order == sorted(order)


@pytest.mark.parametrize(("seconds", "ahead"), [(0.0001, 16), (0.002, 12), (0.05, 3)])
def test_quick_steps_queue_further_ahead_unless_a_prompt_is_being_read(seconds, ahead):
    scheduler = Scheduler(BUCKETS, math.inf)
    scheduler.decoded(seconds)
    assert scheduler.steps_ahead == ahead
    scheduler.plan([Reader(0, 100)], decoding=True, brief=False)
    assert scheduler.steps_ahead == 3
