"""Decode speed with and without drafts, on replies that are easy and hard to guess.

python bench/drafting.py MODEL [--draft auto SMALLER] [--workload NAME ...] [--sessions 1 4]

Each setting has an engine of its own. They take turns on each prompt, and no prompt is used twice.
`gain` is the median against `off` on the same prompts, and `overall` compares the total times, so
it includes the making of any steps that `--idle` left unmade. `same` counts the replies that equal
the plain one.

A real model writes `copy`, `edit` and `prose` greedily. The others are for random weights, and are
sampled so hot that the seed decides the reply: `noise` samples from all tokens, so that nothing
matches; `decoy` from four letters, so that matches abound and mostly fail; and `again` is `noise`
that another session has just written. A session sees six others, so `again` is for up to three.
"""

import argparse
import inspect
import itertools
import json
import secrets
import shlex
import statistics
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from mag import library
from mag.bench import text
from mag.chat import user_prompt
from mag.cli.service import _SWITCH_SECONDS
from mag.engine import Engine, EngineOptions, Event, Finished, Request, SamplingOptions, Token

TOPICS = (
    "a lighthouse keeper", "how rivers shape cities", "learning an instrument late in life",
    "why bread rises", "a night train", "the history of maps", "keeping bees", "a winter market",
)  # fmt: skip
EDITS = (
    (textwrap.dedent, "Rename the variable `margin` to `common`"),
    (textwrap.indent, "Rename the parameter `prefix` to `lead`"),
    (shlex.split, "Add type annotations"),
    (statistics.median, "Rename the variable `n` to `count`"),
    (statistics.fmean, "Raise ValueError instead of StatisticsError"),
    (inspect.cleandoc, "Rename the variable `margin` to `indent_width`"),
    (inspect.unwrap, "Rename the variable `memo` to `seen`"),
)
GREEDY = SamplingOptions(temperature=0)


class Ask(NamedTuple):
    prompt: str
    sampling: SamplingOptions = GREEDY
    rehearsed: bool = False  # it is answered once before it is timed


def copying(number: int) -> Ask:
    return Ask(f"Repeat this text word for word.\n\n{text.prose(1400, number)}")


def editing(number: int) -> Ask:
    function, change = EDITS[number % len(EDITS)]
    source = inspect.getsource(function)
    return Ask(f"```python\n{source}```\n{change}, and give the whole function.")


def writing(number: int) -> Ask:
    return Ask(f"Write a long essay about {TOPICS[number % len(TOPICS)]}.")


def noise(number: int, letters: bytes = b"", rehearsed: bool = False) -> Ask:
    """In a reference file, a letter's token is its byte."""
    bias, seed = dict.fromkeys(letters, 1e4), secrets.randbits(63)
    sampling = SamplingOptions(100, top_k=0, top_p=1, min_p=0, logit_bias=bias, seed=seed)
    return Ask(f"{seed} {text.prose(4096, number)}", sampling, rehearsed)


WORKLOADS: dict[str, Callable[[int], Ask]] = {
    "copy": copying,
    "edit": editing,
    "prose": writing,
    "noise": noise,
    "decoy": partial(noise, letters=b"acgt"),
    "again": partial(noise, rehearsed=True),
}


class Run(NamedTuple):
    speed: float  # of all sessions together
    replies: list[list[int]]
    drafted: int
    accepted: int


def run(engine: Engine, asks: Sequence[Ask], tokens: int) -> Run:
    model, ends = engine.models()[0], SimpleQueue[Finished]()
    replies: list[list[int]] = [[] for _ in asks]
    times: list[float] = []  # of each token, once all have their first

    def sink(reply: list[int], events: Sequence[Event]) -> None:
        tokens = [event.id for event in events if isinstance(event, Token)]
        reply += tokens
        if all(replies):
            times.extend([time.perf_counter()] * len(tokens))
        if isinstance(events[-1], Finished):
            ends.put(events[-1])

    def request(ask: Ask) -> Request:
        return Request(model.id, user_prompt(model.tokenizer, ask.prompt), tokens, ask.sampling)

    before = engine.snapshot.totals
    engine.submit_together(
        [(request(ask), partial(sink, reply)) for ask, reply in zip(asks, replies, strict=True)]
    )
    finished, after = [ends.get() for _ in asks], engine.snapshot.totals
    if errors := [end.error for end in finished if end.error]:
        raise RuntimeError(errors[0])
    return Run(
        (len(times) - 1) / (times[-1] - times[0]),
        replies,
        after.drafted_tokens - before.drafted_tokens,
        after.accepted_tokens - before.accepted_tokens,
    )


def summary(runs: Sequence[Run], plain: Sequence[Run]) -> dict[str, object]:
    pairs, drafted = list(zip(runs, plain, strict=True)), sum(run.drafted for run in runs)
    same = [x == y for a, b in pairs for x, y in zip(a.replies, b.replies, strict=True)]
    return {
        "decode_tok_s": round(statistics.median(run.speed for run in runs), 1),
        "gain": round(statistics.median(a.speed / b.speed for a, b in pairs), 3),
        "overall": round(sum(1 / b.speed for b in plain) / sum(1 / a.speed for a in runs), 3),
        "each_tok_s": [round(run.speed) for run in runs],
        "tokens": sum(len(reply) for run in runs for reply in run.replies),
        "drafted": drafted,
        "acceptance": round(sum(run.accepted for run in runs) / drafted, 2) if drafted else None,
        "same": f"{sum(same)} of {len(same)}",
    }


def compare(
    engines: Mapping[str, Engine], name: str, sessions: int, args: argparse.Namespace
) -> None:
    runs: dict[str, list[Run]] = {draft: [] for draft in engines}
    for round in range(args.rounds):
        asks = [WORKLOADS[name](round * sessions + i) for i in range(sessions)]
        for draft in itertools.islice(itertools.cycle(engines), round, round + len(engines)):
            if asks[0].rehearsed:
                run(engines[draft], asks, args.tokens)
            runs[draft].append(run(engines[draft], asks, args.tokens))
    for draft, own in runs.items():
        line = {"workload": name, "sessions": sessions, "draft": draft}
        print(json.dumps(line | summary(own, runs["off"])), flush=True)


@contextmanager
def held(engines: Mapping[str, Engine]) -> Iterator[None]:
    """Or one engine's idle work would take time from another's reply."""
    with ExitStack() as stack:
        for engine in engines.values():
            stack.enter_context(engine.tuning_held())
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--draft", nargs="+", default=["auto"], help="settings beside `off`")
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=[*WORKLOADS][:3])
    parser.add_argument("--sessions", nargs="+", type=int, default=[1])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--idle", type=float, default=0, help="seconds before each batch size")
    args = parser.parse_args()
    sys.setswitchinterval(_SWITCH_SECONDS)  # as in `mag serve`
    with ExitStack() as stack:
        engines = {}
        for draft in ("off", *args.draft):
            engine = stack.enter_context(Engine(EngineOptions(draft=draft, tune=False, disk=0)))
            engine.add_model(library.resolve(args.model))
            engines[draft] = engine
        for sessions in args.sessions:
            with held(engines):
                for engine in engines.values():
                    run(engine, [Ask("Count from 1 to 20 three times.")] * sessions, 64)
            time.sleep(args.idle)
            with held(engines):
                for name in args.workload:
                    compare(engines, name, sessions, args)


if __name__ == "__main__":
    main()
