"""The speculator against a simulated device, whose clock moves only by the costs given here."""

import copy
import random
from types import SimpleNamespace

import pytest

from mag.engine.scheduling.sequence import DraftStats
from mag.engine.speculative import speculator
from mag.engine.speculative.drafter import Drafter
from mag.engine.speculative.policy import Offer, best_plan
from mag.engine.speculative.speculator import Speculator
from mag.kernels.ir.control import VERIFY_ROWS
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops import GatherRow, Value


class Simulation(Drafter):
    """Drafter, executor and sequence in one. A plain step takes one second."""

    name, kv, forced, limit, num_tokens = "simulated", "f16", False, 10**6, 0
    graph = Graph((GatherRow(Value(32), Value(32)),), Value(32))

    def __init__(self, monkeypatch, each_pass, each_verified, backlog=0, rivals=()):
        monkeypatch.setattr(speculator, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.now, self.num_scheduled, self.output_tokens, self.draft_stats = 0.0, 0, 0, DraftStats()
        self.each_pass, self.each_verified, self.behind = each_pass, each_verified, backlog
        self._random, self._speculator = random.Random(0), Speculator(self, [self, *rivals])

    @property
    def shapes(self):
        return self

    def verifying(self, sessions, tokens):
        return Shape(sessions, tokens)

    def built(self, shape, draft):
        return True

    def grades(self, seq):
        return [0] * 15

    def passes(self, count):
        return count if self.each_pass else 0

    def backlog(self, seq):
        return self.behind

    def catch_up(self, seq):
        self.behind, self.now = max(self.behind - 64, 0), self.now + 64 * 0.05

    def draft(self, seqs, counts):
        self.now += self.each_pass * counts[0]
        return [[0] * counts[0]]

    def speed(self, acceptance, tokens=3000):
        began, first = self.now, self.num_scheduled
        while self.num_scheduled < first + tokens:
            plan, count = self._speculator.plan([self]), 1
            if plan and (round := self._speculator.draft([self], plan)):
                length = len(round.drafts[0])
                while count <= length and self._random.random() < acceptance:
                    count += 1
                self.now += 1 + self.each_verified * length
                self._speculator.verified(round, [count], self.now)
            else:
                self.now += 1
                self._speculator.decoded([self], 1.0)
            self.num_scheduled += count
        return (self.num_scheduled - first) / (self.now - began)


def best_speed(acceptance, each):
    return max(sum(acceptance**i for i in range(n + 1)) / (1 + each * n) for n in range(16))


@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.8, 0.98])
@pytest.mark.parametrize(
    ("each_pass", "each_verified"), [(0, 0.05), (0, 0.6), (0.1, 0.2), (0.4, 0.1), (1.5, 0.1)]
)
def test_it_comes_near_the_best_fixed_length_and_hardly_loses(
    monkeypatch, acceptance, each_pass, each_verified
):
    simulation = Simulation(monkeypatch, each_pass, each_verified)
    speed = simulation.speed(acceptance)
    assert speed > max(0.98, 0.9 * best_speed(acceptance, each_pass + each_verified))
    assert simulation.draft_stats.gain == pytest.approx(speed)


def test_it_drafts_again_once_that_pays_again(monkeypatch):
    simulation = Simulation(monkeypatch, 0.1, 0.1)
    assert simulation.speed(0.0, 2000) > 0.98
    assert simulation.speed(0.95, 1000) > 2


def test_a_stall_in_the_first_verified_steps_is_got_over(monkeypatch):
    simulation = Simulation(monkeypatch, 0, 3.0)
    simulation.speed(0.95, 40)
    simulation.each_verified = 0.3
    simulation.speed(0.95, 100)
    assert simulation.speed(0.95, 500) > 0.85 * best_speed(0.95, 0.3)


@pytest.mark.parametrize(("backlog", "read"), [(300, True), (50_000, False)])
def test_a_context_is_read_only_if_drafts_will_repay_it(monkeypatch, backlog, read):
    simulation = Simulation(monkeypatch, 0.1, 0.1, backlog)
    assert simulation.speed(0.9, 500) > (1.5 if read else 0.97)
    assert (simulation.behind == 0) == read


class Copier(Drafter):
    """Needs no time, and is always right once the reply has begun to copy."""

    name = "copier"

    def __init__(self, begins):
        self.begins = begins

    def grades(self, seq):
        return [0] * 15 if seq.num_scheduled >= self.begins else []

    def draft(self, seqs, counts):
        return [[0] * counts[0]]


@pytest.mark.parametrize(("copies_from", "read"), [(4, False), (400, True)])
def test_a_context_is_not_read_for_a_reply_that_soon_copies(monkeypatch, copies_from, read):
    simulation = Simulation(monkeypatch, 0.1, 0.1, 1000, [Copier(copies_from)])
    assert simulation.speed(1.0, 600) > 2
    assert simulation.behind == (0 if read else 1000)


class Unbuilt(Simulation):
    """A verifying step has to be made first, in two stages of 50 plain steps each."""

    build_seconds, ready = 50, False

    def verifying(self, sessions, tokens):
        return Shape(sessions, 16)

    def built(self, shape, draft):
        return self.ready

    def compile(self, shape, draft):
        self.now += self.build_seconds
        return []

    def build(self, shape, draft):
        self.now, self.ready = self.now + self.build_seconds, True

    def follow(self, seq):
        return [(0, self._random.random() < self.acceptance)]


@pytest.mark.parametrize(("acceptance", "least"), [(0.05, 1), (0.98, 1.5)])
def test_a_verifying_step_is_made_only_where_it_will_pay(monkeypatch, acceptance, least):
    simulation = Unbuilt(monkeypatch, 0, 0.2)
    simulation.acceptance, simulation.hindsight = acceptance, True
    assert simulation.speed(acceptance, 1500) >= least
    assert simulation.ready == (least > 1)


class Head(Unbuilt):
    """Its verifying step is there, but the step in which it guesses has to be made."""

    guessing = object()

    def step(self, count):
        return self.guessing

    def drafting(self, sessions, draft):
        return Shape(sessions, 1)

    def built(self, shape, draft):
        return self.ready or not draft

    def draft(self, seqs, counts):
        assert self.ready, "asking for drafts empties the device's queue"
        return super().draft(seqs, counts)


def test_a_learned_drafter_waits_for_its_step_which_waits_for_a_prefill(monkeypatch):
    simulation = Head(monkeypatch, 0.1, 0.1)
    simulation.acceptance = 0.95
    simulation._speculator.beside_prefill(True)
    simulation._speculator._allowance.add(1000)
    assert simulation.speed(0.95, 1000) == 1 and not simulation.ready
    simulation._speculator.beside_prefill(False)
    assert simulation.speed(0.95, 1000) > 1.5


def test_no_step_is_made_in_hope_before_the_time_can_be_spared(monkeypatch):
    simulation = Head(monkeypatch, 0.1, 0.1)
    simulation.acceptance = 0
    assert simulation.speed(0, 2000) == 1 and not simulation.ready


class Crowd(Simulation):
    """Many sessions. A drafted token costs a share of what a session adds to a plain step."""

    def verifying(self, sessions, tokens):
        return Shape(sessions, tokens) if sessions * tokens <= VERIFY_ROWS else None

    def draft(self, seqs, counts):
        self.now += self.each_pass * max(counts)
        return [[0] * count for count in counts]

    def total_speed(self, sessions, acceptance, steps=2000):
        seqs, tokens = [copy.copy(self) for _ in range(sessions)], 0
        while self.now < steps:
            plan = self._speculator.plan(seqs)
            if plan and (round := self._speculator.draft(seqs, plan)):
                right = ([self._random.random() < acceptance for _ in d] for d in round.drafts)
                counts = [1 + [*each, False].index(False) for each in right]
                self.now += 1.2 + self.each_verified * sum(map(len, round.drafts)) / sessions
                self._speculator.verified(round, counts, self.now)
                tokens += sum(counts)
            else:
                self.now, tokens = self.now + 1, tokens + sessions
                self._speculator.decoded(seqs, 1.0)
        return tokens / sessions / self.now


@pytest.mark.parametrize("sessions", [2, 5, 16, 32, 64])
@pytest.mark.parametrize(("acceptance", "each_pass"), [(0, 0.3), (0.4, 0.1), (0.1, 0), (0.95, 0)])
def test_drafting_is_never_two_percent_behind_at_any_count(
    monkeypatch, sessions, acceptance, each_pass
):
    speed = Crowd(monkeypatch, each_pass, 0.4).total_speed(sessions, acceptance, 1500)
    assert speed > (1.1 if acceptance > 0.9 and sessions <= 32 else 0.98)


class Graded(Unbuilt):
    """It has the step for 7 drafts, and lacks that for 15."""

    def verifying(self, sessions, tokens):
        return Shape(sessions, 8 if tokens <= 8 else 16)

    def built(self, shape, draft):
        return self.ready or shape.tokens == 8


def test_a_step_that_is_there_serves_until_a_better_one_has_earned_its_making(monkeypatch):
    simulation = Graded(monkeypatch, 0, 0.1)
    simulation.acceptance, simulation.hindsight = 1, True
    assert simulation.speed(1, 500) > 4 and not simulation.ready
    simulation.speed(1, 10_000)
    assert simulation.speed(1, 500) > 6


class Pensive(Simulation):
    """Looking for a draft takes a fifth of a plain step."""

    def follow(self, seq):
        self.now += 0.2
        return ()


@pytest.mark.parametrize(("acceptance", "least"), [(0, 0.95), (0.25, 0.95), (0.95, 4)])
def test_planning_is_seldom_while_nothing_comes_of_it_and_counts_as_a_cost(
    monkeypatch, acceptance, least
):
    assert Pensive(monkeypatch, 0, 0.1).speed(acceptance) > least


def test_rows_go_to_the_session_whose_drafts_are_likelier():
    offers = [[Offer("a", [0.2, 0.04]), Offer("b", [0.9, 0.8, 0.1])], [Offer("a", [0.1])], []]
    plan = best_plan(offers, 0, lambda longest, total: 1 + 0.1 * total)
    assert plan.drafts == [("b", 2), None, None] and plan.gain == pytest.approx(4.7 / 3 / 1.2)


class PensiveHead(Pensive, Head):
    """Its plans are slow, and want a step that costs too much to make in hope."""


def test_planning_rests_while_a_plans_step_is_missing(monkeypatch):
    simulation = PensiveHead(monkeypatch, 0.1, 0.1)
    assert simulation.speed(0.95, 2000) > 0.95 and not simulation.ready


class PensiveUnbuilt(Unbuilt):
    def follow(self, seq):
        self.now += 0.2
        return super().follow(seq)


def test_a_missing_step_earns_its_making_in_the_steps_between_plans_too(monkeypatch):
    simulation = PensiveUnbuilt(monkeypatch, 0, 0.1)
    simulation.acceptance, simulation.hindsight = 1, True
    simulation.speed(1, 400)
    assert simulation.ready


def test_a_context_earns_its_reading_in_the_steps_between_plans_too(monkeypatch):
    def tokens_before_it_is_read(kind):
        simulation = kind(monkeypatch, 0.1, 0.1, 4000)
        simulation.output_tokens = 10_000
        while simulation.behind == 4000:
            simulation.speed(0.9, 1)
        return simulation.num_scheduled

    assert tokens_before_it_is_read(Pensive) < 1.5 * tokens_before_it_is_read(Simulation)
