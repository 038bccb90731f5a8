"""The `load` workload: many agents at a long context, with no pauses.

Each agent has a history of nine tenths of the depth. All histories open with the same quarter of
the depth, and are sent once, untimed. Then each agent, turn after turn, sends its history with a
new last tenth, and reads a reply. The prompts are random token ids, and no agent names itself.
"""

import asyncio
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

from mag.bench import text
from mag.bench.client import BenchClient, TimedReply, cached_share, check_room
from mag.bench.connection import connect
from mag.bench.results import Row
from mag.bench.targets import Local, Target
from mag.bench.watch import Watch
from mag.bench.workloads import Parameters

TURNS = 4
LEAST_DEPTH = 40
TOKEN_IDS = range(1000, 30000)  # which are ordinary tokens in every usual vocabulary


def measure(target: Target, parameters: Parameters, watch: Watch) -> None:
    check_room(target, parameters.depth, parameters.tokens, least=LEAST_DEPTH)
    vocabulary = target.served.vocabulary if isinstance(target, Local) else TOKEN_IDS.stop
    ids = TOKEN_IDS if vocabulary >= TOKEN_IDS.stop else range(vocabulary)

    async def work() -> None:
        client = connect(target, watch)
        await client.prepare()
        for depth in parameters.depth:
            rng, histories = random.Random(text.nonce()), list[list[int]]()  # none is cached yet
            opening = rng.choices(ids, k=depth // 4)
            for count in parameters.agents:
                while len(histories) < count:
                    watch.stage(f"sending history {len(histories) + 1} of {count}")
                    own = rng.choices(ids, k=depth - depth // 10 - len(opening))
                    histories.append(opening + own)
                    await client.complete(histories[-1], 1)
                watch.stage(f"running {count} agents at depth {depth}")
                turn = partial(rng.choices, ids, k=depth // 10)
                figures = await _play(client, histories[:count], turn, parameters.tokens)
                watch.add({"depth": depth, "sessions": count, **figures})

    watch.wait(work())


async def _play(
    client: BenchClient, histories: list[list[int]], turn: Callable[[], list[int]], tokens: int
) -> Row:
    async def agent(history: list[int]) -> list[TimedReply]:
        return [await client.complete(history + turn(), tokens) for _ in range(TURNS)]

    start = time.perf_counter()
    agents = await asyncio.gather(*map(agent, histories))
    seconds = time.perf_counter() - start
    later = [reply for replies in agents for reply in replies[1:]]  # the first turns come at once
    rates = [r.output_tokens / (r.last - r.first) for r in later if r.last > r.first]
    return {
        "total_tok_s": sum(reply.output_tokens for turns in agents for reply in turns) / seconds,
        "agent_tok_s": statistics.median(rates) if rates else None,
        "median_ttft_s": statistics.median(reply.wait for reply in later),
        "worst_ttft_s": max(reply.wait for reply in later),
        "cached": cached_share(later),
    }
