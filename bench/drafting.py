"""Decode speed with and without drafts, on a reply that copies, on a code edit, and on free prose.

python bench/drafting.py MODEL [--draft auto SMALLER] [--rounds 5] [--tokens 256]

Each setting has an engine of its own. They take turns on each prompt, and no prompt is used twice.
The model writes every reply itself, greedily; `same` counts those that equal the plain one.
"""

import argparse
import inspect
import itertools
import json
import shlex
import statistics
import textwrap
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from mag import library
from mag.bench import text
from mag.chat import user_prompt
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


def copying(round: int) -> str:
    return f"Repeat this text word for word.\n\n{text.prose(1400, round)}"


def editing(round: int) -> str:
    function, change = EDITS[round % len(EDITS)]
    return f"```python\n{inspect.getsource(function)}```\n{change}, and give the whole function."


def writing(round: int) -> str:
    return f"Write a long essay about {TOPICS[round % len(TOPICS)]}."


WORKLOADS: dict[str, Callable[[int], str]] = {"copy": copying, "edit": editing, "prose": writing}


class Run(NamedTuple):
    speed: float
    tokens: list[int]
    drafted: int
    accepted: int


def run(engine: Engine, prompt: str, tokens: int) -> Run:
    model, events, ended = engine.models()[0], list[Event](), threading.Event()

    def sink(more: Sequence[Event]) -> None:
        events.extend(more)
        if isinstance(more[-1], Finished):
            ended.set()

    before, greedy = engine.snapshot.totals, SamplingOptions(temperature=0)
    engine.submit(Request(model.id, user_prompt(model.tokenizer, prompt), tokens, greedy), sink)
    ended.wait()
    end, after = events[-1], engine.snapshot.totals
    assert isinstance(end, Finished) and not end.error, end
    return Run(
        (end.usage.output_tokens - 1) / end.decode_seconds,
        [event.id for event in events if isinstance(event, Token)],
        after.drafted_tokens - before.drafted_tokens,
        after.accepted_tokens - before.accepted_tokens,
    )


def summary(runs: Sequence[Run], plain: Sequence[Run]) -> dict[str, object]:
    pairs, drafted = list(zip(runs, plain, strict=True)), sum(run.drafted for run in runs)
    return {
        "decode_tok_s": round(statistics.median(run.speed for run in runs), 1),
        "gain": round(statistics.median(a.speed / b.speed for a, b in pairs), 2),
        "tokens": sum(len(run.tokens) for run in runs),
        "drafted": drafted,
        "acceptance": round(sum(run.accepted for run in runs) / drafted, 2) if drafted else None,
        "same": f"{sum(a.tokens == b.tokens for a, b in pairs)} of {len(runs)}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--draft", nargs="+", default=["auto"], help="settings beside `off`")
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()
    with ExitStack() as stack:
        engines = {}
        for draft in ("off", *args.draft):
            engine = stack.enter_context(Engine(EngineOptions(draft=draft, tune=False, disk=0)))
            engine.add_model(library.resolve(args.model))
            run(engine, "Count from 1 to 20 three times.", 64)
            engines[draft] = engine
        for name in args.workload:
            runs: dict[str, list[Run]] = {draft: [] for draft in engines}
            for round in range(args.rounds):
                order = itertools.islice(itertools.cycle(engines), round, round + len(engines))
                for draft in order:
                    runs[draft].append(run(engines[draft], WORKLOADS[name](round), args.tokens))
            for draft, own in runs.items():
                line = {"workload": name, "draft": draft, **summary(own, runs["off"])}
                print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
