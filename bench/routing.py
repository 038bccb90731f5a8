"""Simulates agents on many replicas, under mag's routing policy and under two plainer ones.

    python bench/routing.py [--replicas 64] [--agents 2000]

No model runs. A step takes what it does on an H100 with the reference file, and each replica has a
cache of its own, which the router cannot see. Agents share five system prompts, a quarter of them
fork from another's history, and none names its session.
"""

import argparse
import heapq
import itertools
import random
import statistics
from collections import deque
from dataclasses import dataclass, field

from mag.kernels.ir.control import PAGE_TOKENS
from mag.replicas.policy import Assignment, PrefixIndex, ReplicaCosts, Router

POLICIES = ("mag", "least loaded", "hash of the conversation")
TICK = 0.05  # seconds
TRANSFER_RATE = 44_000  # tokens a second: 500 MB/s at 11 KiB a token
CACHE_TOKENS = 3_000_000  # of each replica
TURNS = 10


@dataclass(eq=False)
class Turn:
    """A request. Prompts are lists of blocks, each of which stands for a page of tokens."""

    agent: int
    blocks: list[int]
    reply: int
    sent: float
    place: Assignment[int] | None = None
    unread: float = 0
    unwritten: float = 0
    began: float = 0
    first_token: float = 0
    computed: int = 0

    @property
    def tokens(self) -> int:
        return PAGE_TOKENS * len(self.blocks)


@dataclass
class Replica:
    """Prefills in order of arrival, in at most half of the time while others decode."""

    cache: PrefixIndex = field(default_factory=lambda: PrefixIndex(CACHE_TOKENS // PAGE_TOKENS))
    queue: deque[Turn] = field(default_factory=deque)
    decoding: list[Turn] = field(default_factory=list)
    load: int = 0  # requests that were sent here, and have not ended
    work: int = 0  # the sum of `load` over the ticks

    def prefill(self, now: float) -> tuple[list[Turn], float]:
        """The turns that got their first token, and the time that is left to decode in."""
        done, allowed = [], TICK / 2 if self.decoding else TICK
        left = allowed
        while self.queue and left > 0:
            turn = self.queue[0]
            if not turn.began:
                turn.began = now
                turn.unread = turn.computed = turn.tokens - self.cache.match(turn.blocks)
            each = 1.3e-5 + 2.5e-10 * (turn.tokens - turn.unread / 2)
            taken = min(left, turn.unread * each)
            turn.unread, left = turn.unread - taken / each, left - taken
            if turn.unread < 1:
                turn.first_token, turn.unwritten = now + TICK, turn.reply
                self.cache.add(turn.blocks)
                done.append(self.queue.popleft())
        return done, TICK - allowed + left

    def decode(self, seconds: float) -> list[Turn]:
        """The turns that have ended."""
        step = 1.4e-3 + sum(2.2e-4 + 3e-9 * turn.tokens for turn in self.decoding)
        for turn in self.decoding:
            turn.unwritten -= seconds / step
        ended = [turn for turn in self.decoding if turn.unwritten <= 0]
        self.decoding = [turn for turn in self.decoding if turn.unwritten > 0]
        return ended


@dataclass
class Outcome:
    """Of one run."""

    cached: float  # of all prompt tokens
    best_cached: float  # what one cache without bounds would have given
    moved: float  # the share of the requests that brought a prefix from another replica
    peak_load: int  # the most requests on one replica at once
    imbalance: float  # the busiest replica's mean load, against the mean of all
    median_wait: float  # for the first token
    p99_wait: float
    median_turn: float  # from a request to its reply's end


class Simulation:
    """One seeded run."""

    def __init__(self, policy: str, replicas: int, agents: int, seed: int = 0) -> None:
        self._policy, self._agents, self._seed = policy, agents, seed
        self._replicas = [Replica() for _ in range(replicas)]
        self._router = Router[int](ReplicaCosts(TRANSFER_RATE))
        self._fresh, self._order = itertools.count(), itertools.count()
        self._due: list[tuple[float, int, Turn, int | None]] = []  # and its replica, once routed
        self._turns_left = [TURNS] * agents
        self._rngs = [random.Random(f"{seed} {agent}") for agent in range(agents)]
        self._forks: dict[tuple[int, int], list[int]] = {}  # by the parent and its turns left
        self._roots = list(range(agents))  # the agent that each one's conversation opened with
        self._ended: list[tuple[int, int, float, float]] = []
        self._moves = self._peak = 0
        self._distinct = 0  # blocks of prompts that no reply and no other prompt has had

    def run(self) -> Outcome:
        rng = random.Random(self._seed)
        systems = [self._text(tokens) for tokens in (4_000, 8_000, 12_000, 16_000, 20_000)]
        self._distinct = sum(map(len, systems))
        leaders = self._agents - self._agents // 4
        for agent in range(leaders):
            (system,) = rng.choices(systems, weights=(1, 1, 2, 4, 8))
            self._ask(agent, system, rng.uniform(0, 20))
        for agent in range(leaders, self._agents):  # a few have many sub-agents
            self._roots[agent] = parent = int(leaders * rng.random() ** 4)
            self._forks.setdefault((parent, TURNS - 1 - parent % 4), []).append(agent)
        now = 0.0
        while len(self._ended) < self._agents * TURNS:
            self._tick(now)
            now += TICK
        tokens, computed, waits, turns = zip(*self._ended, strict=True)
        work = [replica.work for replica in self._replicas]
        return Outcome(
            1 - sum(computed) / sum(tokens),
            1 - PAGE_TOKENS * self._distinct / sum(tokens),
            self._moves / len(waits),
            self._peak,
            max(work) / statistics.mean(work),
            statistics.median(waits),
            statistics.quantiles(waits, n=100)[-1],
            statistics.median(turns),
        )

    def _text(self, tokens: float) -> list[int]:
        return list(itertools.islice(self._fresh, 1 + int(tokens) // PAGE_TOKENS))

    def _ask(self, agent: int, history: list[int], when: float) -> None:
        rng = self._rngs[agent]
        blocks = history + self._text(min(20_000, rng.lognormvariate(7, 1)))
        self._distinct += len(blocks) - len(history)
        turn = Turn(agent, blocks, int(rng.lognormvariate(5.5, 0.7)), when)
        heapq.heappush(self._due, (when, next(self._order), turn, None))

    def _tick(self, now: float) -> None:
        while self._due and self._due[0][0] <= now:
            _, _, turn, number = heapq.heappop(self._due)
            if number is None:
                self._route(turn, now)
            else:
                self._replicas[number].queue.append(turn)
        for replica in self._replicas:
            replica.work += replica.load
            self._peak = max(self._peak, replica.load)
            prefilled, seconds = replica.prefill(now)
            for turn in replica.decode(seconds):
                self._finish(replica, turn, now + TICK)
            replica.decoding += prefilled
            for turn in prefilled:
                if turn.place:
                    self._router.prefilled(turn.place, turn.tokens - turn.computed)

    def _route(self, turn: Turn, now: float) -> None:
        replicas, numbers = self._replicas, range(len(self._replicas))
        if self._policy == "least loaded":
            number = min(numbers, key=lambda number: replicas[number].load)
        elif self._policy == "hash of the conversation":
            number = random.Random(self._roots[turn.agent]).choice(numbers)
        else:
            turn.place = self._router.assign(turn.blocks, turn.tokens, numbers)
            number = turn.place.replica
            if turn.place.source is not None:
                there = replicas[turn.place.source].cache.match(turn.blocks)
                now += (
                    TICK + max(0, there - replicas[number].cache.match(turn.blocks)) / TRANSFER_RATE
                )
                replicas[number].cache.add(turn.blocks[: there // PAGE_TOKENS])
                self._moves += 1
        replicas[number].load += 1
        heapq.heappush(self._due, (now, next(self._order), turn, number))

    def _finish(self, replica: Replica, turn: Turn, now: float) -> None:
        history = turn.blocks + self._text(turn.reply)
        replica.cache.add(history)
        replica.load -= 1
        times = turn.first_token - turn.sent, now - turn.sent
        self._ended.append((turn.tokens, turn.computed, *times))
        if turn.place:
            self._router.finish(turn.place, history)
            prefill, decode = turn.first_token - turn.began, now - turn.first_token
            self._router.costs.measure(turn.computed, prefill, decode, replica.load)
        self._turns_left[turn.agent] -= 1
        left = self._turns_left[turn.agent]
        if left:
            self._ask(turn.agent, history, now + self._rngs[turn.agent].lognormvariate(0.5, 1))
        for fork in self._forks.get((turn.agent, left), ()):
            self._ask(fork, history, now)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--agents", type=int, default=2000)
    given = parser.parse_args()
    print("| Policy | Cached | Moved | Peak load | Busiest / mean | First token | p99 | Turn |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for policy in POLICIES:
        o = Simulation(policy, given.replicas, given.agents).run()
        loads = f"{o.peak_load} | {o.imbalance:.2f}"
        times = f"{o.median_wait:.2f} s | {o.p99_wait:.2f} s | {o.median_turn:.2f} s"
        print(f"| {policy} | {o.cached:.1%} | {o.moved:.1%} | {loads} | {times} |", flush=True)
    print(f"\nOne cache without bounds would give {o.best_cached:.1%}.")


if __name__ == "__main__":
    main()
