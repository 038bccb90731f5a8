"""The `speed` workload: prefill and decode rates at given depths, through the whole engine."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from mag.bench import prose, text
from mag.bench.client import AGENT, check_room, decode_rate, prefill_rate
from mag.bench.connection import connect
from mag.bench.targets import Local, Remote, Target
from mag.bench.watch import POLL_SECONDS, Watch
from mag.bench.workloads import Parameters
from mag.engine import Engine, Event, Finished, ModelSpec, Request, SamplingOptions, Token
from mag.errors import MagError

_WARM_UP_DEPTH, _WARM_UP_TOKENS = 128, 8


@dataclass(frozen=True)
class Result:
    """The prefill and decode rates at one depth."""

    depth: int
    sessions: int
    prefill_tok_s: float
    decode_tok_s: float  # all sessions together


def measure(target: Target, parameters: Parameters, watch: Watch) -> None:
    if isinstance(target, Remote):
        watch.wait(_measure_server(target, parameters, watch))
    else:
        sizes = parameters.depth, parameters.sessions, parameters.tokens
        run(target.engine, target.served.id, *sizes, watch)


def run(
    engine: Engine,
    model_id: str,
    depths: Sequence[int],
    sessions: int = 1,
    tokens: int = 256,
    watch: Watch | None = None,
) -> list[Result]:
    """Each session reads its own random prompt of `depth` tokens, then decodes `tokens` more."""
    target, watch = Local(engine, model_id), watch or Watch()
    if sessions < 1 or tokens < 1:
        raise MagError("the benchmark needs at least one session, and one token to decode")
    check_room(target, depths, tokens, sessions=sessions)
    model, results = target.served, []
    with engine.tuning_held():
        target.load(watch)
        watch.stage("warming up")
        depth = min(_WARM_UP_DEPTH, model.context - tokens - 1)
        _measure(engine, model, depth, sessions, min(_WARM_UP_TOKENS, tokens), watch)
        for depth in depths:
            watch.stage(f"measuring depth {depth}")
            results.append(_measure(engine, model, depth, sessions, tokens, watch))
            watch.add(asdict(results[-1]))
    return results


async def _measure_server(target: Remote, parameters: Parameters, watch: Watch) -> None:
    """A server cannot be fed tokens, so it gets the requests of `prose`."""
    depths, sessions, tokens = parameters.depth, parameters.sessions, parameters.tokens
    check_room(target, depths, tokens, least=prose.LEAST_DEPTH)
    client = connect(target, watch)
    await client.prepare()
    ruler = await text.Ruler.measure(client, depths)
    watch.note("A server reads prose and decodes its own reply, in place of random tokens.")
    for depth in depths:
        watch.stage(f"measuring depth {depth}")
        done = await prose.one_round(client, ruler, depth, sessions, tokens + 1)
        if (shortest := min(reply.output_tokens for reply in done.decode)) <= tokens // 2:
            watch.note(f"At depth {depth} a reply ended after only {shortest} tokens.")
        watch.add(
            {
                "depth": depth,
                "sessions": sessions,
                "prefill_tok_s": prefill_rate(done.prefill),
                "decode_tok_s": decode_rate(done.decode),
            }
        )


class _Stopwatch:
    """A sink that notes when each token came."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.error: str | None = None
        self.done = threading.Event()

    def __call__(self, events: Sequence[Event]) -> None:
        now = time.perf_counter()
        for event in events:
            if isinstance(event, Token):
                self.times.append(now)
            elif isinstance(event, Finished):
                if event.reason != "length":
                    self.error = event.error or f"the benchmark was {event.reason}"
                self.done.set()


def _measure(
    engine: Engine, model: ModelSpec, depth: int, sessions: int, tokens: int, watch: Watch
) -> Result:
    requests = [
        Request(
            model.id,
            np.random.default_rng([depth, i]).integers(model.vocabulary, size=depth).tolist(),
            max_tokens=tokens + 1,  # the first comes from the prefill
            sampling=SamplingOptions(1.0, 20, 0.95, 0.0, 1.0, 0.0, 0.0, seed=i),
            agent=AGENT,
            session=str(i + 1),
            reuse_prefix=False,
            feed_seed=depth * sessions + i,
        )
        for i in range(sessions)
    ]
    clocks = [_Stopwatch() for _ in requests]
    start = time.perf_counter()
    handles = engine.submit_together(list(zip(requests, clocks, strict=True)))
    watch.requests += len(handles)
    try:
        for clock in clocks:
            while not clock.done.wait(POLL_SECONDS):
                watch.check()
            if clock.error:
                raise MagError(clock.error)
    finally:
        for handle in handles:
            handle.cancel()
    prefilled = max(clock.times[0] for clock in clocks)
    if any(clock.times[1] < prefilled for clock in clocks):
        raise MagError(f"{sessions} sessions of {depth} tokens do not fit in memory together")
    decoded = max(clock.times[-1] for clock in clocks)
    return Result(
        depth,
        sessions,
        prefill_tok_s=sessions * depth / (prefilled - start),
        decode_tok_s=sessions * tokens / (decoded - prefilled),
    )
