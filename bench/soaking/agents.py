"""Agents that grow and fork conversations, drop connections, and judge what they get."""

import argparse
import asyncio
import json
import random
import shutil
import statistics
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import httpx

from soaking.asks import (
    CHAT,
    INFILL,
    OLLAMA,
    OLLAMA_GENERATE,
    RAW,
    RESPONSES,
    ROUTES,
    Answer,
    Ask,
    Json,
)
from soaking.models import ADAPTERS, CONTEXT, HYBRID, PLAIN
from soaking.server import PATIENCE, Server

AGENTS, PICTURES = 32, 200
IMAGE_TOKENS = 150  # at most, and no fewer than in the note that a blind model reads instead
WORDS = [word for word in Path(argparse.__file__).read_text().split() if word.isalpha()]
SAMPLE = 48  # replies of each kind, greedy and seeded, that are asked for again
# What rounding may do: to a reply's log-probabilities on average, and to a share of seeded draws.
ROUNDING, TIES = 0.1, 0.05


class Agents:
    def __init__(self, server: Server) -> None:
        self.server, self.random = server, random.Random(0)
        self.check, self.count = server.check, server.count
        self.cancels: Counter[str] = Counter()  # by agent: sent, less those that it has noticed
        self.answered: dict[bool, list[tuple[Ask, Answer]]] = {True: [], False: []}  # by `scored`
        self.histories: list[list[Json]] = [[] for _ in range(AGENTS)]
        self.openings = [[self.message("system", 40)] for _ in range(3)]
        self.remarks = [self.message("user", 2 + i % 15) for i in range(256)]
        self.models = [HYBRID, PLAIN]  # the one in favour first
        self.strays = 0.0  # the share of requests for the other
        self.at_work = AGENTS  # the others wait

    def message(self, role: str, words: int) -> Json:
        return {"role": role, "content": " ".join(self.random.choices(WORDS, k=words))}

    async def send(self, http: httpx.AsyncClient, ask: Ask, drop: float | None = None) -> Answer:
        """It leaves after `drop` seconds, and from a stream at the first word."""
        answer, name = Answer(), f"agent-{ask.agent}"
        headers = {"x-mag-agent": name, "x-mag-session": name} | self.server.key_of(ask.agent)
        self.count["sent"] += 1
        try:
            async with (
                asyncio.timeout(PATIENCE if drop is None else drop),
                http.stream("POST", ask.route, json=ask.body(), headers=headers) as response,
            ):
                answer.status = response.status_code
                async for line in response.aiter_lines():
                    if line.startswith(("{", "data: {")):
                        answer.read(ask.route, json.loads(line.removeprefix("data: ")))
                    if drop is not None and ask.stream and answer.text:
                        raise TimeoutError
        except TimeoutError:
            self.check(drop is not None, "a request hung")
            self.count["dropped" if answer.status == 200 else "dropped_unseen"] += 1
            answer.finish = ""
        except httpx.HTTPError as error:
            self.check(False, f"a request was lost: {error!r}")
        else:
            self.judge(ask, answer)
        self.count["output_allowed"] += 0 if answer.finish and not answer.error else ask.max_tokens
        self.check(answer.is_own(ask), "a reply was not its agent's")
        return answer

    def judge(self, ask: Ask, answer: Answer) -> None:
        if not answer.error:
            self.check(answer.is_whole(ask), f"a reply was not whole, from {ask.route}")
            self.count.update(["whole", ask.route, *features(ask)], output_tokens=answer.tokens)
        elif "cancelled" in answer.error:
            self.count["cancelled"] += 1
            self.cancels[f"agent-{ask.agent}"] -= 1
            self.check(self.cancels[f"agent-{ask.agent}"] >= 0, "nobody had cancelled a request")
        else:
            self.count["refused" if answer.status == 400 else "failed"] += 1
            self.check(answer.error.startswith("out of memory"), f"an error: {answer.error}")

    def next_ask(self, agent: int) -> Ask:
        draw, history = self.random, self.histories[agent]
        if draw.random() < 0.1 and (other := draw.choice(self.histories)):
            history = other[: draw.randrange(1, len(other) + 1, 2)]  # ends before a user's message
            self.count["forks"] += 1
        messages = [*history, draw.choice(self.remarks)]
        if not history or most_tokens(messages) > CONTEXT - IMAGE_TOKENS - 112:
            messages = [*draw.choice(self.openings), messages[-1]]
        base = self.models[draw.random() < self.strays]
        (route,) = draw.choices(list(ROUTES), list(ROUTES.values()))
        if base == HYBRID and route not in (*RAW, OLLAMA_GENERATE) and draw.random() < 0.15:
            messages[-1] = messages[-1] | {"image": draw.randrange(PICTURES)}
        names = base, *ADAPTERS[base]
        model = names[agent % len(names)] if draw.random() < 0.9 else draw.choice(names)
        ask = Ask(agent, model, route, messages, draw.randint(4, 48), draw.random() < 0.6)
        ask = replace(ask, seed=draw.choice([None, draw.getrandbits(32)]))
        if route in OLLAMA or (route != INFILL and draw.random() < 0.1):
            return replace(ask, password=f"{agent}x{draw.getrandbits(32)}", max_tokens=96)
        stops = route not in (RESPONSES, INFILL) and draw.random() < 0.2
        return replace(ask, stop=ask.letters[::-1]) if stops else ask

    async def converse(self, number: int, until: float) -> None:
        async with self.server.client() as http:
            while time.monotonic() < until:
                if number >= self.at_work:
                    await asyncio.sleep(0.2)
                    continue
                ask = self.next_ask(number)
                drop = self.random.expovariate(1) if self.random.random() < 0.1 else None
                answer = await self.send(http, ask, drop)
                if answer.finish and not answer.error:
                    reply = {"role": "assistant", "content": answer.text}
                    self.histories[number] = [*ask.messages, reply]
                    if not (ask.password or ask.stop) and (ask.scored or ask.seed is not None):
                        self.answered[ask.scored].append((ask, answer))
                lull = self.at_work < AGENTS  # with quiet, in which the drafts' steps are built
                await asyncio.sleep(self.random.uniform(0, 2 if lull else 0.2))

    async def write_freely(self) -> bool:
        """One reply that no suffix matches. True if the MTP head has drafted for it."""
        seed = self.random.getrandbits(32)
        ask = Ask(AGENTS, HYBRID, CHAT, [self.message("user", 8)], 32, seed=seed)
        await self.send(self.server.http, ask)
        sessions = (await self.server.status())["sessions"]
        return any(s["drafter"] == "mtp" for s in sessions if s["agent"] == f"agent-{AGENTS}")

    async def ask_again(self) -> Json:
        """The controls show what a wrong cache, adapter or image would look like."""
        shutil.rmtree(self.server.home / "cache" / "prefixes")
        await self.server.command("limit", memory="off")
        errors, controls, draws, ties, same = [], defaultdict(list), 0, 0, 0
        picked = [self.random.sample(a, min(SAMPLE, len(a))) for a in self.answered.values()]
        for ask, first in [*picked[0], *picked[1]]:
            again = await self.send(self.server.http, ask)
            differs = [a != b for a, b in zip(first.text, again.text, strict=False)]
            agreed = [*differs, True].index(True)
            same += first.text == again.text
            if ask.scored:  # at a tie, the two tokens have about the same log-probability
                errors.append(distance(first.logprobs[: agreed + 1], again.logprobs))
                for kind, changed in self.controls(ask).items():
                    control = await self.send(self.server.http, changed)
                    controls[kind].append(distance(first.logprobs[: agreed + 1], control.logprobs))
            else:
                draws, ties = draws + agreed, ties + (first.text != again.text)
        self.check(max(errors) < ROUNDING, "a reply's log-probabilities differ when run alone")
        self.check(ties <= TIES * draws, "seeded replies differ when run alone")
        figures = {"largest_error": max(errors), "median_error": statistics.median(errors)}
        figures |= {f"median_with_other_{k}": statistics.median(v) for k, v in controls.items()}
        counts = {"replies": sum(map(len, picked)), "same_text": same}
        counts |= {"seeded_draws": draws, "ties": ties}
        return counts | {name: round(value, 4) for name, value in figures.items()}

    def controls(self, ask: Ask) -> dict[str, Ask]:
        opening = self.message("system", 40)
        opening["content"] = opening["content"][: len(ask.messages[0]["content"])]
        found = {"opening": replace(ask, messages=[opening, *ask.messages[1:]])}
        if "with_adapter" in features(ask):
            found["adapter"] = replace(ask, model=ask.model.partition("-")[0])
        if "with_image" in features(ask):
            others = [m | {"image": m["image"] + 1} if "image" in m else m for m in ask.messages]
            found["image"] = replace(ask, messages=others)
        return found

    def check_totals(self, totals: Json) -> None:
        """The server's, against what the agents saw."""
        seen = sum(self.count[kind] for kind in ("whole", "cancelled", "failed", "dropped"))
        dropped = self.count["dropped"] + self.count["dropped_unseen"]
        self.check(
            0 <= totals["requests"] - seen <= self.count["dropped_unseen"], "requests miscounted"
        )
        self.check(0 <= totals["errors"] - self.count["failed"] <= dropped, "errors miscounted")
        unseen = totals["output_tokens"] - self.count["output_tokens"]
        self.check(0 <= unseen <= self.count["output_allowed"], "tokens miscounted")


def features(ask: Ask) -> list[str]:
    sees = ask.model.startswith(HYBRID) and ask.route not in (*RAW, OLLAMA_GENERATE)
    image = sees and any("image" in message for message in ask.messages)
    return ["with_adapter"] * (ask.model not in ADAPTERS) + ["with_image"] * image


def most_tokens(messages: list[Json]) -> int:
    return len(json.dumps(messages)) + IMAGE_TOKENS * sum("image" in each for each in messages)


def distance(ours: list[float], theirs: list[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(ours, theirs, strict=False))
