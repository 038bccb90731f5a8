"""The `recall` workload: RULER's retrieval task with several keys, for each KV type.

One text hides all the facts, so that it is read once and the questions share it in the cache.
"""

import itertools
import random
import re
import statistics
from collections.abc import Mapping
from dataclasses import replace

from mag.bench import text
from mag.bench.client import check_room
from mag.bench.connection import connect
from mag.bench.targets import Local, Remote, Target
from mag.bench.watch import Watch
from mag.bench.workloads import Parameters
from mag.chat import Message
from mag.engine import Engine
from mag.library import LocalModel

_COLOURS = "amber black blue brown coral gold green grey olive pink plum ruby red tan teal white"
_ANIMALS = (
    "badger camel crab eagle falcon fox goat heron lion moose otter owl rabbit seal tiger wolf"
)
_OPENING = "Secret numbers are hidden in this text. Remember them.\n\n"
_FACT = "The secret number of the {key} is {value}."
_QUESTION = "What is the secret number of the {key}?"
_FACT_TOKENS, _ANSWER_TOKENS = 24, 48
_THIRDS = ("early", "middle", "late")


def measure(target: Target, parameters: Parameters, watch: Watch) -> None:
    least = 2 * _FACT_TOKENS * parameters.questions
    check_room(target, parameters.depth, _ANSWER_TOKENS, least=least)
    if isinstance(target, Remote):
        watch.wait(_ask(target, parameters, watch))
        return
    served = target.without_adapter("recall")
    with target.set_aside(watch):
        for kv in parameters.kv:
            with Engine(replace(target.options, kv=kv, tune=False, disk=0)) as engine:
                engine.add_model(LocalModel(served.id, served.path))
                watch.wait(_ask(Local(engine), parameters, watch))


def facts(count: int, seed: int) -> dict[str, int]:
    """Seven digits each, by a key of two words."""
    rng = random.Random(seed)
    keys = [" ".join(pair) for pair in itertools.product(_COLOURS.split(), _ANIMALS.split())]
    values = rng.sample(range(10**6, 10**7), count)
    return dict(zip(rng.sample(keys, count), values, strict=True))


def haystack(ruler: text.Ruler, depth: int, hidden: Mapping[str, int]) -> str:
    """The facts in their order, evenly spread, each at the end of the nearest sentence."""
    filling = ruler.filling(depth - _FACT_TOKENS * (len(hidden) + 1), depth, _OPENING)
    ends = [0, *(match.end() for match in re.finditer(r"[.:]\s+", filling))]
    parts, taken = [_OPENING], 0
    for index, (key, value) in enumerate(hidden.items()):
        wanted = len(filling) * (index + 0.5) / len(hidden)
        place = min((abs(end - wanted), end) for end in ends)[1]
        parts += [filling[taken:place], _FACT.format(key=key, value=value), " "]
        taken = place
    return "".join([*parts, filling[taken:]])


def is_right(answer: str, value: int) -> bool:
    """Only the first long number counts, so that listing them all earns nothing."""
    numbers = re.findall(r"\d{4,}", re.sub(r"(?<=\d),(?=\d{3}\b)", "", answer))
    return numbers[:1] == [str(value)]


async def _ask(target: Target, parameters: Parameters, watch: Watch) -> None:
    client = connect(target, watch)
    await client.prepare()
    ruler = await text.Ruler.measure(client, parameters.depth)
    kv = snapshot.kv if (snapshot := await client.snapshot()) else None
    for depth in parameters.depth:
        watch.stage(f"asking at depth {depth}" + (f" with {kv}" if kv else ""))
        hidden = facts(parameters.questions, depth)
        opening, right = Message("system", haystack(ruler, depth, hidden)), []
        for key, value in hidden.items():
            question = Message("user", _QUESTION.format(key=key))
            reply = await client.chat([opening, question], _ANSWER_TOKENS, keep=True)
            right.append(is_right(reply.text, value))
        cuts = itertools.pairwise(round(len(right) * i / 3) for i in range(4))
        thirds = [statistics.fmean(right[start:end]) for start, end in cuts]
        watch.add(
            {
                "kv": kv,
                "depth": depth,
                "prompt_tokens": reply.prompt_tokens,
                "recall": statistics.fmean(right),
                **dict(zip(_THIRDS, thirds, strict=True)),
            }
        )
