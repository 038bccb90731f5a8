"""The `speed` workload: prefill and decode rates at given depths, through the whole engine."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mag.engine import Engine, Event, Finished, Request, SamplingOptions, ServedModel, Token
from mag.errors import MagError

_WARM_UP_DEPTH, _WARM_UP_TOKENS = 128, 8


@dataclass(frozen=True)
class Result:
    depth: int
    sessions: int
    prefill_tok_s: float
    decode_tok_s: float  # all sessions together


def run(
    engine: Engine,
    model_id: str,
    depths: Sequence[int],
    sessions: int = 1,
    tokens: int = 256,
    report: Callable[[Result], None] = lambda result: None,
) -> list[Result]:
    """Each session reads its own random prompt of `depth` tokens, then decodes `tokens` more.

    `report` gets each result as soon as it is known.
    """
    model = engine.model(model_id)
    if model is None:
        raise MagError("there is no model to measure: name one")
    if not 1 <= sessions <= engine.options.sessions:
        raise MagError(f"--sessions must be between 1 and {engine.options.sessions}")
    if tokens < 1:
        raise MagError("the benchmark must decode at least one token")
    deepest = model.context - tokens - 1
    for depth in depths:
        if not 1 <= depth <= deepest:
            raise MagError(
                f"depth {depth} is not between 1 and {deepest}: the context of {model.id} is "
                f"{model.context}, and the benchmark decodes {tokens} tokens"
            )
    results = []
    with engine.tuning_held():
        engine.load(model.id)
        _measure(
            engine, model, min(_WARM_UP_DEPTH, deepest), sessions, min(_WARM_UP_TOKENS, tokens)
        )
        for depth in depths:
            results.append(_measure(engine, model, depth, sessions, tokens))
            report(results[-1])
    return results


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


def _measure(engine: Engine, model: ServedModel, depth: int, sessions: int, tokens: int) -> Result:
    requests = [
        Request(
            model.id,
            np.random.default_rng([depth, i]).integers(model.vocabulary, size=depth).tolist(),
            max_tokens=tokens + 1,  # the first comes from the prefill
            sampling=SamplingOptions(1.0, 20, 0.95, 0.0, 1.0, 0.0, 0.0, seed=i),
            agent="bench",
            session=str(i + 1),
            reuse_prefix=False,
            feed_seed=depth * sessions + i,
        )
        for i in range(sessions)
    ]
    watches = [_Stopwatch() for _ in requests]
    start = time.perf_counter()
    handles = engine.submit_together(list(zip(requests, watches, strict=True)))
    try:
        for watch in watches:
            watch.done.wait()
            if watch.error:
                raise MagError(watch.error)
    finally:
        for handle in handles:
            handle.cancel()
    prefilled = max(watch.times[0] for watch in watches)
    if any(watch.times[1] < prefilled for watch in watches):
        raise MagError(f"{sessions} sessions of {depth} tokens do not fit in memory together")
    decoded = max(watch.times[-1] for watch in watches)
    return Result(
        depth,
        sessions,
        prefill_tok_s=sessions * depth / (prefilled - start),
        decode_tok_s=sessions * tokens / (decoded - prefilled),
    )
