#!/usr/bin/env python3
"""Soak a real `mag serve` with agents, and print one JSON summary. Exits with 1 on a failure.

    python bench/soak.py --device cpu
    python bench/soak.py FIRST.gguf SECOND.gguf --memory 2GiB

On a GPU, from the repository's root. The second run compiles only what drafting needs:

    export PYTHONPATH=$PWD:$PYTHONPATH TRITON_CACHE_DIR=/tmp/soak-kernels
    python bench/soak.py --device cuda:0 --seconds 60 --draft off
    python bench/soak.py --device cuda:0 --seconds 60

Without paths it writes a small hybrid model and a small one with attention alone. Others must have
a token for each letter, with the byte as its id, as those of reference_model.py do.
The clock starts once both models have compiled and answered.

32 agents grow and fork conversations over the three APIs, and drop connections. An operator cancels
and pauses sessions, unloads models, and moves the limits: the memory cap holds both models or one,
and a few sessions. Between rounds all is unloaded, and the process is measured. It checks that:

- Every request that was not dropped gets a whole reply or a refusal, and the totals agree.
- No reply is another's. A bias leaves each agent two letters of its own, or a schema one string.
  A sample of replies is asked for again at the end, one at a time and with an empty cache.
- The cap held and was reached, and memory, threads and descriptors are level from round to round.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import shutil
import socket
import statistics
import string
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import httpx
import psutil
import reference_model as reference

from mag.hardware.nvml import system_nvml
from mag.settings import parse_size

Json = dict[str, Any]
MIB = 1 << 20
AGENTS, CONTEXT, PATIENCE = 32, 1024, 300  # the last in seconds; only a hang takes so long
CHAT, RESPONSES, MESSAGES = ROUTES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
LETTERS = string.ascii_letters + string.digits + "+-"
WORDS = [word for word in Path(argparse.__file__).read_text().split() if word.isalpha()]
SETTLE_SECONDS = 3  # for a lowered cap to take effect
SPARE_ROUNDS = 3  # while drafting still compiles kernels, which stay loaded
SAMPLE = 48  # replies of each kind, greedy and seeded, that are asked for again
# What rounding may do: to a reply's log-probabilities on average, and to a share of seeded draws.
ROUNDING, TIES = 0.1, 0.05
# Level means within these, or 5%: pools and memos grow to their bounds, and code loads when used.
GROWTH = {"rss_mib": 32, "driver_mib": 32, "held_mib": 32, "threads": 8, "descriptors": 4}
UNBOOKED = {"serving": 32, "loading": 128}  # MiB of a GPU that mag measures only once it is idle


@dataclass(frozen=True)
class Ask:
    agent: int
    model: str
    route: str
    messages: list[Json]
    max_tokens: int
    stream: bool = False
    seed: int | None = None  # None: greedy
    password: str = ""  # the only string that its schema allows
    stop: str = ""

    @property
    def letters(self) -> str:
        return LETTERS[2 * self.agent : 2 * self.agent + 2]

    @property
    def scored(self) -> bool:
        return self.route == CHAT and self.seed is None

    def body(self) -> Json:
        bias = {ord(letter): 100 for letter in self.letters} | dict.fromkeys(b" \t\r\n", -100)
        body = {"model": self.model, "stream": self.stream, "logit_bias": bias, "seed": self.seed}
        body |= {"temperature": 0 if self.seed is None else 2, "top_p": 1}
        schema = {"schema": {"const": self.password}}
        form = {"type": "json_schema" if self.password else "text", **schema}
        if self.route == RESPONSES:
            body |= {"input": self.messages, "max_output_tokens": self.max_tokens}
            return body | {"text": {"format": form}}
        body |= {"messages": self.messages, "max_tokens": self.max_tokens}
        if self.route == MESSAGES:
            return body | {"stop_sequences": [self.stop], "output_config": {"format": form}}
        body |= {"stop": self.stop, "response_format": form | {"json_schema": schema}}
        return body | {"logprobs": self.scored, "stream_options": {"include_usage": True}}


@dataclass
class Answer:
    status: int = 0
    text: str = ""
    model: str = ""
    finish: str = ""
    error: str = ""
    tokens: int = 0
    logprobs: list[float] = field(default_factory=list)

    def read(self, data: Json) -> None:
        """A whole reply or one event, of any of the APIs."""
        delta = data.get("delta") or {}
        self.text += delta if isinstance(delta, str) else delta.get("text", "")
        if data.get("object") == "response":
            self.text = "".join(p["text"] for item in data["output"] for p in item["content"])
        data = data.get("response") or data.get("message") or data
        self.text += "".join(block["text"] for block in data.get("content", ()))
        ends = [data.get("status"), data.get("stop_reason")]
        ends += [delta.get("stop_reason")] if isinstance(delta, dict) else []
        for choice in data.get("choices", ()):
            self.text += (choice.get("message") or choice["delta"]).get("content") or ""
            self.logprobs += [t["logprob"] for t in (choice["logprobs"] or {}).get("content", ())]
            ends.append(choice["finish_reason"])
        self.finish = next((end for end in ends if end not in (None, "in_progress")), self.finish)
        self.model = data.get("model", self.model)
        self.error = (data.get("error") or {}).get("message", self.error)
        usage = data.get("usage") or {}
        self.tokens = usage.get("completion_tokens", usage.get("output_tokens", self.tokens))

    def is_whole(self, ask: Ask) -> bool:
        if ask.password:
            return self.text == json.dumps(ask.password)
        if self.finish in ("length", "max_tokens", "incomplete"):
            return len(self.text) == self.tokens == ask.max_tokens
        return bool(self.finish and ask.stop) and len(self.text + ask.stop) == self.tokens

    def is_own(self, ask: Ask) -> bool:
        """Of a part of a reply too."""
        fits = json.dumps(ask.password).startswith(self.text)
        fits = fits if ask.password else not self.text.strip(ask.letters)
        return fits and self.model in ("", ask.model)


class Soak:
    def __init__(self, server: psutil.Process, port: int, home: Path) -> None:
        self.server, self.url, self.home = server, f"http://127.0.0.1:{port}", home
        self.http, self.random = self.client(), random.Random(0)
        self.failures: Counter[str] = Counter()
        self.count: Counter[str] = Counter()
        self.cancels: Counter[str] = Counter()  # by agent: sent, less those that it has noticed
        self.peaks: Counter[str] = Counter()
        self.answered: dict[bool, list[tuple[Ask, Answer]]] = {True: [], False: []}  # by `scored`
        self.histories: list[list[Json]] = [[] for _ in range(AGENTS)]
        self.openings = [[self.message("system", 40)] for _ in range(3)]
        self.remarks = [self.message("user", 2 + i % 15) for i in range(256)]
        self.models: list[str] = []  # the one in favour first
        self.strays = 0.0  # the share of requests for the other
        self.fixed: list[int] = []  # each model's weights and scratch
        self.room = self.overhead = 0  # the first for sessions
        self.on_gpu, self.unbooked = False, 0  # what the driver counts and mag cannot see
        self.cap, self.capped_at, self.until = 0, 0.0, 0.0

    def client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False)

    def check(self, holds: object, failure: str) -> None:
        if not holds:
            self.failures[failure] += 1

    def message(self, role: str, words: int) -> Json:
        return {"role": role, "content": " ".join(self.random.choices(WORDS, k=words))}

    async def status(self) -> Json:
        return (await self.http.get("/mag/status")).raise_for_status().json()

    async def command(self, kind: str, **fields: object) -> bool:
        """False if it was refused, as for a session that has gone, or a cap below the weights."""
        response = await self.http.post("/mag/commands", json={"kind": kind, **fields})
        self.check(response.status_code in (200, 400), f"{kind} got {response.status_code}")
        self.count[f"command_{kind}"] += response.is_success
        return response.is_success

    async def wait(self, condition: Callable[[Json], object]) -> Json:
        async with asyncio.timeout(PATIENCE):
            while self.server.status() != psutil.STATUS_ZOMBIE:
                with contextlib.suppress(httpx.ConnectError):
                    if condition(status := await self.status()):
                        return status
                    if errors := [model["error"] for model in status["models"] if model["error"]]:
                        raise RuntimeError(errors[0])
                await asyncio.sleep(0.1)
        raise RuntimeError("the server has ended")

    async def unload(self) -> Json:
        await self.command("unload")
        return await self.wait(lambda s: {m["state"] for m in s["models"]} == {"unloaded"})

    async def send(self, http: httpx.AsyncClient, ask: Ask, drop: float | None = None) -> Answer:
        """It leaves after `drop` seconds, and from a stream at the first word."""
        answer, name = Answer(), f"agent-{ask.agent}"
        options = {"json": ask.body(), "headers": {"x-mag-agent": name, "x-mag-session": name}}
        self.count["sent"] += 1
        try:
            async with (
                asyncio.timeout(PATIENCE if drop is None else drop),
                http.stream("POST", ask.route, **options) as response,
            ):
                answer.status = response.status_code
                async for line in response.aiter_lines():
                    if line.startswith(("{", "data: {")):
                        answer.read(json.loads(line.removeprefix("data: ")))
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
            self.count.update(whole=1, output_tokens=answer.tokens)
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
        if not history or len(json.dumps(messages)) > CONTEXT - 128:
            messages = [*draw.choice(self.openings), messages[-1]]
        model, route = self.models[draw.random() < self.strays], draw.choice(ROUTES)
        ask = Ask(agent, model, route, messages, draw.randint(4, 48), draw.random() < 0.6)
        ask = replace(ask, seed=draw.choice([None, draw.getrandbits(32)]))
        if draw.random() < 0.15:
            return replace(ask, password=f"{agent}x{draw.getrandbits(32)}", max_tokens=48)
        stops = route != RESPONSES and draw.random() < 0.2
        return replace(ask, stop=ask.letters[::-1]) if stops else ask

    async def agent(self, number: int) -> None:
        async with self.client() as http:
            while time.monotonic() < self.until:
                ask = self.next_ask(number)
                drop = self.random.expovariate(1) if self.random.random() < 0.1 else None
                answer = await self.send(http, ask, drop)
                if answer.finish and not answer.error:
                    reply = {"role": "assistant", "content": answer.text}
                    self.histories[number] = [*ask.messages, reply]
                    if not (ask.password or ask.stop) and (ask.scored or ask.seed is not None):
                        self.answered[ask.scored].append((ask, answer))
                await asyncio.sleep(self.random.uniform(0, 0.2))

    async def limit_memory(self, *, both: bool) -> None:
        cap = self.overhead + (sum if both else max)(self.fixed) + self.room
        if not both:  # or the cap would be refused
            await self.command("unload", model=self.models[1])
        self.strays = 0.5 if both else 0.01
        if await self.command("limit", memory=cap):
            self.cap, self.capped_at = cap, time.monotonic()

    async def operate(self, seconds: float) -> None:
        """Each phase of so many seconds has its own cap, compute share and favoured model."""
        draw, phase_end = self.random, 0.0
        while (now := time.monotonic()) < self.until:
            if now > phase_end:
                phase_end, phase = now + seconds, self.count["phases"]
                self.count["phases"] += 1
                self.models = self.models[::-1] if phase % 2 else self.models
                await self.command("limit", compute=draw.choice([100, 100, 100, 75, 40]))
                await self.limit_memory(both=phase % 2 == 0)
            elif not self.strays > 0.1 and self.capped_at < phase_end - seconds:
                await self.limit_memory(both=False)
            running = [s for s in (await self.status())["sessions"] if s["state"] != "resting"]
            session, chance = draw.choice(running or [None]), draw.random()
            if session and chance < 0.3:
                self.cancels[session["agent"]] += 1
                await self.command("cancel", session=session["id"])
            elif session and chance < 0.5:
                await self.command("pause", session=session["id"])
                await asyncio.sleep(0.3)
                await self.command("resume", session=session["id"])
            elif chance > 0.98:
                await self.command("unload", model=draw.choice(self.models))
            elif chance > 0.97:
                await self.command("release")
            await asyncio.sleep(0.5)

    async def watch(self) -> None:
        states: dict[str, str] = {}
        while time.monotonic() < self.until:
            cap, settled = self.cap, time.monotonic() - self.capped_at > SETTLE_SECONDS
            status, driver = await self.status(), self.driver()
            memory = status["memory"]
            self.check(status["health"] == "ok" and not status["error"], f"{status['error']}")
            self.overhead = max(self.overhead, memory["overhead"])
            for model in status["models"]:
                before, states[model["id"]] = states.get(model["id"]), model["state"]
                self.count["loads_seen"] += model["state"] == "ready" != (before or "ready")
                self.count["swaps_seen"] += model["state"] == "waiting" != before
            if settled and cap == self.cap == status["limits"]["memory"]:
                self.check(memory["held"] <= cap, f"the cap was passed: {memory}, {states}")
                when = "loading" if {"loading", "compiling"} & {*states.values()} else "serving"
                over = driver - self.unbooked - cap
                self.check(over <= UNBOOKED[when] * MIB, f"the driver passed the cap while {when}")
                self.peaks |= Counter({f"driver_over_cap_{when}": over})
                self.count.update(looks=1, looks_at_cap=int(cap - memory["held"] < self.room / 4))
            self.count["looks_paused"] += any(s["paused_for_memory"] for s in status["sessions"])
            sizes = {name: memory[name] for name in ("held", "ram", "disk")}
            self.peaks |= Counter(sizes, rss=self.server.memory_info().rss, driver=driver)
            await asyncio.sleep(0.25)

    def driver(self) -> int:
        """The server's memory on GPUs, or all that is in use there if the driver omits it."""
        nvml, own, used = system_nvml(), 0, 0
        for index in range(nvml.ask("DeviceGetCount") or 0) if self.on_gpu else ():
            card = nvml.ask("DeviceGetHandleByIndex", index)
            users = nvml.ask("DeviceGetComputeRunningProcesses", card) or ()
            own += sum(user.usedGpuMemory or 0 for user in users if user.pid == self.server.pid)
            used += getattr(nvml.ask("DeviceGetMemoryInfo", card), "used", 0)
        return own or used

    async def warm_up(self, second: Path, memory: int | None) -> None:
        """Compile everything, and derive the caps from what the server then holds."""
        await self.wait(lambda s: s["models"] and s["models"][0]["state"] == "ready")
        await self.command("load", model=str(second), default=False)
        status = await self.wait(lambda s: [m["state"] for m in s["models"]] == ["ready"] * 2)
        self.models, sessions = [model["id"] for model in status["models"]], []
        self.on_gpu = status["device"] != "cpu"
        for model in self.models:
            await self.unload()
            long = [{"role": "user", "content": "x" * (CONTEXT - 128)}]
            await self.send(self.http, Ask(0, model, CHAT, long, 8))
            held = (await self.status())["memory"]
            self.fixed.append(held["weights"] + held["scratch"])
            sessions.append(held["evictable"])
        self.strays = 0.5
        await asyncio.gather(*(self.send(self.http, self.next_ask(n)) for n in range(AGENTS)))
        await asyncio.sleep(1.5)  # the overhead is measured once a second, when idle
        held, driver = (await self.status())["memory"], self.driver()
        self.overhead, self.unbooked = held["overhead"], max(0, driver - held["held"])
        self.room = 4 * max(sessions) + self.on_gpu * GROWTH["held_mib"] * MIB
        self.room = memory - self.overhead - sum(self.fixed) if memory else self.room
        if self.room < max(sessions):
            raise RuntimeError(f"--memory lacks {max(sessions) - self.room} bytes for one session")

    async def rest(self) -> Json:
        """Bring the server to the same state as after every round, and measure it."""
        await self.command("limit", compute=100)
        await self.wait(lambda s: all(each["state"] == "resting" for each in s["sessions"]))
        memory = (await self.unload())["memory"]
        await asyncio.sleep(0.5)
        helpers, began = len(self.server.children()), time.monotonic()
        while self.server.children() and time.monotonic() < began + PATIENCE / 5:
            await asyncio.sleep(0.1)  # a compiler's process ends with the kernel that it has begun
        self.check(not self.server.children(), "helper processes were kept")
        await asyncio.sleep(1 if helpers else 0)
        self.check(memory["held"] == memory["overhead"] and not memory["ram"], "memory was kept")
        host = self.server.memory_info()
        sizes = {"rss": host.rss, "rss_of_files": getattr(host, "shared", 0)}
        sizes["driver"] = self.driver()
        kernels = Path(os.environ.get("TRITON_CACHE_DIR") or self.home / "cache" / "triton")
        return in_mib(sizes | {"held": memory["held"]}) | {
            "threads": self.server.num_threads(),
            "descriptors": self.server.num_fds(),
            "descriptor_kinds": descriptor_kinds(self.server.pid),
            "helpers_awaited": helpers,
            "kernels_compiled": len(list(kernels.glob("**/mag-v1/*"))),
        }

    def growth(self, rounds: list[Json]) -> Json:
        """From the first round, or, for the resident set, from the last that compiled a kernel."""
        last = rounds[-1]
        warm = next(r for r in rounds if r["kernels_compiled"] == last["kernels_compiled"])
        grown = {"rss_from_round": min(rounds.index(warm), len(rounds) - 2)}
        for name, allowed in GROWTH.items():
            first = rounds[grown["rss_from_round"] if name == "rss_mib" else 0][name]
            grown[name] = round(last[name] - first, 1)
            self.check(grown[name] <= max(allowed, 0.05 * first), f"{name} has grown")
        kinds = last["descriptor_kinds"] - rounds[0]["descriptor_kinds"]
        kernels = last["kernels_compiled"] - rounds[0]["kernels_compiled"]
        return grown | {"descriptor_kinds": kinds, "kernels_compiled": kernels}

    async def ask_again(self) -> Json:
        """The control has another opening, and shows what a wrong cache would look like."""
        shutil.rmtree(self.home / "cache" / "prefixes")
        await self.command("limit", memory="off")
        errors, controls, draws, ties, same = [], [], 0, 0, 0
        picked = [self.random.sample(a, min(SAMPLE, len(a))) for a in self.answered.values()]
        for ask, first in [*picked[0], *picked[1]]:
            again = await self.send(self.http, ask)
            differs = [a != b for a, b in zip(first.text, again.text, strict=False)]
            agreed = [*differs, True].index(True)
            same += first.text == again.text
            if ask.scored:  # at a tie, the two tokens have about the same log-probability
                errors.append(distance(first.logprobs[: agreed + 1], again.logprobs))
                messages = [self.message("system", 40), *ask.messages[1:]]
                control = await self.send(self.http, replace(ask, messages=messages))
                controls.append(distance(first.logprobs[: agreed + 1], control.logprobs))
            else:
                draws, ties = draws + agreed, ties + (first.text != again.text)
        self.check(max(errors) < ROUNDING, "a reply's log-probabilities differ when run alone")
        self.check(ties <= TIES * draws, "seeded replies differ when run alone")
        figures = {"largest_error": max(errors), "median_error": statistics.median(errors)}
        figures["median_error_of_control"] = statistics.median(controls)
        counts = {"replies": sum(map(len, picked)), "same_text": same}
        return counts | {"seeded_draws": draws, "ties": ties} | rounded(figures, 4)

    async def run(self, second: Path, seconds: float, memory: int | None, summary: Json) -> None:
        await self.warm_up(second, memory)
        rounds = summary["rounds"] = []
        count = max(3, round(seconds / 120))
        while len(rounds) < count or (compiling(rounds) and len(rounds) < count + SPARE_ROUNDS):
            self.until = time.monotonic() + seconds / count
            operator = self.operate(min(20, seconds / count / 2))
            await asyncio.gather(operator, self.watch(), *map(self.agent, range(AGENTS)))
            rounds.append(await self.rest())
            print(self.count["sent"], rounds[-1], dict(self.failures), file=sys.stderr, flush=True)
        summary["growth"] = self.growth(rounds)
        self.check(self.count["looks_at_cap"], "the cap was never reached")
        summary["alone"] = await self.ask_again()
        status, count = await self.status(), self.count
        totals = summary["totals"] = status["totals"]
        summary["device"] = status["device"]
        seen = sum(count[kind] for kind in ("whole", "cancelled", "failed", "dropped"))
        dropped = count["dropped"] + count["dropped_unseen"]
        self.check(0 <= totals["requests"] - seen <= count["dropped_unseen"], "requests miscounted")
        self.check(0 <= totals["errors"] - count["failed"] <= dropped, "errors miscounted")
        unseen = totals["output_tokens"] - count["output_tokens"]
        self.check(0 <= unseen <= count["output_allowed"], "tokens miscounted")


def compiling(rounds: list[Json]) -> bool:
    return rounds[-1]["kernels_compiled"] != rounds[-2]["kernels_compiled"]


def descriptor_kinds(pid: int) -> Counter[str]:
    """Such as `socket`, `pipe` and `/dev/nvidia`. Empty except on Linux."""
    kinds: Counter[str] = Counter()
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            kinds[re.sub(r":\[\d+\]|\d+$", "", str(link.readlink()))] += 1
    return kinds


def distance(ours: list[float], theirs: list[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(ours, theirs, strict=False))


def rounded(figures: Json, digits: int) -> Json:
    return {name: round(value, digits) for name, value in figures.items()}


def in_mib(sizes: Json) -> Json:
    return rounded({f"{name}_mib": size / MIB for name, size in sizes.items()}, 1)


def small_models(folder: Path) -> list[Path]:
    def layer(_: int) -> Iterator[reference.Spec]:
        yield from (reference.norm(f"{x}_norm", 512) for x in ("attn", "ffn"))
        yield from (reference.matrix(f"attn_{x}", 256, 512, gain=1.5) for x in "kv")
        for name in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            yield reference.matrix(name, 512, 512)

    hybrid = reference.qwen(small=True, moe=False)
    settings = reference.common(3, 512, 4, 2, 128) | {"feed_forward_length": 512}
    tensors = hybrid.tensors[:3] + reference.blocks(3, layer)
    reference.write(folder / "hybrid.gguf", hybrid)
    reference.write(folder / "plain.gguf", reference.Recipe("llama", 2048, settings, tensors))
    return [folder / "hybrid.gguf", folder / "plain.gguf"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("models", type=Path, nargs="*", help="two, or none")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--memory", type=parse_size, help="the cap that holds both models")
    parser.add_argument("--seconds", type=float, default=1200)
    args = parser.parse_args()
    if len(args.models) not in (0, 2):
        parser.error("name two models, or none")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="mag-soak-") as folder:
        home, summary = Path(folder), {"seconds": args.seconds, "agents": AGENTS}
        first, second = [path.resolve() for path in args.models] or small_models(home)
        options = f"--port {port} --device {args.device} --draft {args.draft} --context {CONTEXT}"
        options += " --no-tune --disk 256MiB" + " --ram 64MiB" * (args.device != "cpu")
        command = [sys.executable, "-m", "mag", "serve", first, *options.split()]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("MAG_")}
        environment |= {"MAG_HOME": folder}
        with (home / "output").open("w") as output:
            root = Path(__file__).resolve().parents[1]
            server = psutil.Popen(command, env=environment, cwd=root, stdout=output, stderr=output)
        soak = Soak(server, port, home)
        try:
            asyncio.run(soak.run(second, args.seconds, args.memory, summary))
        except Exception as error:
            soak.check(False, f"the soak broke off: {error!r}")
        finally:
            with contextlib.suppress(psutil.Error):
                server.terminate()
                server.wait(60)
            with contextlib.suppress(psutil.Error):
                server.kill()
        soak.check(server.wait() == 0, "the server did not stop cleanly")
        log = "".join(path.read_text() for path in [*home.glob("state/*.log*"), home / "output"])
        soak.check("Traceback" not in log, "the log has a traceback")
    if soak.failures:
        lines = [line for line in log.splitlines() if " tokens in (" not in line]
        print(*lines[-80:], sep="\n", file=sys.stderr)
    sizes = {"room": soak.room, "overhead": soak.overhead, "unbooked": soak.unbooked}
    summary |= {"counts": soak.count, "peaks": in_mib(soak.peaks), **in_mib(sizes)}
    summary["models_mib"] = [round(size / MIB, 1) for size in soak.fixed]
    print(json.dumps(summary | {"failures": soak.failures}))
    sys.exit(bool(soak.failures))


if __name__ == "__main__":
    main()
